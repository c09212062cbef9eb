"""Bundled environments. Each is a module with `load(**settings) -> Env`, named as its id with `_` for `-`."""

BUNDLED: dict[str, str] = {
    "trivia": "Short questions that a very small model often gets right.",
    "gsm8k": "Grade-school word problems, from a file or the Hugging Face hub.",
    "math": "Competition mathematics (MATH), from a file or the Hugging Face hub.",
    "humaneval": "Python functions (HumanEval), tested in a sandbox, from a file or the Hugging Face hub.",
    "lookup": "Questions about a small database, answered by calling tools.",
    "customer-service": "A shop's help desk, with tools that change orders and requests to decline.",
    "guess-number": "Find a secret number over several turns, from hints of higher or lower.",
    "tic-tac-toe": "Two-player self-play with zero-sum rewards.",
    "harbor": "Local folders in Harbor's task format, for an agent with a shell.",
    "reasoning-gym": "Any generated dataset of Reasoning Gym, with its own scorer.",
    "textarena": "Any TextArena game, for one player or several.",
}

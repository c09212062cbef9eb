"""Find a secret number from hints: a flow that talks with one agent over several turns.

The flow only plays, and notes each guess in the state. The reward reads that state, so a replay can score it again.
"""

import random
from typing import Any

from pydantic import PositiveInt

import vfnb as vf

PROMPT = (
    "I am thinking of a whole number from 1 to {high}. You have {max_guesses} guesses, and after each I will say "
    "whether my number is higher or lower. Reply with one number. What is your first guess?"
)


class Secret(vf.TaskData):
    """One game's secret and limits. The model sees only the prompt."""

    secret: int
    high: int
    max_guesses: int


class Guesses(vf.State):
    """The guesses so far. None is a reply with no single whole number, which costs a guess, or lists would be free."""

    guesses: list[int | None] = []  # noqa: RUF012  # Each rollout gets its own list.


class Puzzle(vf.Task[Secret, Guesses]):
    """One game as a task, scored from the guesses."""

    @vf.reward
    def found(self, state: Guesses) -> bool:
        return self.data.secret in state.guesses

    @vf.metric
    def unreadable(self, state: Guesses) -> int:
        return state.guesses.count(None)

    async def solve(self) -> list[str]:
        """The turns of a player who halves the range, for `env.validate()` and `env.audit()`."""
        low, high = 1, self.data.high
        guesses: list[int] = []
        while self.data.secret not in guesses:
            guesses.append(guess := (low + high) // 2)
            low, high = (guess + 1, high) if guess < self.data.secret else (low, guess - 1)
        return [str(guess) for guess in guesses]


def hint(guess: int | None, secret: int) -> str:
    if guess is None:
        return "That was not one whole number. Guess again."
    return f"My number is {'higher' if secret > guess else 'lower'}. Guess again."


class Guessing(vf.Flow):
    """The flow that answers each guess with a hint."""

    guesser = vf.Role()

    async def run(self, task: Any, agents: vf.Agents) -> None:
        # Leaving the block ends the conversation and scores it.
        async with agents.guesser.interaction(task) as chat:
            message = None  # The first turn sends the task's prompt.
            for _ in range(task.data.max_guesses):
                answer = await chat.turn(message)
                if answer.terminated:  # A limit or a failure, which the trace records.
                    return
                number = vf.extract.number(answer.last_reply)
                guess = number if isinstance(number, int) else None
                chat.trace.state.guesses.append(guess)
                if guess == task.data.secret:
                    return
                message = hint(guess, task.data.secret)


def load(
    *, size: PositiveInt = 100, seed: int = 0, high: PositiveInt = 100, max_guesses: PositiveInt | None = None
) -> vf.Env:
    """The reward is 1 if a guess is right, else 0.

    Args:
        size: How many games. Two may have the same secret.
        seed: Decides the secrets.
        high: A secret is from 1 to this.
        max_guesses: By default, just enough for perfect play: 7 for 100 numbers.
    """
    max_guesses = high.bit_length() if max_guesses is None else max_guesses
    rng, prompt = random.Random(seed), PROMPT.format(high=high, max_guesses=max_guesses)
    secrets = [rng.randint(1, high) for _ in range(size)]
    tasks = [Puzzle(Secret(prompt=prompt, secret=secret, high=high, max_guesses=max_guesses)) for secret in secrets]
    return vf.Env(tasks, flow=Guessing(), name="guess-number")

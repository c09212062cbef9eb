"""Short questions that a very small model often gets right: rows, one reward, one turn."""

import vfnb as vf
from vfnb.envs.trivia_data import KINDS, QUESTIONS
from vfnb.envs.trivia_guess import UNSURE, Guesses, words

ANSWERS = {word for _, answers in QUESTIONS for word in words(" ".join(answers))}


def correct(reply: str, prompt: str, answer: list[str]) -> vf.Score:
    """1 if the reply's only guess is an accepted answer, and is not taken back.

    A guess is a word of the answer's kind, such as a city, or another question's answer. Looking for the answer
    anywhere in the reply would be simpler, but would pay a list of every city, as `env.audit()` shows.
    """
    accepted = set(words(" ".join(answer)))
    kinds = [kind for kind in map(words, KINDS) if accepted.intersection(kind)]
    found = Guesses(vf.extract.without_thinking(reply) or "", prompt, ANSWERS.union(accepted, *kinds)).found
    if not found or UNSURE in found:
        return vf.Score(0, "no single, firm guess")
    return vf.Score(accepted.issuperset(found), f"guessed {', '.join(dict.fromkeys(found))}")


def load() -> vf.Env:
    """24 questions with one-word answers. The reward is 1 or 0."""
    rows = [{"prompt": question, "answer": answers} for question, answers in QUESTIONS]
    return vf.Env(rows, rewards=[correct], system_prompt="Answer briefly.", name="trivia")

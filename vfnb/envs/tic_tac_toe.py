"""Self-play: two roles, each with its own conversation and its own reward.

Each player's state gets the whole list of moves, from which the reward works out the winner, in a replay too.
"""

import random
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import PositiveInt

import vfnb as vf

RULES = (
    "You are playing tic-tac-toe. Three of your marks in a row, a column or a diagonal win. Free squares show their "
    "numbers. Reply with the number of one free square; any other reply loses the game."
)
LINES = [{1, 2, 3}, {4, 5, 6}, {7, 8, 9}, {1, 4, 7}, {2, 5, 8}, {3, 6, 9}, {1, 5, 9}, {3, 5, 7}]

# Squares, x's and o's by turns. None is a turn in which the player named no square.
Moves = Sequence[int | None]


def result(moves: Moves) -> str | None:
    """The winner, or "draw". None means that the game goes on."""
    for turn, move in enumerate(moves):
        mover, other = ("o", "x") if turn % 2 else ("x", "o")
        if move not in range(1, 10) or move in moves[:turn]:
            return other
        if any(line <= set(moves[turn % 2 : turn + 1 : 2]) for line in LINES):
            return mover
    return "draw" if len(moves) == 9 else None


def view(moves: Moves) -> str:
    """What the player whose turn it is sees."""
    marks = {move: "XO"[turn % 2] for turn, move in enumerate(moves)}
    rows = (" ".join(marks.get(square, str(square)) for square in range(first, first + 3)) for first in (1, 4, 7))
    return "\n".join([*rows, f"You are {'XO'[len(moves) % 2]}. Which square do you take?"])


class Opening(vf.TaskData):
    """The squares that are taken before the game starts."""

    opening: list[int]


class Record(vf.State):
    """Every move of the game, by both players."""

    moves: list[int | None] = []  # noqa: RUF012  # Each trace gets its own list.


class Game(vf.Task[Opening, Record]):
    """One game as a task, scored from its moves."""

    @vf.reward
    def outcome(self, trace: vf.Trace, state: Record) -> Any:
        """1 for a win, -1 for a loss and 0 for a draw, so that the two players' rewards sum to 0."""
        winner = result(state.moves)
        return vf.SKIP if winner is None else 0 if winner == "draw" else 1 if winner == trace.agent.name else -1

    async def validate(self, trace: vf.Trace) -> bool:
        """The opening is legal, and leaves a game to play."""
        return result(self.data.opening) is None


class SelfPlay(vf.Flow):
    """The flow that has the two roles move by turns."""

    x = vf.Role()
    o = vf.Role()
    headline = "x"  # The mean of the two would always be 0.

    async def run(self, task: Any, agents: vf.Agents) -> None:
        moves: list[int | None] = list(task.data.opening)
        async with agents.x.interaction(task, hide_prompt=True) as x, agents.o.interaction(task, hide_prompt=True) as o:
            while result(moves) is None:
                mover, other = (o, x) if len(moves) % 2 else (x, o)
                answer = await mover.turn(view(moves))
                if answer.failed:  # An outage is nobody's win. Running into a limit does lose.
                    other.trace.drop("its opponent failed")
                    break
                square = vf.extract.number(answer.last_reply)
                moves.append(square if isinstance(square, int) and 1 <= square <= 9 else None)
            x.trace.state["moves"], o.trace.state["moves"] = list(moves), list(moves)


def load(
    *, size: PositiveInt = 100, seed: int = 0, opening_marks: Literal[0, 1, 2] = 1, opponent: vf.Model | None = None
) -> vf.Env:
    """The run's model plays both sides. The episode's reward is x's; `run.summary(agent="o")` has the other.

    Args:
        size: How many games. Two may have the same opening.
        seed: Decides the openings.
        opening_marks: How many marks of each player are placed at random before the game: 0, 1 or 2, since more could
            end it.
        opponent: A model that plays o, and is not trained.
    """
    rng = random.Random(seed)
    openings = [rng.sample(range(1, 10), 2 * opening_marks) for _ in range(size)]
    tasks = [Game(Opening(prompt=view(opening), opening=opening)) for opening in openings]
    flow = SelfPlay() if opponent is None else SelfPlay(o={"model": opponent, "trainable": False})
    return vf.Env(tasks, flow=flow, system_prompt=RULES, name="tic-tac-toe")

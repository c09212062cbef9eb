"""TextArena's games, with a role for each player: an adapter for a library that has a game loop of its own."""

import asyncio
import contextlib
import functools
import random
from typing import Any, Literal

from pydantic import PositiveInt

import vfnb as vf
from vfnb.envs.own_random import OwnRandom
from vfnb.support.importing import require
from vfnb.support.text import did_you_mean

# Characters of a move that the other players are shown, so that none can win by filling their contexts.
MAX_RELAYED = 4000


class Deal(vf.TaskData):
    """All that it takes to start the same game again. The prompt is what the first player sees."""

    game: str
    players: int
    seed: int
    settings: dict[str, Any]
    max_moves: int


class Table:
    """One game under way, with generators of its own, since TextArena seeds and draws from the global `random`.

    Saved runs hold a digest of `play` and of the methods here and in `OwnRandom`, so an edit to those gets a resume
    refused. The digest leaves out `__new__`, which is why the rules for bad moves are in a subclass.
    """

    def __new__(cls, deal: Deal) -> "Table":
        return super().__new__(GuardedTable)

    def __init__(self, deal: Deal) -> None:
        self._arena = require("textarena", extra="textarena", purpose="The textarena environment")
        self._random = OwnRandom(deal.seed)
        self._game = self._bare = self._random.call(self._arena.make, deal.game, **deal.settings)
        self._random.call(self._game.reset, num_players=deal.players, seed=deal.seed)
        # The wrappers repeat the whole history at each turn, which a conversation already holds.
        while isinstance(self._bare, self._arena.Wrapper):
            self._bare = self._bare.env

    def news(self) -> tuple[int, str]:
        """Whose turn it is, and what that player has not seen yet."""
        player, messages = self._random.call(self._bare.get_observation)
        names, own_move = self._bare.state.role_mapping, (player, self._arena.ObservationType.PLAYER_ACTION)
        lines = [
            f"[{names.get(sender, f'Player {sender}')}] {text}"
            for sender, text, kind in messages
            if (sender, kind) != own_move
        ]
        return player, "\n".join(lines) or "[GAME] It is your turn."

    def move(self, action: str) -> dict[int, float] | None:
        """Each player's reward, once the game is over."""
        is_over, _ = self._random.call(self._game.step, action)
        return self._random.call(self._game.close)[0] or {} if is_over else None


class GuardedTable(Table):
    """A table at which no player gains by a move that breaks the game or floods the others."""

    def news(self) -> tuple[int, str]:
        for messages in self._bare.state.observations.values():
            messages[:] = [
                (sender, text[:MAX_RELAYED] if kind == self._arena.ObservationType.PLAYER_ACTION else text, kind)
                for sender, text, kind in messages
            ]
        return super().news()

    def move(self, action: str) -> dict[int, float] | None:
        try:
            return super().move(action)
        except (ValueError, LookupError, ArithmeticError):
            # A move that the game cannot parse is an invalid one. A game that is broken raises again.
            return super().move("")


class Ending(vf.State):
    """A player's result: TextArena's reward, or None if the game ended without giving it one."""

    payoff: float | Literal["unfinished"] | None = "unfinished"


def outcome(state: Ending, players: int, part_marks: bool = False) -> vf.Score:
    """What TextArena gave this player, except for the part marks that a game for one gives to a loser."""
    if state.payoff == "unfinished":
        return vf.Score(0, "the game outlasted max_moves")
    if state.payoff is None:
        raise ValueError("the game gave this player no result")
    is_withheld = players == 1 and 0 < state.payoff < 1 and not part_marks
    reason = f"TextArena gave {state.payoff:g}"
    return vf.Score(0, f"{reason}, which is short of a win") if is_withheld else vf.Score(state.payoff, reason)


class Match(vf.Task[Deal, Ending]):
    """One game as a task."""

    async def validate(self, trace: vf.Trace) -> bool:
        """The game starts, and starts as it did before. Whether it can be won is not known."""
        return await asyncio.to_thread(lambda: Table(self.data).news()[1] == self.data.prompt)


async def play(task: Match, agents: vf.Agents) -> None:
    table = await asyncio.to_thread(Table, task.data)
    async with contextlib.AsyncExitStack() as stack:
        chats = [await stack.enter_async_context(agent.interaction(task, hide_prompt=True)) for agent in agents]
        silent: set[int] = set()
        for _ in range(task.data.max_moves):
            player, news = await asyncio.to_thread(table.news)
            action = ""  # A player that has run into a limit makes empty moves, which the game's rules deal with.
            if player not in silent:
                answer = await chats[player].turn(news)
                if answer.failed:  # An outage is nobody's win.
                    for other in chats[:player] + chats[player + 1 :]:
                        other.trace.drop("another player failed")
                    return
                if answer.terminated:
                    silent.add(player)
                # The others are shown each move, and must not read the thinking behind it.
                action = vf.extract.without_thinking(answer.last_reply) or ""
            if (payoffs := await asyncio.to_thread(table.move, action)) is not None:
                for seat, chat in enumerate(chats):
                    chat.trace.state["payoff"] = float(payoffs[seat]) if seat in payoffs else None
                return


def check(deal: Deal) -> None:
    """Start one game, so that a mistake shows now and not in every episode."""
    arena = require("textarena", extra="textarena", purpose="The textarena environment")
    if deal.game not in (ids := arena.envs.registration.ENV_REGISTRY):
        raise vf.ConfigError(
            f"TextArena has no game {deal.game!r}.{did_you_mean(deal.game, ids)} Give an id such as GuessTheNumber-v0."
        )
    try:
        Table(deal)
    except (AssertionError, TypeError, ValueError) as error:
        raise vf.ConfigError(f"{deal.game} did not start: {error}. Check players= and settings=.") from error


def load(
    *,
    game: str = "GuessTheNumber-v0",
    players: PositiveInt = 1,
    size: PositiveInt = 100,
    seed: int = 0,
    settings: dict[str, Any] | None = None,
    opponent: vf.Model | None = None,
    max_moves: PositiveInt = 500,
    part_marks: bool = False,
) -> vf.Env:
    """The roles are `player_0`, `player_1` and so on. Each gets TextArena's reward, and the episode's is player_0's.

    Args:
        game: Its id in TextArena.
        players: How many take part.
        size: How many games.
        seed: Decides each game's own seed.
        settings: The game's own, such as `{"max_number": 50}`.
        opponent: A model that plays every role but player_0, and is not trained.
        max_moves: A game that is not over by then is stopped, and scores 0.
        part_marks: Keep the rewards between 0 and 1 of a game for one. Most pay for a first move and giving up.
    """
    if opponent is not None and players == 1:
        raise vf.ConfigError("An opponent needs a game for several players. Pass players=2, or leave opponent= out.")
    seeds = random.Random(seed).sample(range(2**31), size)
    deals = [Deal(game=game, players=players, seed=one, settings=settings or {}, max_moves=max_moves) for one in seeds]
    check(deals[0])
    rival: dict[str, Any] = {} if opponent is None else {"model": opponent, "trainable": False}
    roles = {f"player_{player}": rival if player else {} for player in range(players)}
    flow = vf.Flow.from_function(play, headline="player_0", **roles)
    reward = functools.partial(outcome, part_marks=part_marks)
    tasks = (Match(deal.model_copy(update={"prompt": Table(deal).news()[1]})) for deal in deals)
    return vf.Env(tasks, flow=flow, rewards={"outcome": reward}, name="textarena")

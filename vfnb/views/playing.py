"""The widget of `Env.play`.

The episode runs on the background loop, so the kernel stays free and clicks reach it on every ipykernel.
"""

import asyncio
import atexit
import concurrent.futures
import contextlib
import json
import threading
from collections.abc import Callable, Coroutine, Iterator, Mapping
from typing import Any, TypeVar

import ipywidgets as widgets

from vfnb.agents.recipe import EnvSpec
from vfnb.engine.game import Game, Turn
from vfnb.engine.studio import task_at
from vfnb.models.model import Model
from vfnb.records.episode import Episode
from vfnb.records.errors import ConfigError, VfnbError, describe
from vfnb.records.messages import AssistantMessage, ToolCall
from vfnb.records.state import save_state
from vfnb.support.ipython import running_shell
from vfnb.support.jsonable import clean_text, jsonable
from vfnb.support.loops import HEARTBEAT_SECONDS, background_loop, running_loop, show_briefly
from vfnb.support.text import printable
from vfnb.support.threads import in_thread
from vfnb.tasks.taskset import Taskset
from vfnb.views import html, transcript
from vfnb.views.html import Markup, tag
from vfnb.views.mistakes import guided
from vfnb.views.move_panel import MovePanel, button, set_visible
from vfnb.views.widget import close_widgets

T = TypeVar("T")

_FIRST_PICTURE_SECONDS = 0.5

_open: dict["Playground", tuple[object, object]] = {}
"""Each with the cell that made it, and which run of that cell."""


class Playground(widgets.VBox):  # type: ignore[misc]
    """An episode in which you take the model's seat, with the mouse or from code. It is not saved.

    >>> game = env.play(0)
    >>> await game.call("search", {"query": "Middlemarch"})
    >>> await game.reply("George Eliot")
    >>> game.episode.reward
    """

    def __init__(self, env_spec: EnvSpec, taskset: Taskset, i: int, role: str | None, model: Model | None) -> None:
        self._new_game: Callable[[int], Game] = lambda i: Game(env_spec, taskset, task_at(taskset, i), role, model)
        self._game, self._i = self._new_game(i), int(i)
        self._playing: asyncio.Task[None] | None = None
        self._restarting = asyncio.Lock()
        self._drawn: object = None
        self._has_settled = threading.Event()
        self._picture = html.card(html.head(f"Task {i}", html.pill("starting", "running")))
        self._board, self._problem = widgets.HTML(html.root(self._picture)), widgets.HTML(layout={"display": "none"})
        self._moves = MovePanel(
            lambda turn, message: self._on_click(self._answer(turn, message)),
            lambda: background_loop().call_soon_threadsafe(self._draw),
        )
        self._stop = button("Stop", lambda: self._on_click(self._end()), 84, icon="stop")
        style = widgets.HTML(html.style(), layout={"display": "none"})
        parts = [style, self._board, self._moves.box, self._problem, self._footer()]
        super().__init__(parts, layout={"max_width": "980px"})
        self.add_class("vf-play")
        _take_over_cell(self)
        _submit(self._begin(self._game, self._i))

    @property
    def episode(self) -> Episode | None:
        """The finished episode, with its rewards; None until then."""
        return self._game.episode if self._game.is_finished else None

    @guided
    async def reply(self, message: str | AssistantMessage, *, trace: int | str | None = None) -> str | None:
        """Take a turn, and wait for your next one or the end. Returns what you are told meanwhile, if anything.

        Args:
            message: Text, or a `vf.AssistantMessage`, which may hold several tool calls.
            trace: Which of several waiting traces to answer, by position or role. By default, the first.
        """
        if isinstance(message, str):
            message = AssistantMessage(content=clean_text(message))
        if not isinstance(message, AssistantMessage):
            raise ConfigError(f"reply takes text or a vf.AssistantMessage, not {type(message).__name__}.")
        return await self._from_code(lambda: self._move(message, trace))

    @guided
    async def call(
        self, name: str, arguments: Mapping[str, Any] | str | None = None, *, trace: int | str | None = None
    ) -> str | None:
        """Call a tool, and get the text of its result; None if a stop kept it from running. See `reply`."""
        if not isinstance(name, str) or not isinstance(arguments, Mapping | str | None):
            raise ConfigError('call takes a tool\'s name and a dict of arguments, as in call("add", {"a": 1}).')
        text = arguments if isinstance(arguments, str) else json.dumps(jsonable(arguments or {}), ensure_ascii=False)
        return await self.reply(AssistantMessage(tool_calls=[ToolCall(name=name, arguments=text)]), trace=trace)

    @guided
    async def restart(self, i: int | None = None) -> None:
        """Begin afresh, on task `i` if it is given."""
        await self._from_code(lambda: self._restart(self._i if i is None else i))

    def close(self) -> None:
        """End the episode, put its tools away and remove the widget."""
        if _open.pop(self, None) is None:
            return
        shut = _submit(self._shut())
        if running_loop() is not background_loop():
            while not concurrent.futures.wait([shut], HEARTBEAT_SECONDS).done:
                pass

    def _footer(self) -> Any:
        self._number = widgets.IntText(self._i, tooltip="The task's position", layout={"width": "80px"})
        self._number.observe(lambda change: self._go_to(change.new) if change.new != self._i else None, "value")
        return widgets.HBox(
            [
                button("Restart", lambda: self._go_to(self._i), 96, icon="refresh"),
                self._stop,
                widgets.HTML(html.root(tag("div.dim", "Task")), layout={"margin": "0 0 0 auto"}),
                self._number,
                button("Next task", lambda: self._go_to(self._i + 1), 110, icon="chevron-right"),
            ]
        )

    def _go_to(self, i: int) -> None:
        self._on_click(self._restart(i))

    def _on_click(self, work: Coroutine[Any, Any, object]) -> None:
        async def guarded() -> None:
            try:
                set_visible(self._problem, False)
                await work
            except Exception as error:
                self._complain(error)

        _submit(guarded())

    def _complain(self, error: Exception) -> None:
        """A handler's exception would go only to JupyterLab's log."""
        self._problem.value = html.root(_note(error))
        set_visible(self._problem, True)

    async def _from_code(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if self not in _open:
            raise ConfigError("This game is closed. Begin another with env.play().")
        future = asyncio.wrap_future(_submit(work()))
        try:
            while not future.done():
                await asyncio.wait([future], timeout=HEARTBEAT_SECONDS)
        except asyncio.CancelledError as interrupt:
            show_briefly(interrupt, "Interrupted. The game goes on; its Stop button, or close(), ends it.")
            future.cancel()
            raise
        return future.result()

    # All that follows runs on the background loop.

    async def _restart(self, i: int) -> None:
        try:
            async with self._restarting:
                game = await in_thread(lambda: self._new_game(i))
                await self._end()
                if self in _open:
                    await self._begin(game, int(i))
        finally:
            self._number.value = self._i
        await self._settle()

    async def _begin(self, game: Game, i: int) -> None:
        self._game, self._i = game, i
        self._playing = playing = asyncio.create_task(game.run())
        self._watching = asyncio.create_task(self._watch(playing))
        await asyncio.sleep(0)  # A task that is cancelled before its first step would not even clean up.

    async def _watch(self, playing: "asyncio.Task[None]") -> None:
        await asyncio.wait([playing], timeout=HEARTBEAT_SECONDS / 5)
        self._draw()
        while not playing.done():
            await asyncio.wait([playing], timeout=HEARTBEAT_SECONDS)
            self._draw()

    async def _end(self) -> None:
        if playing := self._playing:
            if not playing.cancelling():
                playing.cancel()
            await asyncio.wait([playing, self._watching])

    async def _shut(self) -> None:
        await self._end()
        self._moves.discard_forms()
        for part in self.children:
            close_widgets(part)
        self.layout.close()
        super().close()

    async def _move(self, message: AssistantMessage, trace: int | str | None) -> str | None:
        await self._settle()
        return await self._answer(self._game.turn_of(trace), message)

    async def _answer(self, turn: Turn, message: AssistantMessage) -> str | None:
        if turn.answer.done():
            return None
        self._game.answer(turn, message)
        before = len(turn.trace.nodes)
        await self._settle()
        heard = [node.message.text for node in turn.trace.nodes[before:] if node.message.role != "assistant"]
        return "\n\n".join(heard) if heard else None

    async def _settle(self) -> None:
        await self._game.settle()
        self._draw()

    def _draw(self) -> None:
        game, is_on = self._game, not (self._playing and self._playing.done())
        try:
            # Offering another trace's turn while a tool runs would switch conversations under the person's hands.
            self._moves.offer([] if game.is_running_a_call else game.waiting)
            turn = self._moves.turn
            stamp = game, game.episode and transcript.stamp(game.episode), turn, is_on, len(game.notes)
            if stamp != self._drawn:
                self._drawn = stamp
                self._picture = html.join(_board(game, f"Task {self._i}", turn, is_on))
                self._board.value = html.root(self._picture)
                set_visible(self._moves.box, is_on)
                self._stop.disabled = not is_on
        except Exception as error:
            self._complain(error)
        if game.waiting or not is_on:
            self._has_settled.set()

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """With a still picture, for wherever a saved notebook is read without its kernel."""
        self._has_settled.wait(_FIRST_PICTURE_SECONDS)
        live = super()._repr_mimebundle_(**options) if self in _open else {}
        return {**live, "text/html": html.page(self._picture), "text/plain": repr(self)}

    def __repr__(self) -> str:
        names = dict.fromkeys(turn.trace.agent.name for turn in self._game.waiting)
        is_on = not (self._playing and self._playing.done())
        state = f"your turn as {', '.join(names)}" if names else "running" if is_on else "stopped"
        return printable(f"<Playground, task {self._i}: {self.episode or state}>")


def _board(game: Game, title: str, turn: Turn | None, is_on: bool) -> Iterator[Markup]:
    episode = game.episode
    if episode is None:
        state = html.pill("starting", "running") if is_on else html.pill("failed" if game.fault else "stopped")
        yield html.card(html.head(title, state), game.fault and _note(game.fault))
    elif is_on and not game.is_finished:
        yield html.card(*_in_play(game, episode, title, turn))
    else:
        yield transcript.episode_card(episode, None if game.is_finished else "stopped", title)
    yield from (tag("div.note.unscored.apart", note) for note in game.notes)


def _in_play(game: Game, episode: Episode, title: str, turn: Turn | None) -> Iterator[Markup | None]:
    """What the model would see is open. What it would not, such as the answer, is folded."""
    trace = turn.trace if turn else game.latest
    several = len(episode.traces) > 1 or (trace is not None and trace.agent.name != "agent")
    whose = f"your turn as {turn.trace.agent.name}" if turn and several else "your turn"
    yield html.head(title, html.pill(whose, "running") if turn else html.pill("working", "dropped"))
    if trace:
        yield from transcript.branches(trace, is_live=True)
    hidden = [
        transcript.task_fields(episode.task.data, is_open=True),
        transcript.state_facts(save_state(trace.state), trace.info) if trace else None,
        *(transcript.trace_card(item, "running", i) for i, item in enumerate(episode.traces) if item is not trace),
    ]
    if any(hidden):
        yield html.folded("What the model does not see", *hidden)


def _note(error: Exception) -> Markup:
    return tag("div.note.failed", str(error) if isinstance(error, VfnbError) else describe(error))


def _submit(work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    return asyncio.run_coroutine_threadsafe(work, background_loop())


def _take_over_cell(new: Playground) -> None:
    """Running a cell again removes its widget from view, and would leave that game's tools running for ever."""
    shell = running_shell()
    request = getattr(shell, "parent_header", None) or {}
    cell, run = request.get("metadata", {}).get("cellId"), request.get("msg_id")
    for old, (its_cell, its_run) in list(_open.items()):
        if cell and its_cell == cell and its_run != run:
            old.close()
    _open[new] = cell, run


@atexit.register
def _close_all() -> None:
    for playground in list(_open):
        with contextlib.suppress(Exception):
            playground.close()

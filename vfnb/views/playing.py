"""The widget of `Env.play`, in which a person takes the model's turns."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import json
from collections.abc import Callable, Coroutine, Iterator, Mapping
from typing import Any, TypeVar

import ipywidgets as widgets

from vfnb.engine.unsaved import Game, Turn, task_at
from vfnb.models.model import Model
from vfnb.records.episode import Episode
from vfnb.records.errors import ConfigError, VfnbError, describe
from vfnb.records.messages import AssistantMessage, Tool, ToolCall
from vfnb.records.state import save_state
from vfnb.rollout.context import EnvSpec
from vfnb.support.concurrency import HEARTBEAT_SECONDS, background_loop, in_thread, interruptible, running_loop, wait
from vfnb.support.jsonable import clean_text, jsonable
from vfnb.support.notebook import running_shell
from vfnb.support.text import explaining_arguments, one_line, printable
from vfnb.tasks.taskset import Taskset
from vfnb.views import html
from vfnb.views.cards import transcript
from vfnb.views.cards.run import dotted
from vfnb.views.html import Markup, tag
from vfnb.views.live.progress import button, close_widgets, widget_view

T = TypeVar("T")

_KINDS = {"string": "text", "array": "JSON list", "object": "JSON object"}

_open: dict["Playground", tuple[object, object]] = {}
"""Each with the cell that made it, and which run of that cell."""


def text_box(placeholder: str, rows: int = 1) -> Any:
    """A box whose value is sent once, as it loses the focus. Sent key by key, the end could come after the click."""
    return widgets.Textarea(
        placeholder=placeholder, rows=rows, continuous_update=False, layout={"flex": "1 1 auto", "width": "auto"}
    )


class ToolForm(widgets.VBox):  # type: ignore[misc]
    """The form for calling one tool: an input for each parameter, or one for raw JSON."""

    def __init__(self, tool: Tool) -> None:
        self._tool, schema = tool, tool.parameters
        self._required = schema.get("required") or ()
        self._inputs: list[tuple[str, Any, bool]] = []
        rows = [self._row(name, _resolved(part, schema)) for name, part in (schema.get("properties") or {}).items()]
        is_open = not rows and schema.get("additionalProperties") is not False
        self._raw = text_box('Arguments, if any, as JSON: {"name": "value"}') if is_open else None
        about = widgets.HTML(html.root(tag("div.dim", html.text_block(tool.description))))
        super().__init__([about, widgets.HBox([self._raw])] if self._raw else [about, *rows])

    def call(self) -> ToolCall:
        if self._raw:
            return ToolCall(name=self._tool.name, arguments=self._raw.value.strip() or "{}")
        values = {}
        for name, box, is_text in self._inputs:
            if box.value or (is_text and name in self._required):
                try:
                    values[name] = box.value if is_text else json.loads(box.value)
                except ValueError:
                    values[name] = box.value
        return ToolCall(name=self._tool.name, arguments=json.dumps(values, ensure_ascii=False))

    def _row(self, name: str, schema: dict[str, Any]) -> Any:
        """A parameter's name and its input, whose value is JSON unless the parameter takes any text."""
        kind = str(schema.get("type", "JSON or text"))
        choices = [True, False] if kind == "boolean" else schema.get("enum")
        default = f"default: {json.dumps(schema['default'], ensure_ascii=False)}" if "default" in schema else "optional"
        description = one_line(str(schema.get("description", "")), 200)
        if choices:
            texts = (json.dumps(choice, ensure_ascii=False) for choice in choices)
            options = [(one_line(text.strip('"') or text), text) for text in texts]
            menu = widgets.Dropdown(options=options if name in self._required else [(f"({default})", ""), *options])
            inputs = [menu, widgets.HTML(html.root(tag("div.dim", description)))]
        else:
            inputs = [text_box(dotted(_KINDS.get(kind, kind), name not in self._required and default, description))]
        self._inputs.append((name, inputs[0], kind == "string" and not choices))
        label = widgets.HTML(html.root(html.text_block(name, code=True)), layout={"flex": "0 0 120px"})
        return widgets.HBox([label, *inputs])


def _resolved(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """The schema without an `or null`, and with the definition that it refers to filled in."""
    if not isinstance(schema, dict):
        return {}
    options = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf") or ()
    if isinstance(schema.get("type"), list):
        options = [{"type": kind} for kind in schema["type"]]
    others = [option for option in options if option != {"type": "null"}]
    if len(others) == 1 and isinstance(others[0], dict):
        schema = schema | others[0]
    definitions = root.get("$defs") or root.get("definitions") or {}
    return {**definitions.get(schema.get("$ref", "").rpartition("/")[2], {}), **schema}


def set_visible(widget: Any, is_visible: object) -> None:
    widget.layout.display = None if is_visible else "none"


class MovePanel:
    """The controls for a turn: a box for the reply, and a form for each tool. `send` gets what is entered."""

    def __init__(self, send: Callable[[Turn, AssistantMessage], None]) -> None:
        self._send = send
        self._turns: list[Turn] = []
        self._tools: list[Tool] = []
        self._who = widgets.Dropdown(layout={"width": "200px"})
        self._how_many = widgets.HTML()
        self._choice = widgets.HBox([self._who, self._how_many])
        self._text = text_box("Your reply", rows=2)
        self._reply = button("Send reply", self._on_reply, 110, button_style="primary")
        self._tool = widgets.Dropdown(layout={"width": "200px"})
        self._tool.observe(lambda _: self._show_form(), "value")
        self._call = button("Call tool", self._on_call, 110, button_style="primary")
        picker = widgets.HBox([self._tool, self._call], layout={"justify_content": "space-between"})
        self._calling = widgets.VBox([picker, widgets.VBox()]).add_class("vf-calling")
        replying = widgets.HBox([self._text, self._reply])
        self.box = widgets.VBox([self._choice, self._calling, replying]).add_class("vf-moves")
        self.offer([])

    @property
    def turn(self) -> Turn | None:
        """The one that the controls answer."""
        turns = self._turns
        return next((turn for turn in turns if turn.position == self._who.value), turns[0] if turns else None)

    def offer(self, turns: list[Turn]) -> None:
        """Show the turns that wait. With none, the controls stay in place, so that nothing moves under the pointer."""
        chosen, self._turns = self._who.value, turns
        options = tuple((f"{one_line(turn.trace.agent.name)}, trace {turn.position}", turn.position) for turn in turns)
        if turns and options != self._who.options:
            self._who.options = options
            self._who.value = chosen if any(turn.position == chosen for turn in turns) else turns[0].position
        self._how_many.value = html.root(tag("div.dim", f"{len(turns)} are waiting for you; answer in any order."))
        set_visible(self._choice, len(turns) > 1)
        self._reply.disabled = self._call.disabled = not turns
        turn = self.turn
        if turn and turn.tools != self._tools:
            self._tools = turn.tools
            self._tool.options = [tool.name for tool in turn.tools]
            self._tool.index = 0 if turn.tools else None
            self._show_form()
        set_visible(self._calling, self._tools)

    def _show_form(self) -> None:
        if self._tool.index is not None:
            picker, old = self._calling.children
            self._calling.children = [picker, ToolForm(self._tools[self._tool.index])]
            close_widgets(old)

    def _on_reply(self) -> None:
        # Sending nothing is refused, or a double click would end the attempt.
        turn, text = self.turn, self._text.value
        if turn and text:
            self._text.value = ""
            self._send(turn, AssistantMessage(content=text))

    def _on_call(self) -> None:
        if turn := self.turn:
            self._send(turn, AssistantMessage(tool_calls=[self._calling.children[1].call()]))


class Playground(widgets.VBox):  # type: ignore[misc]
    """An episode in which you take the model's turns, with the mouse or from code. It is not saved.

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
        self._board = widgets.HTML(html.root(*_board(self._game, f"Task {i}", None, True)))
        self._problem = widgets.HTML(layout={"display": "none"})
        self._moves = MovePanel(lambda turn, message: self._on_click(self._answer(turn, message)))
        self._stop = button("Stop", lambda: self._on_click(self._end()), 84, icon="stop")
        self._number = widgets.IntText(self._i, tooltip="The task's position", layout={"width": "80px"})
        self._number.observe(
            lambda change: self._on_click(self._restart(change.new)) if change.new != self._i else None, "value"
        )
        footer = [
            button("Restart", lambda: self._on_click(self._restart(self._i)), 96, icon="refresh"),
            self._stop,
            widgets.HTML(html.root(tag("div.dim", "Task")), layout={"margin": "0 0 0 auto"}),
            self._number,
            button("Next task", lambda: self._on_click(self._restart(self._i + 1)), 110, icon="chevron-right"),
        ]
        style = widgets.HTML(html.style(), layout={"display": "none"})
        parts = [style, self._board, self._moves.box, self._problem, widgets.HBox(footer)]
        super().__init__(parts, layout={"max_width": "980px"}, _dom_classes=["vf-play"])
        _take_over_cell(self)
        _submit(self._begin(self._game, self._i))
        self._first_picture = _submit(self._settle())

    @property
    def episode(self) -> Episode | None:
        """The finished episode, with its rewards; None until then."""
        return self._game.episode if self._game.is_finished else None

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

    @explaining_arguments(lambda name, _: f" A tool's arguments go in a dict: call(tool, {{{name!r}: ...}}).")
    async def call(
        self, name: str, arguments: Mapping[str, Any] | str | None = None, *, trace: int | str | None = None
    ) -> str | None:
        """Call a tool, and get the text of its result; None if a stop kept it from running. See `reply`."""
        if not isinstance(name, str) or not isinstance(arguments, Mapping | str | None):
            raise ConfigError('call takes a tool\'s name and a dict of arguments, as in call("add", {"a": 1}).')
        text = arguments if isinstance(arguments, str) else json.dumps(jsonable(arguments or {}), ensure_ascii=False)
        return await self.reply(AssistantMessage(tool_calls=[ToolCall(name=name, arguments=text)]), trace=trace)

    async def restart(self, i: int | None = None) -> None:
        """Begin afresh, on task `i` if it is given."""
        await self._from_code(lambda: self._restart(self._i if i is None else i))

    def close(self) -> None:
        """End the episode, put its tools away and remove the widget."""
        if _open.pop(self, None) is None:
            return
        if running_loop() is background_loop():
            _submit(self._shut())
        else:
            wait(self._shut())

    def _on_click(self, work: Coroutine[Any, Any, object]) -> None:
        async def guarded() -> None:
            try:
                set_visible(self._problem, False)
                await work
            except Exception as error:
                self._complain(error)

        _submit(guarded())

    def _complain(self, error: Exception) -> None:
        """Show a handler's exception, which would otherwise go only to JupyterLab's log."""
        self._problem.value = html.root(_note(error))
        set_visible(self._problem, True)

    async def _from_code(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if self not in _open:
            raise ConfigError("This game is closed. Begin another with env.play().")
        with interruptible():
            return await asyncio.wrap_future(_submit(work()))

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
        while not playing.done():
            await asyncio.wait([playing], timeout=HEARTBEAT_SECONDS)
            self._draw()

    async def _end(self) -> None:
        if self._playing:
            if not self._playing.cancelling():
                self._playing.cancel()
            await asyncio.wait([self._playing, self._watching])

    async def _shut(self) -> None:
        await self._end()
        close_widgets(self)  # Its call of `close` does nothing, since that is under way.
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
                self._board.value = html.root(*_board(game, f"Task {self._i}", turn, is_on))
                set_visible(self._moves.box, is_on)
                self._stop.disabled = not is_on
        except Exception as error:
            self._complain(error)

    _ipython_display_ = None  # That of ipywidgets 7 would be used in place of the method below.

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """The widget and a still picture, for wherever a saved notebook is read without its kernel."""
        concurrent.futures.wait([self._first_picture], timeout=0.5)
        live = widget_view(self) if self in _open else {}
        return {**live, "text/html": html.style() + self._board.value, "text/plain": repr(self)}

    def __repr__(self) -> str:
        names = dict.fromkeys(turn.trace.agent.name for turn in self._game.waiting)
        state = "stopped" if self._playing and self._playing.done() else "running"
        if names:
            state = f"your turn as {', '.join(names)}"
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
    """The board during play. What the model would see is open; what it would not, such as the answer, is folded."""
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
    """Close the games of this cell's earlier runs, which are out of view and would keep their tools running."""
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

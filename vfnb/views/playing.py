"""The panel of `Env.play`, in which a person takes the model's turns."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import functools
import json
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from vfnb.engine.unsaved import Game, Turn, task_at
from vfnb.models.model import Model
from vfnb.records.episode import Episode
from vfnb.records.errors import ConfigError
from vfnb.records.messages import AssistantMessage, Tool, ToolCall
from vfnb.records.state import save_state
from vfnb.rollout.context import EnvSpec
from vfnb.support.concurrency import HEARTBEAT_SECONDS, background_loop, in_thread, interruptible, running_loop, wait
from vfnb.support.jsonable import clean_text, jsonable
from vfnb.support.text import explaining_arguments, one_line, printable
from vfnb.tasks.taskset import Taskset
from vfnb.views import html
from vfnb.views.cards import transcript
from vfnb.views.html import Markup, tag
from vfnb.views.panel import Panel, as_of, in_words, on_rerun
from vfnb.views.words import dotted

T = TypeVar("T")

_KINDS = {"string": "text", "array": "JSON list", "object": "JSON object"}

_open: set["Playground"] = set()


class ToolForm:
    """The form for calling one tool: a field for each parameter, or one with no name for raw JSON."""

    def __init__(self, tool: Tool) -> None:
        self._tool, schema = tool, tool.parameters
        self._required = schema.get("required") or ()
        self._parameters = {name: _resolved(part, schema) for name, part in (schema.get("properties") or {}).items()}
        self._is_raw = not self._parameters and schema.get("additionalProperties") is not False

    def described(self) -> dict[str, Any]:
        """As `Form` in play.js."""
        raw = {"name": "", "hint": 'Arguments, if any, as JSON: {"name": "value"}', "choices": None}
        fields = [raw] if self._is_raw else [self._field(*item) for item in self._parameters.items()]
        return {"name": self._tool.name, "description": self._tool.description, "fields": fields}

    def call(self, typed: Sequence[str]) -> ToolCall:
        """What is typed in a field is JSON, unless its parameter takes any text."""
        if self._is_raw:
            return ToolCall(name=self._tool.name, arguments=typed[0].strip() or "{}")
        values = {}
        for (name, schema), text in zip(self._parameters.items(), typed, strict=True):
            is_text = schema.get("type") == "string" and not schema.get("enum")
            if text or (is_text and name in self._required):
                try:
                    values[name] = text if is_text else json.loads(text)
                except ValueError:
                    values[name] = text
        return ToolCall(name=self._tool.name, arguments=json.dumps(values, ensure_ascii=False))

    def _field(self, name: str, schema: dict[str, Any]) -> dict[str, Any]:
        kind = str(schema.get("type", "JSON or text"))
        choices = [True, False] if kind == "boolean" else schema.get("enum")
        default = f"default: {json.dumps(schema['default'], ensure_ascii=False)}" if "default" in schema else "optional"
        description = one_line(str(schema.get("description", "")), 200)
        if not choices:
            hint = dotted(_KINDS.get(kind, kind), name not in self._required and default, description)
            return {"name": name, "hint": hint, "choices": None}
        texts = (json.dumps(choice, ensure_ascii=False) for choice in choices)
        options = [(one_line(text.strip('"') or text), text) for text in texts]
        unset = [] if name in self._required else [(f"({default})", "")]
        return {"name": name, "hint": description, "choices": [*unset, *options]}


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


class Playground:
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
        self._chosen: int | None = None
        self._offered: Turn | None = None
        self._forms: list[ToolForm] = []
        self._turn_number = self._game_number = 0
        moves: dict[str, Callable[..., Coroutine[Any, Any, object]]] = {
            "reply": lambda turn, text: self._take(turn, lambda: AssistantMessage(content=clean_text(text))),
            "call": lambda turn, tool, values: self._take(
                turn, lambda: AssistantMessage(tool_calls=[self._forms[tool].call(list(map(clean_text, values)))])
            ),
            "choose": self._choose,
            "restart": lambda task: self._restart(task),
            "stop": self._end,
        }
        self._panel = Panel("play", {name: functools.partial(self._on_click, move) for name, move in moves.items()})
        self._panel.draw(problem="")
        self._draw()
        _open.add(self)
        # A game of the cell's earlier run is out of view, and would keep its tools running.
        on_rerun(self.close)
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
        """End the episode and put its tools away. The panel keeps the transcript, and loses its controls."""
        if self not in _open:
            return
        _open.discard(self)
        if running_loop() is background_loop():
            _submit(self._shut())
        else:
            wait(self._shut())

    def _on_click(self, move: Callable[..., Coroutine[Any, Any, object]], **arguments: Any) -> None:
        async def guarded() -> None:
            """A handler's exception would otherwise go only to JupyterLab's log."""
            try:
                self._panel.draw(problem="")
                await move(**arguments)
            except Exception as error:
                self._panel.draw(problem=in_words(error))

        _submit(guarded())

    async def _from_code(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if self not in _open:
            raise ConfigError("This game is closed. Begin another with env.play().")
        with interruptible():
            return await asyncio.wrap_future(_submit(work()))

    # All that follows runs on the background loop.

    async def _restart(self, i: int) -> None:
        async with self._restarting:
            game = await in_thread(lambda: self._new_game(i))
            await self._end()
            if self in _open:
                await self._begin(game, int(i))
        await self._settle()

    async def _begin(self, game: Game, i: int) -> None:
        self._game, self._i, self._chosen = game, i, None
        self._game_number += 1
        self._playing = playing = asyncio.create_task(game.run())
        self._watching = asyncio.create_task(self._watch(playing))
        await asyncio.sleep(0)  # A task that is cancelled before its first step would not even clean up.

    async def _watch(self, playing: "asyncio.Task[None]") -> None:
        while not playing.done():
            await asyncio.wait([playing], timeout=HEARTBEAT_SECONDS)
            try:
                self._draw()
            except Exception as error:
                self._panel.draw(problem=in_words(error))

    async def _end(self) -> None:
        if self._playing:
            if not self._playing.cancelling():
                self._playing.cancel()
            await asyncio.wait([self._playing, self._watching])

    async def _shut(self) -> None:
        await self._end()
        self._panel.close()

    async def _choose(self, position: int) -> None:
        self._chosen = position
        self._draw()

    async def _take(self, turn: int, message: Callable[[], AssistantMessage]) -> None:
        """A move from the panel, unless the turn that it was made for has passed."""
        if self._offered and turn == self._turn_number:
            await self._answer(self._offered, message())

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
        # Offering another trace's turn while a tool runs would switch conversations under the person's hands.
        waiting = [] if game.is_running_a_call else game.waiting
        turn = next((turn for turn in waiting if turn.position == self._chosen), waiting[0] if waiting else None)
        progress = game.episode and transcript.stamp(game.episode), len(game.notes)
        stamp = game, self._game_number, progress, turn, len(waiting), is_on
        if stamp == self._drawn:
            return
        self._drawn = stamp
        if turn is not self._offered:
            self._offered, self._turn_number = turn, self._turn_number + 1
        if turn:
            self._chosen, self._forms = turn.position, [ToolForm(tool) for tool in turn.tools]
        board = html.join(_board(game, f"Task {self._i}", turn, is_on))
        self._panel.draw(
            html=html.root(board),
            game=self._game_number,
            task=self._i,
            isOn=is_on,
            waiting=[(f"{one_line(item.trace.agent.name)}, trace {item.position}", item.position) for item in waiting],
            chosen=self._chosen,
            turn=turn and self._turn_number,
            forms=[form.described() for form in self._forms],
        )
        note = as_of("To play, run the cell again.") if is_on else None
        self._panel.save(html.page(board, note), repr(self))

    def _ipython_display_(self) -> None:
        concurrent.futures.wait([self._first_picture], timeout=0.5)
        self._panel.show()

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
    messages = html.join(transcript.branches(trace, is_live=True) if trace else ())
    state = html.pill(whose, "running") if turn else html.pill("working", "dropped")
    yield html.head(title, state, transcript.raw_switch(messages))
    yield messages
    hidden = [
        transcript.task_fields(episode.task.data, is_open=True),
        transcript.state_facts(save_state(trace.state), trace.info) if trace else None,
        *(transcript.trace_card(item, "running", i) for i, item in enumerate(episode.traces) if item is not trace),
    ]
    if any(hidden):
        yield html.folded("What the model does not see", *hidden)


def _note(error: Exception) -> Markup:
    return tag("div.note.failed", in_words(error))


def _submit(work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    return asyncio.run_coroutine_threadsafe(work, background_loop())


@atexit.register
def _close_all() -> None:
    for playground in list(_open):
        with contextlib.suppress(Exception):
            playground.close()

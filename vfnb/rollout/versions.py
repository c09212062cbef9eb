"""The digests of all of an Env's code, taken as a run starts and again as it ends, to tell an edit from a cache."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from vfnb.models.model import spec_of
from vfnb.rollout.config import AgentConfig
from vfnb.rollout.flows.base import SingleAgent, has_hook, hook_code
from vfnb.support.concurrency import cells_run
from vfnb.support.fingerprint import (
    Code,
    Depth,
    NamedValues,
    as_version,
    fingerprint,
    note_own_changes,
    walking_tables_once,
)
from vfnb.support.keys import looks_secret, remember

if TYPE_CHECKING:
    from vfnb.rollout.context import RunContext

_FIRST_LOOK_SECONDS = 0.02
_WAIT_PER_SECOND_OF_LOOKING = 50


class Part(NamedTuple):
    """One digest's place. `key` is such as `tool/search` or `reward/correct`; `table` says what it covers."""

    table: str
    key: str


class Versions:
    """What a run's code was as it started.

    What changes while the user waits for a run is the run's own doing: a counter, a cache or a log. The digest at its
    end then stands for the same version. Where cells can run meanwhile, each changed value needs some evidence of
    that: the code assigns it, it began empty, or it was seen to change more than once. Otherwise it is `edited`.
    """

    def __init__(self, context: "RunContext") -> None:
        self._context = context
        self.tools: dict[str, dict[str, Any]] = {}
        self.reads: dict[str, dict[str, str]] = {}
        """By key, the digest of each value that the code names, so that a message can say which one differs."""
        self.edited: dict[str, list[str]] = {}
        """By key, the names of the values."""
        self.digests: dict[Part, str] = {}
        self._versions: dict[Part, str] = {}
        self._seen: dict[str, str] = {}
        self._others: dict[str, Code] = {}
        self._own: set[tuple[str, str]] = set()
        self._changes: Counter[tuple[str, str]] = Counter()
        self._cells: int | None = None
        self._next_look: asyncio.TimerHandle | None = None
        self._setups = -1
        self.cover_new_tasks()

    def cover_new_tasks(self) -> None:
        """Take the digests of the classes of task that the context has met since."""
        if self._setups != len(self._context.setups.all()):
            with walking_tables_once():
                self._setups, self.tools = len(self._context.setups.all()), self._describe_tools()
                self._add(dict(self._take(self.tools)))

    def of(self, function: Any) -> str:
        """The version of other code that the run calls, which is watched from now on."""
        part = Part("others", f"other/{id(function)}")
        self._others[part.key] = Code(function)
        self._add({part: fingerprint(function)})
        return self._versions[part]

    def table(self, table: str) -> dict[str, str]:
        return {part.key: version for part, version in self._versions.items() if part.table == table}

    @property
    def aliases(self) -> dict[str, str]:
        """The digests that it has seen stand for another version, which a resume in another process must know."""
        return {digest: version for digest, version in self._seen.items() if digest != version}

    def begin(self) -> None:
        """Call it on the loop that plays the episodes."""
        self._cells = cells_run()
        if self._cells is None:
            self._look_after(_FIRST_LOOK_SECONDS)

    def end(self, *, is_own: bool = False) -> None:
        """With `is_own`, the caller knows that nothing else has run."""
        if self._next_look:
            self._next_look.cancel()
        with walking_tables_once():
            now = dict(self._take(self._describe_tools()))
        changed = {part: digest for part, digest in now.items() if self.digests.get(part, digest) != digest}
        if changed and not (is_own or (self._cells is not None and self._cells == cells_run())):
            self._look()
            for key in {part.key for part in changed}:
                names = [name for place, name in self._changes if place == key]
                unexplained = [name for name in names if self._changes[key, name] < 2 and (key, name) not in self._own]
                if unexplained or not names:
                    self.edited[key] = unexplained
            changed = {part: digest for part, digest in changed.items() if part.key not in self.edited}
        note_own_changes(self.digests, changed)
        self.digests |= changed
        self._seen |= {digest: self._versions[part] for part, digest in changed.items()}

    def _add(self, digests: dict[Part, str]) -> None:
        for part in digests.keys() - self.digests.keys():
            self.digests[part] = digests[part]
            self._versions[part] = self._seen[digests[part]] = as_version(digests[part])
        self._versions = dict(sorted(self._versions.items()))
        self.reads = self._read(is_first=True) | self.reads
        self._last_read = self.reads

    def _look_after(self, seconds: float) -> None:
        def look() -> None:
            began = time.perf_counter()
            self._look()
            self._look_after(max(2 * seconds, _WAIT_PER_SECOND_OF_LOOKING * (time.perf_counter() - began)))

        self._next_look = asyncio.get_running_loop().call_later(seconds, look)

    def _look(self) -> None:
        before, self._last_read = self._last_read, self._read()
        for key, digests in self._last_read.items():
            self._changes.update((key, name) for name in digests if before.get(key, digests).get(name) != digests[name])

    def _read(self, *, is_first: bool = False) -> dict[str, dict[str, str]]:
        reads: dict[str, dict[str, str]] = {}
        # Many tools read one large table. Holding a value keeps its id from being used again.
        known: dict[int, tuple[Any, str]] = {}
        for key, code in self._code():
            found = NamedValues(code)
            for name, values in found.values.items():
                known |= {id(one): (one, fingerprint([one])[:8]) for one in values if id(one) not in known}
                reads.setdefault(key, {})[name] = "".join(known[id(one)][1] for one in values)
                if is_first:
                    remember(
                        *(one for one in values if isinstance(one, str) and len(one) > 9 and looks_secret(name, one))
                    )
                    if name in found.assigned or all(isinstance(one, list | dict | set) and not one for one in values):
                        self._own.add((key, name))
        return reads

    def _code(self) -> Iterator[tuple[str, Code]]:
        context, flow = self._context, self._context.flow
        yield from self._others.items()
        for setup in context.setups.all():
            yield from ((key, bound.code) for key, bound in setup.scorer.signals.items())
            yield from ((f"{one.signal.kind}/{one.signal.name}", one.code) for one in setup.controls.all)
            yield from ((f"hook/{hook.label}", hook.code) for hook in setup.hooks.values())
            yield from ((f"hook/{label}", code) for label, code in setup.sandbox_methods.items())
        toolboxes = [("", setup.toolbox) for setup in context.setups.all()]
        for prefix, toolbox in [*toolboxes, *((f"{role}/", box) for role, box in context.setups.role_tools.items())]:
            yield from (
                (f"tool/{prefix}{name}", Code(one)) for one, names in toolbox.names_by_source() for name in names
            )
        for name in ("setup", "run", "finalize"):
            if has_hook(flow, name) and type(flow) is not SingleAgent:
                yield f"flow/{name}", Code(hook_code(flow, name), flow)
        for _, model, _ in map(context.role_settings, context.role_names or ["agent"]):
            if model and spec_of(model).function:
                yield model.name, Code(spec_of(model).function)

    def _describe_tools(self) -> dict[str, dict[str, Any]]:
        setups = self._context.setups
        tools = {name: tool for setup in setups.all() for name, tool in setup.toolbox.describe().items()}
        for role, toolbox in setups.role_tools.items():
            tools |= {f"{role}/{name}": tool for name, tool in toolbox.describe().items()}
        return tools

    def _take(self, tools: dict[str, dict[str, Any]]) -> Iterator[tuple[Part, str]]:
        context, flow = self._context, self._context.flow
        yield from ((Part("others", key), code.digest()) for key, code in self._others.items())
        for name, tool in tools.items():
            yield from ((Part(f"tool {depth}", f"tool/{name}"), tool[depth]) for depth in ("code", "data"))
        for number, setup in enumerate(context.setups.all()):
            yield from (
                (Part(f"signals {number}", key), one.code.digest()) for key, one in setup.scorer.signals.items()
            )
            for control in setup.controls.all:
                key = f"{control.signal.kind}/{control.signal.name}"
                yield Part("code", key), control.code_digest()
                yield Part("hooks", key), control.code.digest()
            used = (hook for hook in setup.hooks.values() if hook.name not in ("validate", "solve"))
            yield from ((Part("hooks", f"hook/{hook.label}"), hook.code.digest()) for hook in used)
            yield from ((Part("more", f"hook/{label}"), one.digest()) for label, one in setup.sandbox_methods.items())
        for name in ("setup", "run"):
            if has_hook(flow, name) and type(flow) is not SingleAgent:
                key = f"flow/{name}"
                yield Part("code", key), flow._version(name, Depth.CONSTANTS) or ""
                # Roles have settings that shape no transcript, and are compared one by one.
                yield Part("more", key), flow._version(name, Depth.EVERYTHING, (AgentConfig,)) or ""
        yield Part("finalize", "flow/finalize"), flow._version("finalize", Depth.EVERYTHING) or ""
        for name in context.role_names or ["agent"]:
            role, model, _ = context.role_settings(name)
            if program := role.harness.program:
                yield Part("program", f"harness/{name}"), program._version()
                yield Part("more", f"harness/{name}"), program._version(Depth.EVERYTHING)
            if model and spec_of(model).function:
                yield Part("functions", model.name), fingerprint(spec_of(model).function)

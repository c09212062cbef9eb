"""The digests of all of an Env's code, taken as a run starts and again as it ends, to tell an edit from a cache."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from vfnb.models.model import spec_of
from vfnb.rollout.config import AgentConfig
from vfnb.rollout.flows.base import SingleAgent, has_hook
from vfnb.support.concurrency import cells_run
from vfnb.support.fingerprint import Depth, as_version, fingerprint, note_own_changes

if TYPE_CHECKING:
    from vfnb.rollout.context import RunContext


class Part(NamedTuple):
    """One digest's place. `name` is such as `tool/search` or `reward/correct`; `table` says what it covers."""

    table: str
    name: str


class Versions:
    """What a run's code was as it started.

    What changes while the user waits for a run is the run's own doing: a counter, a cache or a log. The digest at its
    end then stands for the same version. If cells could run meanwhile, that holds only for code which was seen to
    change by the time that the first episode ended, and any other change is `edited`.
    """

    def __init__(self, context: "RunContext") -> None:
        self._context = context
        self.tools: dict[str, dict[str, Any]] = {}
        self._digests: dict[Part, str] = {}
        self._versions: dict[Part, str] = {}
        self._seen: dict[str, str] = {}
        self._others: dict[Part, Any] = {}
        self._setups = -1
        self.cover_new_tasks()
        self._changes_itself: set[Part] | None = None
        self._cells: object = None
        self.edited: list[Part] = []

    def cover_new_tasks(self) -> None:
        """Take the digests of the classes of task that the context has met since."""
        if self._setups != len(self._context.setups.all()):
            self._setups, self.tools = len(self._context.setups.all()), self._describe_tools()
            for part, digest in dict(self._take(self.tools)).items():
                self._add(part, digest)

    def of(self, function: Any) -> str:
        """The version of other code that the run calls, which is watched from now on."""
        part = Part("others", f"other/{id(function)}")
        self._others[part] = function
        self._add(part, fingerprint(function))
        return self._versions[part]

    def _add(self, part: Part, digest: str) -> None:
        if part not in self._digests:
            self._digests[part] = digest
            self._versions[part] = self._seen[digest] = as_version(digest)

    def table(self, table: str) -> dict[str, str]:
        return {part.name: version for part, version in self._versions.items() if part.table == table}

    @property
    def aliases(self) -> dict[str, str]:
        """The digests that it has seen stand for another version, which a resume in another process must know."""
        return {digest: version for digest, version in self._seen.items() if digest != version}

    def begin(self) -> None:
        self._cells = cells_run()

    def note_an_episode(self) -> None:
        if self._changes_itself is None:
            self._changes_itself = set(self._changed()) if self._cells is None else set()

    def end(self, *, is_own: bool = False) -> None:
        """With `is_own`, the caller knows that nothing else has run."""
        changed = self._changed()
        if not (is_own or (self._cells is not None and self._cells == cells_run())):
            edited = {part.name: part for part in changed if part not in (self._changes_itself or ())}
            self.edited = [part for part in edited.values() if part.table != "functions"]
            changed = {part: digest for part, digest in changed.items() if part.name not in edited}
        note_own_changes(self._digests, changed)
        self._digests |= changed
        self._seen |= {digest: self._versions[part] for part, digest in changed.items()}

    def _changed(self) -> dict[Part, str]:
        now = self._take(self._describe_tools())
        return {part: digest for part, digest in dict(now).items() if self._digests.get(part, digest) != digest}

    def _describe_tools(self) -> dict[str, dict[str, Any]]:
        setups = self._context.setups
        tools = {name: tool for setup in setups.all() for name, tool in setup.toolbox.describe().items()}
        for role, toolbox in setups.role_tools.items():
            tools |= {f"{role}/{name}": tool for name, tool in toolbox.describe().items()}
        return tools

    def _take(self, tools: dict[str, dict[str, Any]]) -> Iterator[tuple[Part, str]]:
        context, flow = self._context, self._context.flow
        yield from ((part, fingerprint(function)) for part, function in self._others.items())
        for name, tool in tools.items():
            yield from ((Part(f"tool {depth}", f"tool/{name}"), tool[depth]) for depth in ("code", "data"))
        for number, setup in enumerate(context.setups.all()):
            for key, bound in setup.scorer.signals.items():
                yield from ((Part(f"signals {number} {depth}", key), bound.digest(depth)) for depth in Depth)
            for control in setup.controls.all:
                key = f"{control.signal.kind}/{control.signal.name}"
                yield Part("code", key), control.code_digest()
                yield Part("hooks", key), control.digest(Depth.EVERYTHING)
            used = (hook for hook in setup.hooks.values() if hook.name not in ("validate", "solve"))
            yield from ((Part("hooks", f"hook/{hook.label}"), hook.digest()) for hook in used)
            yield from ((Part("more", f"hook/{label}"), digest()) for label, digest in setup.sandbox_methods.items())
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

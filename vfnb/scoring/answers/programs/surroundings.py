"""What the tests change around the code: streams, patches, seeds and names. It runs in the sandbox."""

import posix
import sys

from vfnb.scoring.answers.programs.peer import locate

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

STREAMS = ("stdout", "stderr")
SETTINGS: "dict[str, Any]" = {
    "set_folder": ("chdir", posix.getcwd),
    "set_variables": ("env", lambda: tuple(locate("os.environ").items())),
}
"""For each, a word that shows that the tests may change it, and how to read it."""
ABSENT = object()


class Surroundings:
    """Watches for changes, and words each as a call of a method of `Solution`."""

    def __init__(self, job: "dict[str, Any]", scope: "dict[str, Any]", starter_scope: "dict[str, Any]") -> None:
        self.scope, self.starter_scope, self.generators = scope, starter_scope, job["generators"]
        self.names: dict[str, Any] = dict.fromkeys(job["shared_names"], ABSENT)
        self.streams = {name: getattr(sys, name) for name in STREAMS}
        self.redirected = dict.fromkeys(STREAMS, False)
        self.depth_limit = sys.getrecursionlimit()
        self.patches = [patch for patch in map(Patch.at, job["patch_targets"]) if patch]
        self.pending = relays(job["tests"])
        self.settings = {name: read() for name, (word, read) in SETTINGS.items() if word in job["tests"]}
        self.seeds: Any = None
        if self.generators:
            from vfnb.scoring.answers.programs.seeds import Seeds

            self.seeds = Seeds()
            # Until the tests use a generator, the code keeps its own seed.
            self.seeds.changes(self.generators)

    def shared(self, scope: "dict[str, Any]") -> "dict[str, Any]":
        """The names that the code may use, as far as they are defined there."""
        return {name: scope[name] for name in self.names if name in scope}

    def changes(self, is_outermost: bool) -> "tuple[Any, ...]":
        found, self.pending = self.pending, []
        shared = self.shared(self.starter_scope) | self.shared(self.scope) if self.names else {}
        for name, value in shared.items():
            if value is not self.names[name]:
                self.names[name] = value
                found.append(("define", name, value))
        for name, original in self.streams.items():
            if (getattr(sys, name) is not original) != self.redirected[name]:
                self.redirected[name] = not self.redirected[name]
                found.append(("capture", name, self.redirected[name]))
        # Inside a callback the limit is the grader's own doing.
        if is_outermost and sys.getrecursionlimit() != self.depth_limit:
            self.depth_limit = sys.getrecursionlimit()
            found.append(("limit_depth", self.depth_limit))
        for name, last in self.settings.items():
            self.settings[name] = SETTINGS[name][1]()
            if self.settings[name] != last:
                found.append((name, self.settings[name]))
        for patch in self.patches:
            found.extend(patch.changes())
        if self.seeds:
            found.extend(("seed", *change) for change in self.seeds.changes(self.generators))
        return tuple(found)

    def hear(self, what: str, name: str, detail: "Any") -> None:
        """Take in what the code has printed, or drawn from a generator."""
        if what == "drawn":
            self.seeds.follow(name, detail)
        elif name in STREAMS and type(detail) is str:
            getattr(sys, name).write(detail)


def relays(tests: str) -> "list[Any]":
    """Patches that bring the code's warnings and log records to tests that look for them."""

    def warn(message: "Any", category: "Any" = None, *_: "Any", **__: "Any") -> None:
        locate("warnings.warn")(message, category)

    def log(logger: "Any", level: int, message: "Any", args: "Any", **_: "Any") -> None:
        locate("logging.getLogger")(None if logger.name == "root" else logger.name).log(level, message, *args)

    found: list[Any] = []
    if "warn" in tests.lower():
        found.append(("replace", "warnings.warn", warn))
    if "Logs(" in tests or "caplog" in tests:
        found += [("replace", "logging.Logger._log", log), ("replace", "logging.Logger.isEnabledFor", lambda *_: True)]
    return found


class Patch:
    """An attribute of a module or a class that the tests may replace."""

    def __init__(self, path: str) -> None:
        owner, _, self.name = path.rpartition(".")
        self.path, self.space = path, vars(locate(owner))
        self.original = self.last = self.space.get(self.name, ABSENT)

    @classmethod
    def at(cls, path: str) -> "Patch | None":
        try:
            return cls(path)
        except (ImportError, AttributeError, TypeError):
            # If the tests do patch it, they will raise the same.
            return None

    def changes(self) -> "list[Any]":
        value = self.space.get(self.name, ABSENT)
        if value is self.last:
            return []
        self.last = value
        return [("restore", self.path) if value is self.original else ("replace", self.path, value)]

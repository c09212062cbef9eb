"""`Env.export`: puts a package together, checks it, writes it, and reports on it."""

import hashlib
import inspect
import os
import re
import shlex
import sys
import warnings
from collections import Counter
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import vfnb as vf
from vfnb.engine.source import listed, location, quoted
from vfnb.export import check, project
from vfnb.export.files import Package
from vfnb.export.writer import Writer
from vfnb.rollout.context import env_spec_of
from vfnb.support.fingerprint import use_of
from vfnb.support.notebook import Shown
from vfnb.support.text import count, printable
from vfnb.support.version import __version__
from vfnb.tasks.taskset import RowTaskset, as_taskset
from vfnb.views import html
from vfnb.views.html import tag

# By each extra of vfnb, the source that needs it. A module is imported under a numbered name if its own is taken.
_EXTRAS = {
    "math": rb"graders((_\d+)?\.| import .*\b)math",
    "schema": rb"graders((_\d+)?\.| import .*\b)json_schema",
    "mcp": rb"MCPServer",
    "local": rb"Model\.local|vllm_tokens",
    "reasoning-gym": rb"vfnb\.envs\.reasoning_gym",
    "textarena": rb"vfnb\.envs\.textarena",
}


@dataclass(frozen=True, repr=False)
class Export(Shown):
    """The result of `Env.export`. Rely on the package only if `ok`."""

    path: Path
    """The project's folder, for `pip install` or `vf.load`."""
    name: str
    """The id under which `vf.load` and `vfnb eval` find it once it is installed."""
    problems: list[str] = field(default_factory=list)
    """What could not be carried, or came out differently in a fresh process."""
    notes: list[str] = field(default_factory=list)
    """What was carried in a way that you should know of."""
    variables: dict[str, str] = field(default_factory=dict)
    """The environment variables that the package reads, and what each is for."""
    dependencies: list[str] = field(default_factory=list)
    """The requirements in its pyproject.toml. vfnb is not among them."""
    files: list[str] = field(default_factory=list)
    """What was written, relative to `path`."""

    @property
    def ok(self) -> bool:
        """Whether everything was carried, and a fresh process loaded the same tasks, signals, tools and flow."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        verdict = ". A fresh process loads the same Env." if self.ok else ", but it is INCOMPLETE:"
        lines = [f"Exported {self.name} to {self.path}{verdict}"]
        lines += [f"  - {problem}" for problem in self.problems]
        lines += [f"  Variable {name}: {purpose}." for name, purpose in self.variables.items()]
        lines += [f"  Note: {note}" for note in self.notes]
        return printable("\n".join(lines))

    def _repr_html_(self) -> str:
        verdict = html.pill("checked", "scored") if self.ok else html.pill("incomplete", "failed")
        variables = (tag("div", tag("code", name), " ", tag("span.dim", use)) for name, use in self.variables.items())
        path = str(self.path.relative_to(Path.cwd()) if self.path.is_relative_to(Path.cwd()) else self.path)
        folder = shlex.quote(os.path.join(os.curdir, path))
        commands = f"pip install /path/to/vfnb {folder}\nvfnb eval {self.name} -m MODEL"
        card = html.card(
            html.head(self.name, verdict, tag("span.dim", path)),
            *(tag("div.note.failed", problem) for problem in self.problems),
            html.facts([("needs", ", ".join(["vfnb", *self.dependencies])), ("variables", html.join(variables))]),
            *(tag("div.note", note) for note in self.notes),
            html.folded(count(len(self.files), "file"), html.text_block("\n".join(self.files), code=True)),
            html.text_block(commands, code=True) if self.ok else None,
        )
        return html.page(card)


def export(env: vf.Env, folder: str | os.PathLike[str], name: str | None = None, overwrite: bool = False) -> Export:
    if not isinstance(folder, str | os.PathLike) or folder == "":
        raise vf.ConfigError(f'export takes the path of a folder, as in env.export("my_env"), not {folder!r}.')
    path = Path(folder).expanduser().resolve()
    module = project.module_name(path.name if name is None else name)
    destination = project.Destination(path, overwrite)
    destination.check(["pyproject.toml", "README.md", f"{module}/__init__.py", f"{module}/environment.py"])
    survey = check.EnvDigest(env)
    package = _checked_package(env, module, survey, keeps_decorators=True)
    if package.problems and re.search(rb"(?m)^@", package.files.get("environment.py", b"")):
        undecorated = _checked_package(env, module, survey, keeps_decorators=False)
        if not undecorated.problems:
            package = undecorated
    _name_what_the_check_cannot_see(env, survey, package)
    dependencies = _requirements(package)
    problems = list(map(package.keys.redacted, dict.fromkeys(package.problems)))
    notes = list(map(package.keys.redacted, dict.fromkeys([*env_spec_of(env).redefinitions(), *package.notes])))
    test = project.EXPORT_TEST.format(
        module=module,
        limit=None if as_taskset(env.tasks).bounded else check.ENDLESS_SAMPLE,
        number=len(survey.task_hashes),
        digest=hashlib.sha256("".join(survey.task_hashes).encode()).hexdigest()[:16],
        weights={signal.name: signal.weight for signal in env_spec_of(env).rewards},
    )
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    variables = [f"`{name}`: {use}." for name, use in package.keys.purposes.items()]
    files = project.project_files(module, test, python, dependencies, problems, variables, notes)
    files |= {f"{module}/{name}": content for name, content in package.files.items()}
    destination.write(files)
    if problems:
        warnings.warn(f"The export to {path} is incomplete. {problems[0]}", vf.VfnbWarning, stacklevel=3)
    return Export(
        path, project.project_name(module), problems, notes, package.keys.purposes, dependencies, sorted(files)
    )


def _checked_package(env: vf.Env, module: str, survey: check.EnvDigest, *, keeps_decorators: bool) -> Package:
    package = Package(module)
    writer = Writer(package, survey, keeps_decorators=keeps_decorators)
    text, load = writer.write(env, project.project_name(module))
    scripts = [Path(space["__file__"]) for space in writer.module.loose if space.get("__file__")]
    package.add_source(text, "environment.py", scripts[-1].resolve() if scripts else None)
    _refuse_a_package_for_verifiers(env, survey, package)
    files = package.files
    required = package.keys.required_by(files[name].decode("latin-1") for name in files if name.endswith(".py"))
    files["__init__.py"] = _init(load, required).encode(errors="backslashreplace")
    if required or "from ._support import" in text:
        files["_support.py"] = project.SUPPORT.encode()
    # A key may have come to light only after a file that holds it was taken.
    for name in [name for name, content in files.items() if package.keys.found_in(content.decode("latin-1"))]:
        del files[name]
        package.problems.append(f"{name} was left out, since it holds a key.")
    if not writer.has_gaps:
        package.problems += check.differences(env, package, module, [script.parent for script in scripts])
    return package


def _init(load: str, required: dict[str, str]) -> str:
    text = f"from .environment import {load} as load"
    if required:
        call = listed("require({", (f"{quoted(name)}: {quoted(use)}" for name, use in required.items()), "})")
        text = f"from ._support import require\n\n{call}\n\n{text}  # noqa: E402"
    return f"{text}\n"


def _refuse_a_package_for_verifiers(env: vf.Env, survey: check.EnvDigest, package: Package) -> None:
    """Only `load` can import one, and it builds the Env from the package's classes in a way that has no source."""
    spaces = survey.scopes.values()
    loaded = [space["__name__"] for space in spaces if type(space.get("__loader__")).__module__.startswith("vfnb.")]
    modules = [*package.imported, *(base.__module__ for base in type(as_taskset(env.tasks)).__mro__)]
    if loaded and any(f"{module}.".startswith(("verifiers.", "vfnb.v1.")) for module in modules):
        place = location(loaded[0].partition(".")[0])
        raise vf.ConfigError(
            f"This Env comes from {place}, which is written for verifiers and cannot be exported. Share that "
            "as it is: vf.load and vfnb eval run it. Your settings go in an eval config, and new rewards in its code."
        )


def _name_what_the_check_cannot_see(env: vf.Env, survey: check.EnvDigest, package: Package) -> None:
    for label, kind in survey.unreadable.items():
        package.problems.append(
            f"The state of {label} (a {kind}) can be neither saved nor compared. "
            "Make and fill it in a function that the Env calls, with functools.cache if once is enough."
        )
    tasks = as_taskset(env.tasks)
    if isinstance(tasks, RowTaskset) and tasks.bounded and any(task.data.idx != at for at, task in enumerate(tasks)):
        asks_for_it = any("idx" in inspect.signature(signal.function).parameters for signal in survey.signals)
        remarks = package.problems if asks_for_it else package.notes
        remarks.insert(0, "Only the selected tasks were written, so their idx counts from 0 again.")
    holders = Counter(id(cell) for function in survey.functions for cell in function.__closure__ or ())
    for function in survey.functions:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if holders[id(cell)] > 1 and name in use_of(function.__code__).assigned:
                package.problems.append(
                    f"{function.__name__} shares the nonlocal `{name}` with another function, and in the package each "
                    "has its own. Keep it in `state`, or in a dict."
                )
    package.name_missing_files(survey.possible_paths, survey.possible_paths_in_tasks)
    private = [module for module in package.imported if re.match(r"vfnb\.(?!(extract|graders|v1)\b)", module)]
    if private:
        package.notes.append(
            f"The code imports {', '.join(sorted(private))}, which a release after vfnb {__version__} may change. "
            "Keep to that release, or copy what it uses into the package."
        )


def _requirements(package: Package) -> list[str]:
    """Only what came from an index is named, or pip might fetch a stranger's package of that name."""
    found: set[str] = set()
    source = b"\n".join(content for name, content in package.files.items() if name.endswith(".py"))
    for extra in (extra for extra, pattern in _EXTRAS.items() if re.search(pattern, source)):
        lines = [line for item in metadata.distributions(name="vfnb") for line in item.requires or ()]
        needed = [line.partition(";")[0].strip() for line in lines if re.search(rf"extra == ['\"]{extra}['\"]", line)]
        found.update(needed)
        if not needed:
            package.notes.append(f'It needs an extra of vfnb: pip install "/path/to/vfnb[{extra}]".')
    tops = {module.partition(".")[0] for module in package.imported} - sys.stdlib_module_names - {"vfnb", ""}
    owners = metadata.packages_distributions() if tops else {}
    for top in sorted(tops):
        if top not in owners:
            package.notes.append(
                f"The code imports {top}, which no installed distribution owns. Add it to pyproject.toml."
            )
        for name in owners.get(top, ()):
            distribution = metadata.distribution(name)
            if distribution.read_text("direct_url.json") and "conda" not in (distribution.read_text("INSTALLER") or ""):
                package.notes.append(
                    f"{name} was not installed from an index, so it is not listed. Install it as you did here."
                )
            else:
                found.add(f"{name}>={distribution.version.partition('+')[0]}")
    return sorted(found, key=str.lower)

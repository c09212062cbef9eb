"""Puts a package together, checks it, and writes it."""

import dataclasses
import os
import sys
import tempfile
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from vfnb.export import fresh, paperwork, project
from vfnb.export.cautions import add_cautions
from vfnb.export.dependencies import requirements
from vfnb.export.entry import write_load
from vfnb.export.folder import Destination, write_files
from vfnb.export.origins import location
from vfnb.export.portrait import ENDLESS_SAMPLE, EnvDigest
from vfnb.export.report import Export
from vfnb.export.writer import Writer
from vfnb.records.errors import ConfigError, VfnbWarning
from vfnb.rollout.context import env_spec_of
from vfnb.support.text import count
from vfnb.tasks.taskset import as_taskset

if TYPE_CHECKING:
    from vfnb.env import Env


def export(env: "Env", folder: str | os.PathLike[str], name: str | None = None, overwrite: bool = False) -> Export:
    if not isinstance(folder, str | os.PathLike) or folder == "":
        raise ConfigError(f'export takes the path of a folder, as in env.export("my_env"), not {folder!r}.')
    path = Path(folder).expanduser().resolve()
    module = project.module_name(path.name if name is None else name)
    destination = Destination(path, overwrite)
    destination.check(["pyproject.toml", "README.md", f"{module}/__init__.py", f"{module}/environment.py"])
    survey = EnvDigest().of(env)
    writer = _draft(env, module, survey, keeps_decorators=True)
    _refuse_a_package_for_verifiers(env, writer)
    faults = _faults(env, module, writer)
    if faults and writer.definitions.kept_a_decorator:
        second = _draft(env, module, survey, keeps_decorators=False)
        if not second.remarks.problems and not _faults(env, module, second):
            writer, faults = second, []
    report = _report(env, path, module, writer, faults)
    files = _files(env, module, writer, report)
    destination.write(files)
    report = dataclasses.replace(report, files=sorted(files))
    if not report.ok:
        warnings.warn(f"The export to {path} is incomplete. {report.problems[0]}", VfnbWarning, stacklevel=3)
    return report


def _refuse_a_package_for_verifiers(env: "Env", writer: Writer) -> None:
    """Only `load` can import one, and it builds the Env from the package's classes in a way that has no source."""
    spaces = writer.survey.namespaces.values()
    loaded = [space["__name__"] for space in spaces if type(space.get("__loader__")).__module__.startswith("vfnb.")]
    modules = [*writer.helpers.rewriter.imported, *(base.__module__ for base in type(as_taskset(env.tasks)).__mro__)]
    if loaded and any(f"{module}.".startswith(("verifiers.", "vfnb.v1.")) for module in modules):
        place = location(loaded[0].partition(".")[0])
        raise ConfigError(
            f"This Env comes from {place}, which is written for verifiers and cannot be exported. Share that "
            "as it is: vf.load and vfnb eval run it. Your settings go in an eval config, and new rewards in its code."
        )


def _draft(env: "Env", module: str, survey: EnvDigest, *, keeps_decorators: bool) -> Writer:
    writer = Writer(module, survey, keeps_decorators=keeps_decorators)
    load = write_load(writer, env, project.project_name(module))
    text = writer.module.render(f"The {project.project_name(module)} environment.", load)
    scripts = [Path(space["__file__"]).resolve() for space in writer.namespaces if space.get("__file__")]
    text = writer.helpers.rewriter.rewrite(text, "environment.py", scripts[-1] if scripts else None)
    files = writer.contents.files
    sources = [text, *(content.decode("latin-1") for name, content in files.items() if name.endswith(".py"))]
    generated = {"__init__.py": paperwork.init(load, writer.keys.required_by(sources)), "environment.py": text}
    if any("from ._support import" in content for content in generated.values()):
        generated["_support.py"] = paperwork.SUPPORT
    files |= {name: content.encode(errors="backslashreplace") for name, content in generated.items()}
    # A key may have come to light only after a file that holds it was taken.
    for name in [name for name, content in files.items() if writer.keys.found_in(content.decode("latin-1"))]:
        del files[name]
        writer.remarks.problem(f"{name} was left out, since it holds a key.")
    return writer


def _faults(env: "Env", module: str, writer: Writer) -> list[str]:
    if "not_carried" in writer.module.imports:
        return []
    with tempfile.TemporaryDirectory(prefix="vfnb-export-") as scratch:
        folder = Path(scratch).resolve()
        write_files(folder / module, writer.contents.files)
        return fresh.differences(env, writer, folder, module)


def _report(env: "Env", path: Path, module: str, writer: Writer, faults: list[str]) -> Export:
    add_cautions(writer)
    remarks, survey = writer.remarks, writer.survey
    dependencies = requirements(writer.helpers.rewriter.imported, _extras(writer), remarks)
    problems = [writer.keys.hidden(text) for text in (*remarks.problems, *faults)]
    notes = [writer.keys.hidden(text) for text in (*env_spec_of(env).redefinitions(), *remarks.notes)]
    tasks = count(len(survey.tasks), "task") if as_taskset(env.tasks).bounded else f"first {ENDLESS_SAMPLE} tasks"
    counts = [count(len(names), kind) for kind, names in (*survey.signals.items(), ("tool", survey.tools)) if names]
    checked = "" if problems else f"{', '.join([tasks, *counts])} and settings"
    name = project.project_name(module)
    return Export(path, name, problems, notes, dict(writer.keys.purposes), dependencies, [], checked)


def _extras(writer: Writer) -> set[str]:
    """Also those of a grader that the user's own reward calls, and of a bundled environment."""
    text = b"".join(content for name, content in writer.contents.files.items() if name.endswith(".py"))
    called = {"math": b"graders.math", "schema": b"graders.json_schema", "mcp": b"MCPServer", "local": b"Model.local"}
    called |= {"reasoning-gym": b"vfnb.envs.reasoning_gym", "textarena": b"vfnb.envs.textarena"}
    return writer.extras | {extra for extra, words in called.items() if words in text}


def _files(env: "Env", module: str, writer: Writer, report: Export) -> dict[str, bytes]:
    weights = {signal.name: signal.weight for signal in env_spec_of(env).rewards}
    is_bounded, python = as_taskset(env.tasks).bounded, f"{sys.version_info.major}.{sys.version_info.minor}"
    texts = {
        "pyproject.toml": project.pyproject(module, report.dependencies, python),
        "README.md": paperwork.readme(module, report, writer.survey, is_bounded),
        f"tests/test_{module}.py": paperwork.test(module, writer.survey, weights, is_bounded),
    }
    inside = {f"{module}/{name}": content for name, content in writer.contents.files.items()}
    return {name: text.encode(errors="backslashreplace") for name, text in texts.items()} | inside

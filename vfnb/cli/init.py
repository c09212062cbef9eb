"""`vfnb init`: a small working environment to start from."""

import argparse
import shlex
from collections.abc import Callable
from pathlib import Path

import vfnb as vf


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser("init", help="start a package with a small working environment in it")
    parser.add_argument("name", metavar="NAME", help="the package's name, such as word-games")
    parser.add_argument("-p", "--path", default="environments", help="where its folder goes (default: environments)")
    parser.add_argument("-T", "--add-tool", action="store_true", help="give the model a tool")
    parser.add_argument(
        "-H", "--add-harness", action="store_true", help="add a harness: your own loop around the model"
    )
    parser.add_argument("--force", action="store_true", help="replace the files that init writes, if the folder exists")
    parser.set_defaults(handler=init)


def init(options: argparse.Namespace) -> int:
    from vfnb.export.project import module_name, scaffold, write_files

    module = module_name(options.name)
    folder = Path(options.path).expanduser() / module
    if folder.exists() and not (options.force and folder.is_dir()):
        fix = "Pass --force to replace the files that init writes, or choose" if folder.is_dir() else "Choose"
        raise vf.ConfigError(f"{folder} exists. {fix} another name.")
    files = scaffold(module, with_tool=options.add_tool, with_harness=options.add_harness)
    write_files(folder, files)
    place = shlex.quote(str(folder.resolve() if len(folder.parts) == 1 else folder))
    print(f"Made {folder}, with {', '.join(files)}.")
    print(f"Next: edit {module}/environment.py, then\n  vfnb validate {place}\n  vfnb eval {place} -m MODEL -n 5")
    return 0

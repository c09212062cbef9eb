"""A project's name, and the files that every project has."""

import json
import keyword
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from vfnb.export.origins import is_library, location
from vfnb.records.errors import ConfigError
from vfnb.support.version import __version__

_PYPROJECT = """\
[build-system]
requires = ["hatchling>=1.26"]
build-backend = "hatchling.build"

[project]
name = "{name}"
version = "0.1.0"
description = "A vfnb environment."
readme = "README.md"
requires-python = ">={python}"
# vfnb is left out on purpose. It is on no public index, so pip would fetch whatever a stranger put under that name.
dependencies = [{dependencies}]

[tool.hatch.build]
# A .gitignore further up must not keep the data out of the wheel.
ignore-vcs = true
exclude = ["__pycache__"]

[tool.hatch.build.targets.wheel]
packages = ["{module}"]

[tool.hatch.build.targets.sdist]
only-include = ["{module}", "tests"]

[tool.pytest.ini_options]
pythonpath = ["."]
"""

_USE = """\
## Install

It needs vfnb {version} or later, which is on no public index: install that from your own copy, never by name.
In this folder, run:

```sh
pip install /path/to/vfnb .
```

## Use

```sh
vfnb eval {name} -m MODEL -n 5
```

```python
import vfnb as vf

env = vf.load("{name}")  # or, without installing it, this folder's path
```

With pytest installed, `pytest` runs its tests.
"""


def module_name(name: str) -> str:
    """`My-Env` is imported as `my_env`."""
    module = name.replace("-", "_").lower() if isinstance(name, str) else ""
    if not re.fullmatch(r"[a-z]([a-z0-9_]*[a-z0-9])?", module):
        raise ConfigError(
            f"{name!r} cannot name a package. Use ASCII letters, digits, - and _, from a letter on, as in word-games."
        )
    if keyword.iskeyword(module) or module in sys.stdlib_module_names or module in ("vfnb", "tests"):
        raise ConfigError(f"Python already has a meaning for {module!r}. Choose another name, such as {name}-env.")
    if _is_taken(module):
        raise ConfigError(f"{module} is a bundled environment or an installed library. Choose another name.")
    return module


def _is_taken(module: str) -> bool:
    """`vf.load` would find the bundled one first, and pip would replace the library. An earlier export is neither."""
    bundled = Path(__file__).parents[1] / "envs" / module
    installed = location(module) if is_library(module) else None
    is_a_library = installed is not None and not (installed / "environment.py").is_file()
    return is_a_library or bundled.with_suffix(".py").exists() or (bundled / "__init__.py").exists()


def project_name(module: str) -> str:
    return module.replace("_", "-")


def pyproject(module: str, dependencies: Sequence[str] = (), python: str = "3.11") -> str:
    listed = "".join(f"\n    {json.dumps(line)}," for line in dependencies) + "\n" * bool(dependencies)
    return _PYPROJECT.format(name=project_name(module), module=module, dependencies=listed, python=python)


def instructions(module: str) -> str:
    return _USE.format(name=project_name(module), version=__version__)

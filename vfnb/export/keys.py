"""Recognises keys and passwords, and gives each the environment variable that stands in for it."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from vfnb.export.layout import numbered
from vfnb.support.text import remembered

# A shorter value is hidden only where its name or place gives it away, since it may be an ordinary word.
_UNMISTAKABLE = 10
_SHORTEST = 6
_SHAPES = re.compile(
    r"(?<![\w-])(?:sk-(?=[\w-]*\d)[\w-]{20,}|hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}"
    r"|xox[abprs]-[\w-]{20,}|AKIA[A-Z0-9]{16}|AIza[\w-]{35}|gsk_[A-Za-z0-9]{30,}|eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]+)"
    r"|(?<=://)[\w.%-]+:[^\s/@:{}\"']+(?=@\w)|-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]+?PRIVATE KEY-----"
)
_SURE_NAME = re.compile(
    r"(.*_)?(api_?key|(access|secret|private)_key|(access|auth|api|bearer|hf|github)_token|client_secret|authorization)"
)
_PASSWORD_NAME = re.compile(r"(.*_)?(password|passwd|cookie)")
_LIKELY_NAME = re.compile(r"(.*_)?(key|token|secret|credentials?|auth)")
_ONE_WORD = re.compile(r"((Bearer|Basic|Token) )?[!-z|~]+")
_READ = re.compile(r"""(^\w+ = (?:\w+\()?)?os\.environ\[["'](\w+)["']\]""", re.MULTILINE)
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w./+=:-]{12,}")


def looks_secret(name: str, value: str, *, in_data: bool = False) -> bool:
    """In data, a column called `key` or `password` is more often a puzzle's than an account's."""
    name = re.sub(r"\W", "_", name.lower())
    if _SURE_NAME.fullmatch(name):
        return bool(_ONE_WORD.fullmatch(value))
    if _PASSWORD_NAME.fullmatch(name):
        return bool(_RANDOM.fullmatch(value) if in_data else value)
    return not in_data and bool(_LIKELY_NAME.fullmatch(name) and _RANDOM.fullmatch(value))


class Keys:
    def __init__(self, package: str) -> None:
        self.values: dict[str, str] = {}
        """By variable. The fresh process gets them in its environment."""
        self.purposes: dict[str, str] = {}
        self._prefix = package.upper()
        held = [value for name, value in os.environ.items() if looks_secret(name, value)]
        self._known = {value for value in (*remembered(), *held) if len(value) >= _UNMISTAKABLE}

    def variable(self, value: str, label: str, purpose: str) -> str:
        """The variable that holds it already, or else a new one named after `label`."""
        token = re.sub(r"^(Bearer|Basic|Token) ", "", value)
        self._known.update(item for item in (value, token) if len(item) >= _UNMISTAKABLE)
        holders = [*self.values.items()] if len(value) >= _SHORTEST else []
        holders += os.environ.items() if len(value) >= _UNMISTAKABLE else ()
        name = next((name for name, held in holders if held == value and name.isidentifier()), None)
        if name is None:
            stem = f"{self._prefix}_{re.sub(r'[^A-Za-z0-9]+', '_', label).strip('_').upper()}"[:56]
            name = next(name for name in numbered(stem) if self.values.get(name, value) == value)
        self.values[name] = value
        self.purposes.setdefault(name, purpose)
        return name

    def required_by(self, sources: Iterable[str]) -> dict[str, str]:
        """The purpose of each variable without which this code would end in a KeyError."""
        reads = [read for text in sources for read in _READ.findall(text)]
        names = {name for agent_task, name in reads if agent_task or name in self.values}
        return {name: purpose for name, purpose in self.purposes.items() if name in names}

    def is_one(self, text: str) -> bool:
        """Whether it is, as a whole, the value of one of the variables."""
        return len(text) >= _SHORTEST and text in self.values.values()

    def found_in(self, text: str) -> list[str]:
        """The longest first."""
        found = {value for value in self._known if value in text} | set(_SHAPES.findall(text))
        return sorted(found, key=lambda value: (-len(value), value))

    def are_in(self, value: Any) -> bool:
        """In plain data."""
        if isinstance(value, Mapping):
            named = (looks_secret(str(key), item, in_data=True) for key, item in value.items() if type(item) is str)
            return any(named) or self.are_in([*value, *value.values()])
        if isinstance(value, list | tuple | set | frozenset):
            return any(map(self.are_in, value))
        return isinstance(value, str) and len(value) >= _UNMISTAKABLE and bool(self.found_in(value))

    def hidden(self, text: str) -> str:
        for value in self.found_in(text):
            text = text.replace(value, "[redacted]")
        return text

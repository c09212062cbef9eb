"""What an export wrote, and what it could not."""

from dataclasses import dataclass, field
from pathlib import Path

from vfnb.support.notebook import Shown
from vfnb.support.text import printable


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
    _checked: str = ""
    """What a fresh process found to be the same, if all was."""

    @property
    def ok(self) -> bool:
        """Whether everything was carried, and a fresh process loaded the same tasks, signals, tools and flow."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = [f"Exported {self.name} to {self.path}" + ("" if self.ok else ", but it is INCOMPLETE:")]
        lines += [f"  A fresh process loads the same {self._checked}."] if self.ok else []
        lines += [f"  - {problem}" for problem in self.problems]
        lines += [f"  Variable {name}: {purpose}." for name, purpose in self.variables.items()]
        lines += [f"  Note: {note}" for note in self.notes]
        return printable("\n".join(lines))

    def _repr_html_(self) -> str:
        from vfnb.export.card import export_page

        return export_page(self)

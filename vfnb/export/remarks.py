"""What the user has to be told, gathered as the package is put together."""

from dataclasses import dataclass, field


class Uncarried(Exception):
    """A value cannot be written as source. The message says what it is."""


@dataclass
class Remarks:
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def problem(self, text: str) -> None:
        if text not in self.problems:
            self.problems.append(text)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

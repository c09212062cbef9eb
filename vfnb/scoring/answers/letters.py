"""Read the letter of a multiple-choice answer."""

import re

from vfnb.scoring.answers.declarations import LONGEST, Declaration
from vfnb.scoring.answers.markup import plain
from vfnb.scoring.answers.reader import HEDGE, NoAnswer, quoted, read
from vfnb.scoring.answers.references import unreadable

DEFAULT_LETTERS = "ABCDEFGHIJ"

# "A" and "I" are also words, and a letter before "=" is a variable. A small letter must stand apart.
_LETTER = (
    r"(?i:(?:the )?(?:option|choice|letter) )?[(\[{\"*]? ?(?<![\w\\'°])"
    r"([B-HJ-Z]|[AI](?! (?!(?:is|or|and|because|since|as|but|given|[B-Z])\b)\w)|[a-z](?= ?(?:[.,/)\]\"]|\Z)))"
    r"(?![\w'^]|[.-]\w| ?[=+<>])"
)
# After "(D) " comes the option's own text, which may well be "A and B".
_NEXT_IN_LIST = re.compile(
    rf"(?:[)\]]?(?: ?[,;/&+|]| and| or| maybe| perhaps)+ ?| |\) ?(?=\([A-Z])){_LETTER}(?!\)? (?:is|are|would)\b)"
)
_LABEL = re.compile(r"^[-*# ]{0,6}(?:Option )?[(\[]?([A-Za-z])\*{0,2}(?:[.):\]]| -|$)(?![A-Za-z])", re.M)
_PICK = re.compile(
    rf"(?:\b(?:choose|pick|select|go with|it's|is|be|as|[Ss]o|matches|corresponds to)|:),? {_LETTER}(?=[.):,]|\Z)"
    rf"|{_LETTER}\)? (?:is|seems) (?:the )?(?:correct|right|best|answer)\b|\A{_LETTER}(?=[.):,]| because|\Z)(?!\) is)"
)


class Letters:
    """The letters of options, as a kind of answer."""

    name = "one option's letter"
    verbatim = False

    def __init__(self, letters: str) -> None:
        if not (isinstance(letters, str) and letters.isascii() and letters.isalpha()):
            raise ValueError(f"letters must be the options' letters, as in letters='ABCD', not {letters!r}.")
        self.letters = letters.upper()

    def declared(self, declaration: Declaration) -> str | None:
        text = plain(declaration.text[:LONGEST])
        first = re.match(_LETTER, text)
        if first is None or first[1].upper() not in self.letters:
            return None
        # Other options are labelled in the same breath, as in "(A) red (B) green", or on the very next line.
        clause = re.split(r"\b(?:not|because|since|while|as|which|than)\b", text[first.end() :], maxsplit=1)[0]
        others = re.findall(r"(?<![\w(])\(?([A-Z])\)", clause)
        following = _LABEL.match(declaration.after.partition("\n")[2])
        if following and ord(following[1]) == ord(first[1]) + 1 and _LABEL.match(text) and len(text) > 3:
            others.append(following[1])
        if listed := _NEXT_IN_LIST.match(text, first.end()):
            others.append(listed[1])
        if {other.upper() for other in others} & set(self.letters) - {first[1].upper()}:
            raise NoAnswer(f"several options: {quoted(declaration.text)}")
        return first[1].upper()

    def undeclared(self, text: str) -> str | None:
        """The one letter that a reply opens with, or that its last paragraph puts forward."""
        is_list = len(set(_LABEL.findall(text))) > 1
        ending = text[-LONGEST:].rpartition("\n\n")[2]
        opening = text[:LONGEST].partition("\n")[0] if _LABEL.match(text) else ""
        picks = set()
        for line in map(plain, [opening, *ending.splitlines()]):
            for pick in _PICK.finditer(line):
                lead = line[: pick.end()].rpartition(". ")[2]
                rest = line[pick.end() :]
                is_unfinished = rest.endswith("?") or (not pick[3] and "." not in rest and rest.count(" ") > 3)
                if HEDGE.search(lead) or re.search(r"\bif\b", lead, re.I) or is_unfinished:
                    return None
                if not pick[3] or not (is_list or (pick[3].islower() and len(text) > 80)):
                    picks.add(self.declared(Declaration("phrase", line[pick.start(pick.lastindex or 0) :])))
        picks.discard(None)
        return picks.pop() if len(picks) == 1 else None

    def reference(self, answer: object) -> str:
        """The capital letter that one reference stands for."""
        if not isinstance(answer, str):
            raise unreadable(answer, "is not a letter", "An index may count from 0 or 1, so convert it: 'ABCD'[index]")
        bare = re.fullmatch(r"(?i)(?:(?:option|choice) )?[(\[]?([a-z])(?:[.):\]]{0,2}|[.):\]] .*)", plain(answer))
        if bare and bare[1].upper() not in self.letters:
            raise unreadable(answer, f"is not one of the letters {self.letters}", "Name every option in letters=")
        letter = bare[1].upper() if bare else choice(answer, self.letters)
        if letter is None:
            raise unreadable(answer, "is not one option's letter", "Give a letter such as 'B', or a list of right ones")
        return letter


def choice(text: str | None, letters: str = DEFAULT_LETTERS, *, require_box: bool = False) -> str | None:
    """The capital letter of the option that a reply picks, read as `graders.choice` reads it.

    Only `letters` count as options. The result is None if the reply picks none of them, or several.

    >>> choice("A is tempting, but the answer is (c).")
    'C'
    """
    try:
        picks, _ = read(text, Letters(letters), require_box=require_box)
    except NoAnswer:
        return None
    return picks[0] if len(set(picks)) == 1 else None

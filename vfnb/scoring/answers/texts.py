"""Read an answer that is any text, and compare it with a reference."""

import re
import unicodedata
from collections import Counter

from vfnb.scoring.answers.declarations import LONGEST, Declaration, boxed, tag
from vfnb.scoring.answers.reader import DENIAL, DOUBT
from vfnb.scoring.answers.references import references, unreadable
from vfnb.scoring.answers.thinking import without_thinking

_MAX_LAYERS = 6
_SHORT_REFERENCE = 20
_WRAPPERS = [
    *zip("*`\"'$“‘«", "*`\"'$”’»", strict=True),
    (r"\(", r"\)"),
    (r"\[", r"\]"),
    *((rf"\{font}{{", "}") for font in ("text", "textbf", "mathrm", "mathbf")),
]
# A reason for the answer, the text of the option that it names, or a word that leads up to it.
_COMMENT = re.compile(
    r"(?:,? (?:because|since)\b|, (?:as|which)\b|(?<=\A\([A-Z]\)) (?!.*\([A-Z]\)|is |or )).*"
    r"|\A(?:therefore|thus|actually|simply|indeed),? |!\Z"
)
# Chinese and Japanese have no spaces, so each character counts.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_NUMBER = r"(?<![\w.])-?(?:\d++(?:[.,]\d++)*+|\.\d++)"


class Texts:
    """Any text, as a kind of answer. A statement ends with its sentence, unless a reference in `right` goes on."""

    name = "an answer"
    verbatim = True

    def __init__(self, right: list[str]) -> None:
        self.reads_on = any(re.search(r"[.!?] |\n", text) or _COMMENT.search(text[:LONGEST]) for text in right)
        self.lines = max(text.count("\n") for text in right) + 1

    def declared(self, declaration: Declaration) -> str | None:
        text = declaration.text
        if self.reads_on and not declaration.is_wrapped:
            text = "\n".join((text + declaration.after).split("\n")[: self.lines])
        elif not declaration.is_wrapped:
            text = _COMMENT.sub("", text)
        # Bold may have begun before the marker.
        text = (
            text.strip().replace("**", "") if text.count("**") == 1 and text.endswith(("**", "**.")) else text.strip()
        )
        return text if text.strip(".…") else None

    def undeclared(self, text: str) -> str | None:
        return text


def reference_texts(answer: object) -> list[str]:
    """The right answers. Their quotes and marks stay, as they may be the point."""
    texts = []
    for one in references(answer):
        text = boxed(str(one)) or tag(str(one)) or without_thinking(str(one))
        if text is None:
            raise unreadable(one, "has no final answer", "Give the answer alone, or a list of right answers")
        # A column of integers with one gap in it is read as floats.
        texts += [text] if isinstance(one, str) else [text, text.removesuffix(".0")]
    return texts


def same(given: str, right: str, *, case_sensitive: bool) -> bool:
    """Whether an answer is the reference, once its decoration is off."""
    spellings = right, _without_stop(right), re.sub(r"\A\\text\{ *([^{}]+?) *\}\Z", r"\1", right)
    wanted = {_comparable(text, case_sensitive) for text in spellings}
    return any(_comparable(text, case_sensitive) in wanted for text in layers(given))


def overlap(given: str, right: str) -> float:
    """The F1 of two texts' words. Only in a short reference is a "not" or an "or" sure to bear on the whole."""
    given_words, right_words = words(given), words(right)
    denies = bool(re.search(DENIAL, given, re.I)) != bool(re.search(DENIAL, right, re.I))
    hedges = re.search(rf"\bor\b|{DOUBT}", given, re.I) and not re.search(rf"\bor\b|{DOUBT}", right, re.I)
    if (denies or hedges) and right_words.total() <= _SHORT_REFERENCE:
        return 0.0
    return 2 * (given_words & right_words).total() / (given_words.total() + right_words.total())


def layers(text: str) -> list[str]:
    """The text, and what is left as each full stop, pair of quotes or emphasis comes off it."""
    found = [text]
    while len(found) <= _MAX_LAYERS and (inner := _peel(found[-1])) != found[-1]:
        found.append(inner)
    return found


def words(text: str) -> Counter[str]:
    """A text's words. A number keeps its sign and point, `C++` its marks, and a letter its accents."""
    text = _comparable(text, False)
    marks = "".join(sorted(character for character in set(text) if unicodedata.category(character)[0] == "M"))
    letter = rf"(?![{_UNSPACED}])[\w{marks}]"
    return Counter(re.findall(rf"[{_UNSPACED}]|{_NUMBER}(?!{letter})|(?:{letter})++(?:[+#]++(?!\w))?", text))


def _comparable(text: str, case_sensitive: bool) -> str:
    text = re.sub(r"\A\(([A-Za-z])\)\Z", r"\1", text).replace("−", "-").replace("’", "'")
    text = text if case_sensitive else text.casefold()
    # Composing takes quadratic time on long runs of combining marks.
    return unicodedata.normalize("NFC", text) if len(text) <= LONGEST else text


def _peel(text: str) -> str:
    for opener, closer in _WRAPPERS:
        if text.startswith(opener) and text.endswith(closer) and (inner := text[len(opener) : -len(closer)].strip()):
            return inner
    return _without_stop(text)


def _without_stop(text: str) -> str:
    return text[:-1].rstrip() if len(text) > 1 and text[-1] in ".。" and text[-2] != "." else text

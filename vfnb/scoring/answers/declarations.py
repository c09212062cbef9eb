"""Find where a text declares an answer: boxes, tags, labels (`Answer:`, `####`) and phrases (`the answer is`)."""

import re
from collections import deque
from itertools import pairwise
from typing import Literal, NamedTuple

from vfnb.scoring.answers.thinking import without_thinking

LONGEST = 2_000
"""The most characters that a pattern sees at once, and so the longest number or expression."""
_MAX_DECLARATIONS = 32

_BOX = re.compile(r"\\(?:boxed|fbox)\s*+\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
# Each branch starts with a fixed character, which lets the search skip ahead.
_MARKER = re.compile(
    r"""
    (?:answer|Answer|ANSWER|option|Option|choice|Choice)(?:\ to\ (?:the|this|your)\ (?:question|problem))?[*_"]{0,2}
    (?:(?P<phrase>\ (?i:is|(?:would|should|must|will)\ be))(?:\b|(?=n't)) | \ ?[:：] | (?<=Answer)\ = | (?P<heading>$))
    | \#\#\#\#(?=\ ?(?:[-$]{0,2}\.?\d[\d,./]{0,99}(?:\ ?%|\ [a-z]{1,20})?|\(?[A-Z]\)?)\s{0,3}$|[^\n#][^\n]{0,200}\Z)
    | A:(?<![^\n]A:)(?=\ ?[-$.]{0,3}\d[^\n]{0,40}\Z)
    """,
    re.MULTILINE | re.VERBOSE,
)
_MARKER_START = re.compile(r"(?:\b(?:the|my|our) )?[*_]*(?:\b(?P<firm>final|correct|best|right) )*\Z", re.I)
_NOT_DECLARED = re.compile(
    r"(?:\b(?:if|unless|suppose|assume|hope|check\w*|verify\w*|test\w*|explain|of|on|for)(?: that| this)? "
    r"|\b(?:wrong|incorrect|previous|original|another|possible) |\w)\Z",
    re.I,
)
_BEFORE_STATEMENT = re.compile(r"(?:\n[-*•] |[\s:]|(?<!\s)[*_]{2}(?=[\s:]))*+")
# A full stop inside mathematics ends no sentence. A dollar sign before a digit is money, and closes nothing.
SENTENCE = re.compile(
    r"(?:\$\$[^$]{1,500}\$\$|\$[^$\n]{1,500}\$(?!\d)|\\\[.{1,500}?\\\]|\\\(.{1,500}?\\\)|\{[^{}\n]{0,99}\}|\\right\."
    r"|[^.!?。\n]|[.?](?![*\"”]*(?:\s|\Z))|!(?![*\"”]*\s+[A-Z]))++[.!?。]?[*\"”]*",
    re.DOTALL,
)


class Declaration(NamedTuple):
    """A box or tag with its content, or a label or phrase with the sentence that follows it."""

    form: Literal["box", "tag", "label", "phrase"]
    text: str
    start: int = 0
    end: int = 0
    before: str = ""
    after: str = ""
    marker: str = ""
    closed: bool = True

    @property
    def is_wrapped(self) -> bool:
        return self.form in ("box", "tag")

    @property
    def where(self) -> str:
        return f"in the {self.form}" if self.is_wrapped else f"after “{self.marker}”"

    @property
    def may_be_a_sentence(self) -> bool:
        """Whether its answer may come late, as in `Final answer: She makes $18.` A bare label may open the working."""
        ends_paragraph = self.marker != "####" and not self.after.partition("\n\n")[0].strip()
        return self.form == "tag" or (self.form == "label" and (ends_paragraph or "final" in self.marker.lower()))


def boxed(text: str | None) -> str | None:
    r"""The content of the last `\boxed{…}` or `\fbox{…}` outside thinking, stripped; None if there is none.

    Braces are balanced, and of nested boxes the inner one counts. Empty boxes are skipped. If the last box never
    closes, the reply was cut short and the result is None.

    >>> boxed(r"So $x = \boxed{\frac{1}{2}}$.")
    '\\frac{1}{2}'
    """
    found = _boxes(without_thinking(text) or "")
    return found[-1].text if found and found[-1].closed else None


def tag(text: str | None, name: str = "answer") -> str | None:
    """The content of the last `<name>…</name>` outside thinking, stripped; None if there is none.

    The name matches in any letter case, and the tag may have attributes. Empty tags are skipped. If the last tag
    never closes, the reply was cut short and the result is None.

    >>> tag("<think><answer>X</answer></think><answer>B</answer>")
    'B'
    """
    if not re.fullmatch(r"[^\s<>/]+", name):
        raise ValueError(f"{name!r} is not the name of a tag. Give it without brackets, as in name='answer'.")
    if name.lower() in ("think", "thinking"):
        raise ValueError(f"tag() ignores thinking, so it would never find <{name}>. Search the reply itself.")
    found = _tags(without_thinking(text) or "", name)
    return found[-1].text if found and found[-1].closed else None


def declarations(text: str) -> list[Declaration]:
    """The last declarations of a text, in order."""
    boxes = _boxes(text)[-_MAX_DECLARATIONS:]
    found = boxes + _tags(text, "answer")[-_MAX_DECLARATIONS:]
    for marker in reversed(deque(_MARKER.finditer(text), _MAX_DECLARATIONS)):
        limit = min((later.start for later in found if later.start >= marker.end()), default=len(text))
        statement = _statement(text, marker, min(limit, marker.end() + LONGEST))
        if statement and not any(box.start < marker.start() < box.end for box in boxes):
            found.append(statement)
    found.sort(key=lambda declaration: declaration.start)
    return [one for index, one in enumerate(found) if not _is_remark(one, found[:index])]


def skip(pattern: re.Pattern[str], text: str) -> int:
    """How much of the start of a text a pattern matches."""
    found = pattern.match(text)
    return found.end() if found else 0


def _is_remark(phrase: Declaration, earlier: list[Declaration]) -> bool:
    """Whether a phrase only talks about an answer that has been given, as in "the answer is based on the table"."""
    if phrase.form != "phrase" or not earlier or re.search(r"[\d$\\]|\b[A-Z]\b", phrase.text):
        return False
    is_prose = re.match(r"(?!yes|no\b)[a-z]+ [a-z]", phrase.text) and any(one.is_wrapped for one in earlier)
    return bool(is_prose or re.match(r"correct|helpful|(?:found|\w+ed) (?:by|on|in|from|with)\b", phrase.text))


def _statement(text: str, marker: re.Match[str], limit: int) -> Declaration | None:
    lead = _MARKER_START.search(text, max(marker.start() - 24, 0), marker.start())
    assert lead
    before = text[max(lead.start() - 40, 0) : lead.start()]
    is_mid_line = marker["heading"] is not None and before.rpartition("\n")[2].strip("#*_ ")
    if is_mid_line or _NOT_DECLARED.search(before) or (marker[0][0] in "oOcC" and not lead["firm"]):
        return None
    window = text[marker.end() : limit].partition("</answer>")[0]
    start = skip(_BEFORE_STATEMENT, window)
    end = start + skip(SENTENCE, window[start:])
    name = text[lead.start() : marker.end()].replace("*", "")
    span = lead.start(), marker.end() + end
    return Declaration("phrase" if marker["phrase"] else "label", window[start:end], *span, before, window[end:], name)


def _wrapper(form: Literal["box", "tag"], opener: re.Match[str], closer: re.Match[str] | None) -> Declaration:
    """A box or tag. With no closer, it holds the rest of the text."""
    text, start = opener.string, opener.start()
    close, end = closer.span() if closer else (len(text), len(text))
    around = text[max(start - 40, 0) : start], text[end : end + 100]
    return Declaration(form, text[opener.end() : close].strip(), start, end, *around, closed=closer is not None)


def _boxes(text: str) -> list[Declaration]:
    """The innermost boxes that are not empty, in order. Only the last can be unclosed."""
    found = []
    for opener, following in pairwise([*_BOX.finditer(text), None]):
        assert opener
        depth = 1
        for brace in _BRACE.finditer(text, opener.end(), following.start() if following else len(text)):
            depth += (brace[0] == "{") - (brace[0] == "}")
            if depth == 0:
                found.append(_wrapper("box", opener, brace))
                break
        if depth and not following:
            found.append(_wrapper("box", opener, None))
    return [box for box in found if box.text or not box.closed]


def _tags(text: str, name: str) -> list[Declaration]:
    """The innermost tags that are not empty, in order. Only the last can be unclosed."""
    marks = re.finditer(rf"<(/?){re.escape(name)}(?:\s[^<>]*+)?>", text, re.IGNORECASE)
    pairs = pairwise([*marks, None])
    found = (_wrapper("tag", mark, after) for mark, after in pairs if mark and not mark[1] and (not after or after[1]))
    return [one for one in found if one.text or not one.closed]

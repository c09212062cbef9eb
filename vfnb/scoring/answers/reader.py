"""The reader that every text grader shares.

The last declaration that holds an answer of the grader's kind decides. With none, the kind's fallback does.
"""

import re
from collections import deque
from collections.abc import Iterator
from typing import Protocol, TypeVar

from vfnb.scoring.answers.declarations import LONGEST, SENTENCE, Declaration, declarations, skip
from vfnb.scoring.answers.thinking import without_thinking
from vfnb.support.text import one_line

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

DENIAL = r"(?:\b(?:not|no|never|neither|nor|cannot|except|anything but|other than|wrong|incorrect)\b|n['’]t\b)"
DOUBT = r"\b(?:maybe|perhaps|possibly|either|otherwise|alternatively|whether|unless|(?:could|might|may)(?: \w+)? be)\b"
_OR_MORE = r"\b(?:or (?:more|less|fewer|greater|higher|lower|larger|smaller|above|below|not)|at (?:least|most))\b"
BOUND = rf"(?:{_OR_MORE}|\b(?:(?:more|less|\w+er) than(?: or equal to)?|up to|between)\b)"
HEDGE = re.compile(rf"{DENIAL}|{DOUBT}|{BOUND}|\bor\b", re.I)

_FILLER = re.compile(
    r"(?:[\s:]|\b(?:about|approximately|roughly|exactly|equal to|therefore|thus|hence|then|just|simply|indeed"
    r"|actually|clearly|definitely|still|also|probably|(?:most )?likely|it is|it's)\b,?)*+",
    re.I,
)
_REFUSAL = re.compile(
    r"\b(?:none of the|unclear|ambiguous|insufficient|(?:not enough|more|missing) info|no (?:way|idea|answer)"
    r"|(?:unable|impossible|not possible|refuse|decline) to|(?:cannot|can['’]t) be (?:\w+ed|found)"
    r"|(?:i|we) (?:cannot|can['’]t|won['’]t|will not|do not know|don['’]t know)|not (?:sure|certain)|i'm sorry"
    r"|(?:\A|(?<=is ))unknown)",
    re.I,
)
_OR = re.compile(rf"(?<=.)(?:\bor\b(?! about| approx| equal)|{DOUBT})(?: it)?(?: {DOUBT})?", re.I)
_OR_BEFORE = re.compile(r"([^\s{}<>]*\w)\$? or [\s$*\\(\[]*\Z")
_OR_AFTER = re.compile(r"[\s$*\\)\].,;(]*(?:\w+,? (?=or maybe))?or\b(?: maybe| perhaps)?(?! about| so|,)", re.I)
_REASON = re.compile(
    r"\b(?:because|since|which|where|when)\b.*|[,(] ?not\b.*|(?<=\A\([A-Z]\)) (?!or |is ).*", re.DOTALL
)
# A denial, a bound or doubt: at the start of a statement, before a box, after an answer, and before a phrase.
_QUALIFIER = re.compile(rf"(?:{DENIAL}|{DOUBT}|{BOUND}|\b(?:over|under|above|below|one of)\b|[<>≤≥≠]=?|[\s*])++", re.I)
_QUALIFIED_BEFORE = re.compile(rf"(?:\bnot|n't|\banswer(?: is|:) (?:{BOUND}|{DOUBT}))(?: be)?[\s$*\\(\[]*\Z", re.I)
_QUALIFIED_AFTER = re.compile(
    rf"[\s$*\\)\]]*(?:[a-z]+ )?,? ?\(?(?:{_OR_MORE}\W*(?:\Z|[.\n])|is (?:wrong|incorrect|not the answer)|\?)"
)
_DISOWNED = re.compile(rf"(?:{DENIAL}|{DOUBT}|\b(?:doubt|false)\b)(?: (?!so\b|and\b|but\b|thus\b)\w+){{0,3}} \Z", re.I)
_LEFT_OPEN = re.compile(
    rf"{DOUBT}|\b(?:how|what)\b[^.]*\?|\b(?:answer (?!is that)\w+[^=.]*\d|need to (?:find|calc|determ|comp))[^=]*\Z",
    re.I,
)
_LONE_VALUE = re.compile(r"\n(?:[-*•] )?((?:[$\\( ]*[a-z] ?= ?)?[-$]*\d\S*)(?: \\\))?(?![^\n])")
_LONE_VALUES = re.compile(f"(?:{_LONE_VALUE.pattern})*")
_LIST_GAP = re.compile(r"(?:the answer is|\\[a-z]+|\b(?:and|[a-z](?:_\d)?)\b|\d[.)]|[\W_])*+", re.I)


class NoAnswer(Exception):
    """A reply gives no single answer. The message says why."""


class Kind(Protocol[T_co]):
    """How one kind of answer is read."""

    name: str
    verbatim: bool
    """Whether any words are an answer, so that "not sure" can be the right one."""

    def declared(self, declaration: Declaration) -> T_co | None:
        """What a box or tag holds, or what a statement opens with."""

    def undeclared(self, text: str) -> T_co | None:
        """What a text arrives at without declaring it."""


def read(reply: str | None, kind: Kind[T], *, require_box: bool = False, fallback: bool = True) -> tuple[list[T], str]:
    """A reply's final answer with any that it offers beside it, and where. Raises NoAnswer if it stands by none."""
    text = without_thinking(reply)
    if text is None:
        raise NoAnswer("the reply is empty, or all thinking")
    found = declarations(text)
    answers: list[T] = []
    while found:
        last = found.pop()
        held = _held(last, kind)
        answers = held + answers
        if held and (last.form == "box" or not require_box):
            return [*reversed(list(_listed_before(text, found, last, kind))), *answers], last.where
        fallback = fallback and not (last.is_wrapped and last.closed)
    if require_box or not fallback:
        raise NoAnswer(f"no {'box' if require_box else 'declaration'} holds {kind.name}")
    refusal = None if kind.verbatim else _REFUSAL.search(text[-LONGEST:])
    answer = None if refusal else kind.undeclared(text)
    if answer is None:
        raise NoAnswer(f"no declaration, and the reply {'refuses' if refusal else f'does not end on {kind.name}'}")
    return [answer], "with no declaration"


def closing_sentence(text: str, holds: re.Pattern[str]) -> str:
    """The last sentence in which `holds` is found. Empty if it asks, doubts, bounds or ends a list of guesses."""
    start = max(len(text) - LONGEST, 0)
    # A sentence that the window cuts may have lost its "not".
    whole = (found for found in SENTENCE.finditer(text, start) if start == 0 or found.start() > start)
    holding = deque((found for found in whole if holds.search(found[0])), 3)
    if not holding:
        return ""
    rest = text[holding[-1].start() :]
    *earlier, sentence = (found[0].strip() for found in holding)
    shapes = [re.sub(r"[\d.,]+", "", other) for other in earlier if other != sentence and "=" not in other]
    # A bound before a sum, as in "2 more than Ann, so 15 + 2 = 17", is not on the result.
    is_open = sentence.endswith("?") or _LEFT_OPEN.search(rest) or re.search(BOUND, rest.rpartition("=")[2], re.I)
    return "" if is_open or re.sub(r"[\d.,]+", "", sentence) in shapes else sentence


def stated(text: str, kind: Kind[T]) -> T | None:
    """The answer that some words open with."""
    return kind.declared(Declaration("phrase", text[skip(_FILLER, text) :].strip()))


def quoted(*texts: object) -> str:
    """Text from a reply, cut short for a score's reason."""
    return f"“{one_line(', '.join(map(str, texts)), 60)}”"


def _held(declaration: Declaration, kind: Kind[T]) -> list[T]:
    """The answers that one declaration offers."""
    text, before = declaration.text, declaration.before
    is_qualified = declaration.form == "phrase" and _DISOWNED.search(before)
    if declaration.is_wrapped:
        is_qualified = _QUALIFIED_BEFORE.search(before) or _QUALIFIED_AFTER.match(declaration.after)
    answers = [kind.declared(declaration)] if declaration.is_wrapped or kind.verbatim else _claimed(declaration, kind)
    if answers[0] is None and declaration.may_be_a_sentence and declaration.closed and re.search(r"\w", text):
        answers = [kind.undeclared(text)]
        holds_any = answers[0] is not None or declaration.form == "tag" or re.search(r"\d", text)
        is_qualified = _REFUSAL.search(text) or (holds_any and HEDGE.search(text))
    elif answers[0] is None:
        return []
    if not declaration.closed:
        raise NoAnswer(f"the last {declaration.form} never closes")
    if is_qualified or (len(answers) > 1 and None in answers):
        raise NoAnswer(f"alternatives, a bound or a denial {declaration.where}: {quoted(text)}")
    if answers[0] is not None:
        answers += [stated(other, kind) for other in _joined_by_or(declaration)]
    return [answer for answer in answers if answer is not None]


def _claimed(declaration: Declaration, kind: Kind[T]) -> list[T | None]:
    """What a statement opens with, what follows each "or" before its reason, and any values listed under it."""
    text = declaration.text[skip(_FILLER, declaration.text) :]
    first, *others = _OR.split(_REASON.sub("", text))
    answer = kind.declared(declaration._replace(text=first if others else text))
    qualifier = skip(_QUALIFIER, text)
    if answer is None:
        is_denied = bool(_REFUSAL.match(text.lstrip('(*"')) or (qualifier and stated(text[qualifier:], kind)))
    else:
        is_denied = bool(_QUALIFIED_AFTER.match(text, len(text.partition(" ")[0].rstrip(",?"))))
    if is_denied:
        raise NoAnswer(f"a denial, a bound or doubt {declaration.where}: {quoted(text)}")
    lines = _LONE_VALUE.findall(declaration.after[: skip(_LONE_VALUES, declaration.after)])
    return [answer, *(stated(other, kind) for other in others), *filter(None, (stated(line, kind) for line in lines))]


def _joined_by_or(declaration: Declaration) -> Iterator[str]:
    """The words that "or" sets right beside a declaration, as in `41 or \\boxed{42}`, unless they are another."""
    before = _OR_BEFORE.search(declaration.before)
    if before and declaration.is_wrapped:
        yield before[1]
    if start := skip(_OR_AFTER, declaration.after):
        rest = declaration.after[start:].lstrip()
        sentence = rest[: skip(SENTENCE, rest)]
        if not declarations(sentence):
            yield sentence


def _listed_before(text: str, found: list[Declaration], later: Declaration, kind: Kind[T]) -> Iterator[T]:
    """The answers of the declarations that run on into `later` as one list, or are joined to it by "or"."""
    for earlier in reversed(found):
        if earlier.end > later.start or not re.search(r"\w", earlier.text):
            continue
        gap = text[earlier.end : min(later.start, earlier.end + 101)]
        is_list = earlier.marker.lower() == later.marker.lower() and _LIST_GAP.fullmatch(gap)
        is_offered = re.search(rf"(?:\bor\b|{DOUBT})(?!.*[.?!]\s)", gap, re.I) or re.search(r"\bor\W*\Z", earlier.text)
        if len(gap) > 100 or not (is_list or is_offered):
            return
        answer = kind.declared(earlier)
        if answer is not None:
            yield answer
        later = earlier

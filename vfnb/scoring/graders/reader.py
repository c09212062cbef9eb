"""Read a reply's final answer: the one reader, its kinds for text and letters, and the check of a reference.

The last declaration that holds an answer of the grader's kind decides. With none, the closing sentence does.
"""

import re
import reprlib
from collections import deque
from collections.abc import Iterator
from decimal import Decimal
from itertools import pairwise
from numbers import Rational, Real
from typing import Literal, NamedTuple, Protocol, TypeVar

from vfnb.scoring.graders.thinking import without_thinking
from vfnb.support.text import one_line

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

LONGEST = 2_000  # The most characters that a pattern sees at once, and so the longest expression.
DEFAULT_LETTERS = "ABCDEFGHIJ"
_MAX_DECLARATIONS = 32
_MAX_DEPTH = 200  # Of brackets, since deeper JSON would overflow the stack of whatever reads it.


def any_of(words: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{words})\b", re.IGNORECASE)


DENIAL = any_of(r"not|no|never|neither|nor|cannot|\w+n['’]t|except|anything but|other than|wrong|incorrect|false that")
DOUBT = any_of(
    "maybe|perhaps|possibly|either|otherwise|alternatively|whether|unless|(?:could|might|may|also) be|also possible"
)
ALTERNATIVE = any_of(f"or|{DOUBT.pattern}")
_BOUND = any_of(
    r"at (?:least|most)|(?:more|less|\w+er) than|or (?:more|less|fewer|higher|lower|greater|above|below)"
    r"|(?:up to|between|over|under|above|below|exceeds|nearly|almost)(?=\W+\d)"
)
HEDGE = any_of(f"{DENIAL.pattern}|{ALTERNATIVE.pattern}|{_BOUND.pattern}")
_REFUSAL = any_of(
    "(?:i|we) (?:cannot|can.t|do not know|don.t know)|(?:cannot|can.t) be (?:determined|calculated|found|solved)"
    "|(?:unable|impossible) to|not (?:sure|enough information)|(?:more|missing) information|insufficient|unclear"
    "|ambiguous|no solution|none of the"
)
# Words between "the answer is" and the answer.
_FILLER = re.compile(
    r"(?>(?:[\s:]|(?:about|approximately|roughly|exactly|equal to|therefore|thus|then|just|simply|indeed|actually"
    r"|clearly|definitely|still|probably|(?:most )?likely)\b,?)*)"
)
# What follows an answer to explain it.
_REASON = re.compile(
    r"""
    ,?\ (?:because|since)\b | ,\ (?:as|which|i\.e\.|that\ is)(?!\w) | (?:,\ |\ \()not\b
    | (?<=([A-Z]))[,;]\ (?:and\ |but\ )?(?!\1)[A-Z]\ is\ (?:wrong|incorrect|not)\b  # B, and A is wrong
    | (?<=\d)(?:[;:]|,\ and|\ [-–—])\ (?:s?he|it|they|that|this|the|we|there)\b    # 18; she sells 9 eggs
    | (?<=\d)(?:,|\ —)\ (?=\d+\ (?!and\b)[a-z]{3,}\ )                              # 18, 9 eggs at $2 each
    | ,\ "\w+":                                                          # the next key of a JSON object
    """,
    re.VERBOSE,
)

_BOX = re.compile(r"\\(?:boxed|fbox)\s*+\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_MARKER = re.compile(
    r"""
    (?:answer|Answer|ANSWER|option|Option|choice|Choice)(?:\ to\ th\w+\ (?:question|problem))?[*"]{0,2}
    (?: (?P<phrase>\ (?i:is|(?:would|should|must|will)\ be)\b) | [:：] | (?P<heading>$) )
    (?!\s{0,3}\n1\.\ )  # not before numbered steps
    | \#\#\#\#(?=\ ?[-$]{0,2}[\d,./]{1,99}\ ?$|(?!\ Step)[^\n#]{1,200}\Z)  # with a number or last, unlike a heading
    | A:(?<![^\n]A:)(?=\ ?[-$.]{0,3}\d[^\n]{0,40}\Z)             # the last line of GSM8K's model solutions
    """,
    re.MULTILINE | re.VERBOSE,
)
_MARKER_START = re.compile(r"(?:\b(?:the|my|our) )?\**(?P<firm>\b(?:final|correct|best|right) )*\Z", re.I)
# Words before a marker that only talk about an answer: "if the answer is", "check the answer:", "a wrong answer is".
_NOT_DECLARING = re.compile(
    r"\b(?:if|whether|suppose|assume|hope|doubt|(?:not|\w+n't) think|check|verify|of|this|wrong|incorrect|possible"
    r"|previous|false|not true)(?: that)? \Z",
    re.IGNORECASE,
)
_REMARK = re.compile(r"correct|\w+ed (?:by|on|in|from|with)\b")  # "The answer is based on the table."
# Space, a bullet or the end of bold, as after `**Answer:**`.
_BEFORE_STATEMENT = re.compile(r"(?>(?:\n[-*•] |[\s:]|\*\*(?=[\s:]))*)")
_FURTHER_ITEMS = re.compile(r"(?:\n(?:[-*•]|\(?[A-Z][.)]) .*)*")  # a list under "Answer:"
_SENTENCE = re.compile(
    r"""
    (?>(?: \$\$[^$]{1,500}\$\$ | \$[^$\n]{1,500}\$(?!\d) | \\\[.{1,500}?\\\] | \\\(.{1,500}?\\\) | \{[^{}\n]{0,99}\}
      | [^.!?。\n] | [.?](?![*"”]*(?:\s|\Z)) | !(?![*"”]*\s+[A-Z])  # not the stops in 1.5, 5! or a formula
    )+) [.!?。]?[*"”]*
    """,
    re.DOTALL | re.VERBOSE,
)
_SENTENCE_END = re.compile(r"[.!?][*$]*\s|\n")
_LONG_WORD = re.compile(r"(?<![\\\w])(?!and\b)[A-Za-z]{2}")  # unlike "x", "and" or `\quad`
# Right beside a box or tag: `not \boxed{42}`, `41 or \boxed{42}`, `\boxed{42} or more`.
_QUALIFIER_BEFORE = re.compile(r"(?:\bnot|n't|\w\$? or|\d\$?,? or maybe|\d and)(?: be)?[\s$*\\(\[]*\Z")
_QUALIFIER_AFTER = re.compile(r"[\s$*\\)\],]*(?:or (?:more|less|fewer)\b|at (?:least|most)\W*\Z|is wrong|\?)")
_OR_AFTER = re.compile(r"[\s$*\\)\].,;(]*or(?: maybe| perhaps)? (?!about|so\b)", re.I)  # \boxed{42}, or maybe 41
# What leads up to a conclusion: "…, so", "Since …,", or a bullet.
_PREAMBLE = re.compile(r"\A(?:.*\b(?:so|therefore|thus|hence)\b[,:]?|(?:since|after) .*, |- )", re.I)
_QUESTION = re.compile(r"\b(?:how|what)\b[^.]*\?", re.I)  # not "Anything else?"
_DIGITS = re.compile(r"[\d.,]+")
# A hedge before a worked sum, or in "those who did not pass", is not about the result.
_WORKING = re.compile(r"\A.*\d ?[-+*/x×] ?\$?\d.*=|\bwho \w+ not\b")


class NoAnswer(Exception):
    """A reply gives no single answer. The message says why."""


def unreadable(answer: object, cause: str, fix: str) -> ValueError:
    """The error for a reference that cannot be read. That is the data set's fault, so it never scores 0."""
    return ValueError(f"The reference answer {reprlib.repr(answer)} {cause}. {fix}.")


def references(answer: object) -> list[object]:
    """The right answers: the members of a collection, or the one value."""
    is_array = getattr(answer, "ndim", 0) == 1  # list columns of Parquet files arrive as arrays
    answers = list(answer) if isinstance(answer, list | tuple | set | frozenset) or is_array else [answer]  # type: ignore[call-overload]
    for one in answers or [answer]:
        if not _is_reference(one):
            fix = "Fill it in or drop the task, and check that answer= names its column"
            raise unreadable(one, "is missing, or is not text, a finite number or a list of those", fix)
    return answers


def _is_reference(value: object) -> bool:
    if isinstance(value, str):
        return bool(value.strip())
    if isinstance(value, Real | Decimal):
        return isinstance(value, Rational) or Decimal(str(value)).is_finite()
    return getattr(getattr(value, "dtype", None), "kind", None) == "b"  # numpy's bool


class Declaration(NamedTuple):
    """A box or tag with its content, or a label (`Answer:`) or phrase (`the answer is`) with the sentence after it."""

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


class Kind(Protocol[T_co]):
    """How one kind of answer is read. `mention` finds what may be one."""

    name: str
    mention: re.Pattern[str]

    def declared(self, declaration: Declaration) -> T_co | None:
        """The answer that a declaration opens with. Raises NoAnswer if it hedges."""

    def undeclared(self, text: str) -> T_co | None:
        """The answer that some prose arrives at."""


def read(reply: str | None, kind: Kind[T], *, require_box: bool = False, fallback: bool = True) -> tuple[list[T], str]:
    """A reply's final answer with any that it offers beside it, and where. Raises NoAnswer if it gives none."""
    text = without_thinking(reply)
    if text is None:
        raise NoAnswer("the reply is empty, or all thinking")
    found = declarations(text)
    # The fallback may not reach back past "Final answer: unknown".
    rest = text[found[-1].end :] if found else text
    answers: list[T] = []
    while found:
        last = found.pop()
        held = [] if found and _only_describes(last, found[-1], kind) else _held(last, kind)
        answers = held + answers
        if held and (last.form == "box" or not require_box):
            listed = [kind.declared(earlier) for earlier in _listed_with(text, found, last)]
            return [answer for answer in reversed(listed) if answer is not None] + answers, last.where
    if require_box or not fallback:
        raise NoAnswer(f"no {'box' if require_box else 'declaration'} holds {kind.name}")
    answer = kind.undeclared(rest)
    if answer is None:
        raise NoAnswer(f"no declaration, and the reply does not end on {kind.name}")
    return [answer], "with no declaration"


def _only_describes(later: Declaration, earlier: Declaration, kind: Kind[T]) -> bool:
    """Whether a phrase is a remark on a firmer declaration, as "the answer is less than 100" after a box is."""
    if later.form != "phrase" or earlier.form == "phrase" or "final" in later.marker.lower():
        return False
    names_it = set(re.findall(r"\w+", earlier.text)) <= set(re.findall(r"\w+", later.text))
    return not (names_it or DOUBT.search(later.text)) and kind.declared(later) is None


def _held(declaration: Declaration, kind: Kind[T]) -> list[T]:
    """The answer in one declaration, and any that follows it after "or"."""
    text, after = declaration.text, declaration.after
    if not declaration.closed:
        raise NoAnswer(f"the last {declaration.form} never closes")
    answer = kind.declared(declaration)
    # "Final answer: She makes $18." states it late, but a bare "Answer:" may only open the working.
    is_last_word = "final" in declaration.marker.lower() or not after.partition("\n\n")[0].strip()
    may_be_late = declaration.is_wrapped or (declaration.form == "label" and is_last_word)
    if answer is None and may_be_late:
        answer = kind.undeclared(text)
    if answer is None and not (kind.mention.search(text) and (may_be_late or HEDGE.search(text))):
        return []
    is_qualified = _QUALIFIER_BEFORE.search(declaration.before) or _QUALIFIER_AFTER.match(after)
    if answer is None or (declaration.is_wrapped and is_qualified):
        raise NoAnswer(f"not {kind.name} {declaration.where}: {quoted(text)}")
    start = skip(_OR_AFTER, after)
    other = _first_sentence(after[start:]) if start else ""
    alternative = kind.declared(Declaration("phrase", other)) if other and not declarations(other) else None
    return [answer] if alternative is None else [answer, alternative]


def _listed_with(text: str, found: list[Declaration], later: Declaration) -> Iterator[Declaration]:
    """The declarations before `later` that share its sentence, stand side by side with it or are joined by "or"."""
    for earlier in reversed(found):
        leads_in = earlier.end == later.start and later.is_wrapped and not earlier.is_wrapped
        if leads_in and HEDGE.search(" ".join(earlier.text.split()[-3:])):
            raise NoAnswer(f"{quoted(earlier.text)} hedges the {later.form}")  # The answer is at most \boxed{9}
        if leads_in or earlier.end > later.start or not earlier.text:
            continue
        gap = text[earlier.end : later.start][-LONGEST:]
        *ended, last_words = _SENTENCE_END.split(text[earlier.end - 1] + gap)
        has_words = _LONG_WORD.search(gap.replace("The answer is", ""))
        is_apart = (
            has_words or earlier.where.lower() != later.where.lower() or (later.form == "label" and "\n\n" in gap)
        )
        if ended and is_apart and not ALTERNATIVE.search(last_words):
            return
        yield earlier
        later = earlier


def claim(declaration: Declaration) -> str:
    """What a declaration says, without a leading "therefore" or the reason that follows. A list becomes one line."""
    text = declaration.text[:LONGEST]
    if declaration.form == "box":
        return text
    text = text[skip(_FILLER, text) :]
    reason = _REASON.search(text)
    text = text[: reason.start()] if reason and not DOUBT.search(text) else text
    return re.sub(r"\n[-*•] |\n(?=[A-Z][.)])", ", ", text).strip()


def conclusion(text: str, mention: re.Pattern[str]) -> str:
    """The end of the last sentence with a `mention`. Empty if it asks, hedges or is one of several guesses."""
    window = text[-LONGEST:]
    if _REFUSAL.search(window):
        raise NoAnswer("the reply refuses to answer")
    # A sentence that the window cuts may have lost its "not".
    sentences = [found.strip() for found in _SENTENCE.findall(window)][1 if len(text) > LONGEST else 0 :]
    rest = ""
    while sentences and not mention.search(sentences[-1]):
        rest = f"{sentences.pop()} {rest}"
    sentence = sentences.pop() if sentences else ""
    wording = _DIGITS.sub("", sentence)
    is_guess = any(other != sentence and _DIGITS.sub("", other) == wording for other in sentences[-2:])
    # A line of mathematics may finish the sentence that the line before it began.
    if sentences and not mention.search(sentences[-1]) and not _SENTENCE_END.search(f"{sentences[-1]} "):
        sentence = f"{sentences[-1]} {sentence}"
    clause = _PREAMBLE.sub("", sentence).strip()
    is_hedged = HEDGE.search(_WORKING.sub("", clause)) or DOUBT.search(f"{clause} {rest}")
    is_open = sentence.endswith("?") or _QUESTION.search(rest) or (sentence.startswith("If ") and "=" not in sentence)
    return "" if is_hedged or is_open or (is_guess and "=" not in sentence) else clause


def quoted(*texts: object) -> str:
    """Text from a reply, cut short for a score's reason."""
    return f"“{one_line(', '.join(map(str, texts)), 60)}”"


def skip(pattern: re.Pattern[str], text: str) -> int:
    """How much of the start of a text a pattern matches."""
    found = pattern.match(text)
    return found.end() if found else 0


def _first_sentence(text: str) -> str:
    return text[: skip(_SENTENCE, text)]


def boxed(text: str | None) -> str | None:
    r"""The content of the last `\boxed{…}` or `\fbox{…}` outside thinking, stripped; None if there is none.

    Of nested boxes the inner one counts. Empty boxes are skipped. If the last box never closes, the result is None.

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
    if not re.fullmatch(r"[^\s<>/]+", name) or name.lower() in ("think", "thinking"):
        raise ValueError(f"{name!r} names no tag outside thinking. Give a name without brackets, such as 'answer'.")
    found = _tags(without_thinking(text) or "", name)
    return found[-1].text if found and found[-1].closed else None


def declarations(text: str) -> list[Declaration]:
    """The last declarations of a text, in order. A statement ends where the next declaration starts."""
    boxes = _boxes(text)[-_MAX_DECLARATIONS:]
    found = boxes + _tags(text, "answer")[-_MAX_DECLARATIONS:]
    for marker in reversed(deque(_MARKER.finditer(text), _MAX_DECLARATIONS)):
        limit = min((later.start for later in found if later.start >= marker.end()), default=len(text))
        statement = _statement(text, marker, min(limit, marker.end() + LONGEST))
        if statement and not any(box.start < marker.start() < box.end for box in boxes):
            found.append(statement)
    found.sort(key=lambda declaration: declaration.start)
    return found[:1] + [one for one in found[1:] if one.is_wrapped or not _REMARK.match(one.text)]


def _statement(text: str, marker: re.Match[str], limit: int) -> Declaration | None:
    """The label or phrase at a marker; None if it declares nothing. An option must be the correct or best one."""
    lead = _MARKER_START.search(text, max(marker.start() - 24, 0), marker.start())
    assert lead
    before = text[max(lead.start() - 40, 0) : lead.start()]
    is_no_heading = marker["heading"] is not None and before.rpartition("\n")[2].strip("#* ")
    if is_no_heading or _NOT_DECLARING.search(before) or (marker[0][0] in "oOcC" and not lead["firm"]):
        return None
    window = text[marker.end() : limit].partition("</answer>")[0]
    start = skip(_BEFORE_STATEMENT, window)
    end = start + skip(_SENTENCE, window[start:])
    end += skip(_FURTHER_ITEMS, window[end:]) if "\n" in window[:start] else 0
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
        closer = closing(_BRACE.finditer(text, opener.end() - 1, following.start() if following else len(text)))
        if closer or not following:
            found.append(_wrapper("box", opener, closer))
    return [box for box in found if box.text or not box.closed]


def closing(tokens: Iterator[re.Match[str]]) -> re.Match[str] | None:
    """The token that closes the first, which is a bracket. None if there is none, or they are nested too deeply."""
    depth = 0
    for token in tokens:
        depth += (token[0] in ("{", "[")) - (token[0] in ("}", "]"))
        if depth == 0:
            return token
        if depth > _MAX_DEPTH:
            break
    return None


def _tags(text: str, name: str) -> list[Declaration]:
    """The innermost tags that are not empty, in order. Only the last can be unclosed."""
    marks = re.finditer(rf"<(/?){re.escape(name)}(?:\s[^<>]*+)?>", text, re.IGNORECASE)
    pairs = pairwise([*marks, None])
    found = (_wrapper("tag", mark, after) for mark, after in pairs if mark and not mark[1] and (not after or after[1]))
    return [one for one in found if one.text or not one.closed]


# Texts and letters


class Texts:
    """Any text, as a kind of answer. A statement ends with its sentence, unless a reference in `right` goes on."""

    name = "an answer"
    mention = re.compile(r"\w")

    def __init__(self, right: list[str]) -> None:
        self.reads_on = any(_SENTENCE_END.search(text) or claim(Declaration("phrase", text)) != text for text in right)
        self.exclaims = any(text.endswith("!") for text in right)
        self.lines = max(text.count("\n") for text in right) + 1

    def declared(self, declaration: Declaration) -> str | None:
        text = declaration.text
        if self.reads_on and not declaration.is_wrapped:
            text = "\n".join((text + declaration.after).split("\n")[: self.lines]).strip()
        elif not declaration.is_wrapped:
            text = claim(declaration).removesuffix("" if self.exclaims else "!")
            is_option = _LABEL.match(text) and _OPTION_TEXT.match(text, 2) and not _LABEL.search(text, 3)
            text = text[:3] if is_option else text
        # Bold may have begun before the marker.
        text = text.replace("**", "") if text.count("**") == 1 and text.rstrip(".").endswith("**") else text
        return text if text.strip(".…") else None

    def undeclared(self, text: str) -> str | None:
        return text if text.strip(".…") else None


# After "(B) " comes the option's own text, which may well be "A and C" or "not valid".
_OPTION_TEXT = re.compile(r"(?:[).:]+| -) (?!(?:or|and|is)\b)")
# "A" and "I" are also words, a small letter must stand apart, and a letter before "=" is a variable.
_LETTER = re.compile(
    r"""(?i:(?:the )?(?:option|choice) )?[(\[{"*]? ?(?<![\w\\'°])"""
    r"""([B-HJ-Z]|[AI](?! (?!(?:is|or|and|as|but|given|[B-Z])\b)\w)|[a-z](?=[.,/)\]"]|\Z))(?![\w'^]|[.-]\w| ?[=+<>])"""
)
_LABEL = re.compile(r"(?:(?<![\w(])\(?|, )([A-Z])\)|, ([A-Z])\.")  # "(C)" or "C)" within a line
# A line that starts "B.", "(B)" or "Option B".
_LABELLED_LINE = re.compile(r"^[-*# ]{0,6}(?:Option )?[(\[]?([A-Za-z])\*{0,2}(?:[.),\]](?![a-z])|$)", re.M)
# Up to the letter in "I pick B.", "known as (C) dualism" or "B is correct".
_PICK = re.compile(
    r"\b(?:choose|pick|select|with|it's|is|be|as|matches|corresponds to) (?=\W*(?:option \W*)?[A-Z](?:[.):*]|\Z))"
    r"|(?=\b[A-Z]\W{0,3} is (?:the )?(?:correct|right|best|answer)\b)"
)


class Letters:
    """The letters of options, as a kind of answer."""

    name = "one option's letter"
    mention = re.compile(r"(?<![\w\\])(?:[B-HJ]\b|[AI](?![\w' ]))")

    def __init__(self, letters: str) -> None:
        if not (isinstance(letters, str) and letters.isascii() and letters.isalpha()):
            raise ValueError(f"letters must be the options' letters, as in letters='ABCD', not {letters!r}.")
        self.letters = letters.upper()

    def declared(self, declaration: Declaration) -> str | None:
        text = plain(claim(declaration))
        first = _LETTER.match(text)
        if first is None or first[1].upper() not in self.letters:
            return None
        rest = text[first.end() :]
        has_text = _OPTION_TEXT.match(rest)
        others = ["".join(found) for found in _LABEL.findall(rest)] if has_text else _LETTER.findall(rest)
        rivals = {other.upper() for other in others} & set(self.letters) - {first[1].upper()}
        if rivals or (not has_text and HEDGE.search(rest)):
            raise NoAnswer(f"not {self.name}: {quoted(declaration.text)}")
        return first[1].upper()

    def undeclared(self, text: str) -> str | None:
        """The one letter that opens a reply that is no list of options, or that its last paragraph puts forward."""
        labels = set(_LABELLED_LINE.findall(text))
        # A long reply that opens with "a)" is answering part a.
        opens = _LABELLED_LINE.match(text) and len(labels) == 1 and (labels != {"a"} or len(text) < 80)
        stated = [text[:LONGEST]] if opens else []
        paragraphs = text[-LONGEST:].split("\n\n")
        last = max((place for place, one in enumerate(paragraphs) if self.mention.search(one)), default=-1)
        ending = "\n\n".join(paragraphs[last:])
        picks = [ending[pick.end() :] for pick in _PICK.finditer(ending)]
        # A long clause with no full stop was cut short.
        clause = conclusion(ending, _PICK) if picks else ""
        if picks and not (0 < len(clause) < 40 or clause.rstrip("*").endswith(".")):
            return None
        letters = {self.declared(Declaration("phrase", _first_sentence(words))) for words in stated + picks} - {None}
        return letters.pop() if len(letters) == 1 else None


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


# Notation

_SIGNS = (
    "∞infty ∪cup ∩cap ∈in ≤le ⩽le ≥ge ⩾ge ≠ne ≈approx ±pm ×cdot ·cdot ⋅cdot ÷div ∀forall ∅emptyset ∠angle πpi αalpha "
    "βbeta γgamma θtheta λlambda μmu φphi ωomega ⌊lfloor ⌋rfloor ⌈lceil ⌉rceil ½frac12 ⅓frac13 ⅔frac23 ¼frac14 ¾frac34"
)
_CHARACTERS = str.maketrans(
    {chr(code + 0xFEE0): chr(code) for code in range(0x21, 0x7F)}  # full-width forms
    | dict(zip("−–∣⁄’。€£¥₹", "--|/'.$$$$", strict=True))
    | {sign[0]: f"\\{sign[1:]} " for sign in _SIGNS.split()}
    | {"℃": "°C", "ℝ": r"\mathbb{R}", "\u200b": ""}
)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻ⁿ", "0123456789-n")
FONT = re.compile(
    r"\\(?:text[a-z]{0,6}|math(?:rm|bf|it)|mbox|operatorname|boldsymbol) ?\{((?>(?:[^{}]|\{[^{}]*+\})*))\}"
)
_PLAIN_SPELLINGS = {
    re.compile(r"<<[^<>\n]*+>>"): "",  # GSM8K's calculator notes
    re.compile(r"(?<=\d)(?:,\\! ?|\{,\}|\\,|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))"): "",  # 10{,}000
    re.compile(r"(?<=[\w)])\*\*(?=\d)"): "^",
    re.compile(r"\\?\$(?: (?=\d))?|\*\*|`|(?<!\\)\\[()\[\]!]|\\(?:left|right|[bB]igg?[lr]?|displaystyle)\b\.?"): "",
    re.compile(r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree"): "°",
    re.compile(r"\\[dtc](?=frac|binom)"): r"\\",
    re.compile(r"\\times(?![a-z])"): r"\\cdot ",
    re.compile(r"\\%|\bper ?cent\b"): "%",
    re.compile(r"(?:(?<!\\)\\[ ,;:]|\\q?quad|[~\s])+"): " ",
}


def plain(text: str, *, keep_fonts: bool = False) -> str:
    """A text on one line, with one spelling for each sign, and no Markdown, delimiters or signs of currency."""
    if not text.isascii():
        text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻ⁿ]+", lambda run: f"^{{{run[0].translate(_SUPERSCRIPTS)}}}", text)
        text = text.translate(_CHARACTERS)
    if not keep_fonts:
        text = FONT.sub(r" \1 ", FONT.sub(r" \1 ", text))
    for pattern, replacement in _PLAIN_SPELLINGS.items():
        text = pattern.sub(replacement, text)
    return text.strip()

"""Read the expression that a reply gives, and bring its notation to one form."""

import functools
import re

from vfnb.scoring.answers.declarations import LONGEST, Declaration, boxed, declarations, skip
from vfnb.scoring.answers.markup import FONT, plain, with_unit
from vfnb.scoring.answers.numerals import Numbers, bare_quantity
from vfnb.scoring.answers.reader import DENIAL, DOUBT, NoAnswer, closing_sentence, read, stated
from vfnb.scoring.answers.references import unreadable

_FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|csc)h?|log|ln|exp|sqrt|pi|gcd|lcm"
_RULES = [
    (re.compile(old), new)
    for old, new in [
        (r"\\leq(?:slant)?(?![a-z])|<=", r"\\le "),
        (r"\\geq(?:slant)?(?![a-z])|>=", r"\\ge "),
        (r"\\mid\b|\\middle ?\|", "|"),
        (r"\A\{([a-z] ?\|.*)\}\Z", r"\\{\1\\}"),
        (r"\A\\langle(.*)\\rangle\Z", r"(\1)"),
        (r"(?<![^|:]) *([a-z]) *\\neq?(?![a-z]) *([^, ]+?)(?= *(?:\\\})?\Z)", r"\1<\2 or \1>\2"),
        (r"\\varnothing|\\\{ *\\\}", r"\\emptyset"),
        (r"(?<![^(\[, ])\+ *\\infty|\binfinity\b", r"\\infty"),
        (r"(?:√|(?<!\\)sqrt) ?(\d+|[A-Za-z]|\([^()]*\)|\{[^{}]*\})", r"\\sqrt{\1}"),
        (rf"(?<![\\A-Za-z])({_FUNCTIONS})(?![A-Za-z])", r"\\\1"),
        (r"(?<=\d) *(?:(?:\^ ?|\\text)\{ *(?:st|nd|rd|th) *\}|\^? *(?:st|nd|rd|th)\b)", ""),
        (r"(?i)\A *(?:(?:the )?(?:final )?answer(?: is|:)|only\b|approximately\b|\\approx)|\bonly *\Z", ""),
        (rf"\A(?!.*(?:{DENIAL}|{DOUBT}))[A-Z][a-z]+ (?:[^=,]*? )??(?:is|are|if and only if):? +(?![a-z]{{2}})", ""),
        (r" +", " "),
        # A condition that only says what a variable ranges over. It ends where another answer starts.
        (
            r"(?<=[^ ,(])[ ,(]*(?:\bfor (?:all|every|any|some|each)\b|\\forall|\b(?:where|with) (?=.*\b(?:is|are|in)\b)"
            r"|(?:[,(]|\bfor) ?[a-z] ?\\in ?(?:\\mathbb ?)?\{?[ZRNQ]\b)"
            rf"(?:(?!\b(?:odd|even|prime|if)\b|, ?\d|{DENIAL}|{DOUBT})"
            r"[^=])*?(?=\Z|\bor\b|(?:[,;]|\band\b)[^,;=]*=)",
            " ",
        ),
    ]
]
_SPAN = re.compile(r"\$\$?([^$]+)\$\$?(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)
_FORMULA = re.compile(
    rf"{_SPAN.pattern}|\\(?:text|mbox|math|begin|end)\w*\{{[^{{}}]*\}}|\\\w+|\b(?:{_FUNCTIONS})\b", re.S
)
_PROSE = re.compile(r"(?<![\w^{])(?:[A-Za-z]{4,}+|[Aa] (?=[a-z]{3})|[A-Za-z]{2,3}(?= [\w#]|\W*\Z))(?! ?=)")
_COMMENT = re.compile(r"(?:[,;] | \()(?!and\b)(?=[a-z]{2,}[ .])| (?:since|because|as|which|when|if|at|in|of|by|is) ")
_COPULA = re.compile(r".*(?:\b(?:is|are|be|equals|get|obtain|gives)\b|:(?=\s))", re.DOTALL)
_OPTION = re.compile(r"(?:\\\w+\{ ?)?\(([A-J])\)(?: ?\})?(?:\\?[ ,;]|\.?\Z)++(?![-+*/=^,(]|.*\([A-J]\))")
# A denial, alternatives, or the question said again.
_NO_CONCLUSION = re.compile(
    rf"{DENIAL}|\b(?:or|evaluate|compute|calculate|simplify|expand|factor|solve|express|write|convert"
    r"|(?<!we )find)\b",
    re.I,
)
_MATHS = re.compile(r"[\d\\^$=π∞]|\b[a-z] ?[-+*/<>] ?[a-z]\b")


class Expressions:
    """Mathematical expressions, as a kind of answer. With `words`, a statement in words is one too."""

    name = "an expression"
    verbatim = False

    def __init__(self, *, words: bool) -> None:
        self.words = words

    def declared(self, declaration: Declaration) -> str | None:
        if len(declaration.text) > LONGEST and declaration.is_wrapped:
            raise NoAnswer(f"the {declaration.form} holds more than {LONGEST:,} characters")
        text = declaration.text.strip(" \n*")
        if option := _OPTION.match(text):
            text = option[1] if self.words else text[option.end() :]
        if declaration.form == "box":
            return with_unit(text, declaration.after) or None
        text = text.rstrip(".,( ")
        masked = _masked(text)
        if not re.search(r"\w", text) or (_PROSE.match(masked) and not (self.words and len(text.split()) <= 8)):
            return None
        comment = None if declaration.is_wrapped else _COMMENT.search(masked)
        return text[: comment.start()] if comment else text

    def undeclared(self, text: str) -> str | None:
        """What the closing sentence is, or ends on after "is", or else its one formula or number."""
        holds = re.compile(r"\w") if self.words and not _MATHS.search(text) else _MATHS
        sentence = closing_sentence(text, holds).rstrip(".")
        masked = _masked(sentence)
        # A line of mathematics may finish the sentence that the line before it began.
        lead_in = re.split(r"[.\n]", text[: text.rfind(sentence)][-40:].rstrip())[-1]
        if not sentence or _NO_CONCLUSION.search(f"{lead_in} {masked}"):
            return text if re.fullmatch(r"\w{1,20}\.?", text) else None
        copula = skip(_COPULA, masked)
        ending = stated(sentence[copula:], self) if copula or self.words or not _PROSE.search(masked) else None
        spans = ["".join(groups) for groups in _SPAN.findall(sentence)]
        if ending or spans:
            concludes = re.search(r"(?i)\b(?:so|therefore|thus|hence)\b|# is the\b", masked)
            return ending or (spans[0] if concludes and len(spans) == 1 and not re.search(r"\d", masked) else None)
        quantity = Numbers().undeclared(sentence)
        return None if quantity is None else quantity.written


def normalised(expression: str) -> str:
    """An expression without fonts, spacing or delimiters, and with one spelling for each sign."""
    if expression.isdecimal():
        return expression
    text = " ".join(FONT.sub(_without_font, plain(expression, keep_fonts=True)).split()).strip(" .")
    for pattern, replacement in _RULES:
        text = pattern.sub(replacement, text)
    return text.strip(" .,")


@functools.lru_cache(maxsize=4096)
def reference_expression(text: str) -> str:
    """The normalised expression that a reference is or declares."""
    expression, masked = text, _masked(text[:LONGEST])
    is_prose = len(_PROSE.findall(masked)) > 3 and (". " in masked or not _MATHS.search(text))
    if len(text) > LONGEST or declarations(text) or (is_prose and not re.match(r"(?i)(?:yes|no)[,.]", text)):
        try:
            found, _ = read(text, Expressions(words=not re.search(r"\d", boxed(text) or text)), fallback=False)
        except NoAnswer:
            raise unreadable(text, "is no single expression", r"Give the answer alone, or in \boxed{}") from None
        # One number may be boxed in two forms.
        amounts = [getattr(bare_quantity(one), "amount", one) for one in found]
        expression = ", ".join(dict(zip(amounts, found, strict=True)).values())
    # Some data sets escape every backslash twice.
    expression = normalised(expression if "\\begin" in expression else expression.replace("\\\\", "\\"))
    braces = re.sub(r"\\[{}]", "", expression)
    is_cut_short = braces.count("{") != braces.count("}") or re.search(r"(?:[=^_/\\]|\\frac| [-+])\Z", expression)
    if is_cut_short or not re.search(r"\w", expression):
        raise unreadable(text, "cannot be read as mathematics", "Write it in LaTeX, or use vf.graders.exact")
    return expression


def _masked(text: str) -> str:
    """The text with `#` for each character of its formulas and commands, which leaves its prose."""
    return _FORMULA.sub(lambda found: "#" * len(found[0]), text)


def _without_font(found: re.Match[str]) -> str:
    """A short unit keeps its font, or the m of `5\\text{m}` would turn into a variable."""
    content = FONT.sub(r"\1", found[1]).strip()
    follows_value = re.search(r"(?:[\d})/°]|\\pi|\\cdot) *\Z", found.string[: found.start()][-8:])
    is_short = re.fullmatch(rf"(?!(?:[ei]|or|and|to|if|for|not|{_FUNCTIONS})\Z)[A-Za-z]{{1,3}}(?:[/^].*)?", content)
    return rf"\text{{{content}}}" if follows_value and is_short else f" {content} "

"""A message's text as Markdown, maths and highlighted code. No tag, link or image of the text's own gets through.

Markdown's rules that would drop characters from a reply are off, so that `2*3*4`, `__init__` and `$5 or $6` read as
they were written. Each function gives None where it has nothing to add to the plain text.
"""

import functools
import html as entities
import itertools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, String

from vfnb.support.text import printable
from vfnb.views import html
from vfnb.views.html import Markup, tag

# Longer text is shown as written, since parsers are slow on it.
_LONGEST = 50_000
_REMEMBERED = 256
_JSON_WIDTH = 72

_MAYBE_MARKDOWN = re.compile(r"[*`$|]|\\(?:[(\[]|begin)|^ *(?:[#>+~-]|\d+[.)] |   )", re.MULTILINE)
# Dollars hold maths by Pandoc's rule, and not where they read as prices in a sum, such as `$2*3=$<<6>>`.
_BLOCK_MATHS = (
    r"\$\$(?P<block>(?:(?!```).){1,2000}?)\$\$ | \\\[(?P<bracketed>(?:(?!```|(?<!\\)\\\[).){1,2000}?)\\\]"
    r"| (?P<environment>\\begin\{(?P<name>\w+\*?)\}(?:(?!```|\\begin\{(?P=name)).){1,2000}?\\end\{(?P=name)\})"
)
_MATHS = re.compile(
    _BLOCK_MATHS + r"| \\\((?P<inline>(?:(?!\\\().){1,2000}?)\\\)"
    r"| (?<![\w\\])\$(?!\s)(?P<dollars>(?:\\.|[^$\\\n]){1,500})(?<![\s=+*/(-])\$(?![\w<])",
    re.DOTALL | re.VERBOSE,
)
# Stands for a line break inside maths, whose next line may begin as a list's item does. Text has no control character.
_BREAK = "\x01"
# Stars are emphasis only around words: not in `2*3*4`, `COUNT(*)` or `*/*.txt`.
_STARS = re.compile(r"\*+")
_EMPHASIS = re.compile(
    r"""(?<![^\s(\["“])(?:\*[^\W\d]|\*{2,3}[\w$\\`"“(\[<-]) | (?<=[^\s(/])\*{1,3}(?![^\s.,:;!?)\]"”'—-])""", re.VERBOSE
)
_NOT_A_WORD = re.compile(r"[\W_]+")
# A macro can expand without bound, and the converter misplaces the others.
_UNSAFE_TEX = re.compile(r"\\(?:(?:re)?new|def|let|Declare|not\b)")
_MATHML_TAGS = re.compile(
    r"math|m(?:[inos]|row|text|space|frac|sqrt|root|su[bp]|subsup|over|under|underover|table|t[rd]|enclose|style)"
)
_MATHML_ATTRIBUTES = ("display", "displaystyle", "mathvariant", "stretchy", "fence", "form", "accent", "linethickness")

_TOKEN_CLASSES = {
    Keyword: "keyword",
    String: "string",
    Number: "numeral",
    Comment: "comment",
    Name.Function: "name",
    Name.Class: "name",
    Name.Tag: "name",
    Generic.Inserted: "added",
    Generic.Deleted: "removed",
}
_LANGUAGES = re.compile(
    r"py(thon3?)?|(ba|z)?sh|shell|sql|js(on)?|ts|(java|type)script|java|c|cpp|go|rs|rust|r|html|xml|css|ya?ml|toml|diff"
)
_LANGUAGE_OF_ARGUMENT = {"code": "python", "command": "sh", "cmd": "sh", "sql": "sql", "patch": "diff"}
_PATH_ARGUMENTS = ("path", "file_path", "file", "filename")


def _unless_too_deep(render: Callable[..., Markup | None]) -> Callable[..., Markup | None]:
    """Results are remembered too, since the rollouts of a run share their prompts and many tool results."""

    @functools.lru_cache(_REMEMBERED)
    def attempt(*texts: str) -> Markup | None:
        try:
            return render(*texts)
        except RecursionError:
            return None

    return attempt


@_unless_too_deep
def markdown(text: str) -> Markup | None:
    if len(text) > _LONGEST or not _MAYBE_MARKDOWN.search(text):
        return None
    parser, source = _parser(), printable(text.replace("\r\n", "\n"))
    tokens = parser.parse(_MATHS.sub(lambda found: found[0].replace("\n", _BREAK), source))
    # A table drops the cells of a row that has too many.
    if _NOT_A_WORD.sub("", "".join(map(_words_of, tokens))) != _NOT_A_WORD.sub("", source):
        return None
    rendered: str = parser.renderer.render(tokens, parser.options, {}).replace(_BREAK, "\n")
    return Markup(rendered) if re.search(r"<(?!/?p>)", rendered) else None


def _words_of(token: Token) -> str:
    return token.info + token.content


@_unless_too_deep
def json_document(text: str) -> Markup | None:
    """A JSON object or list, laid out in lines."""
    value = _parsed(text)
    return code(_laid_out(value), "json") if isinstance(value, dict | list) and value else None


@_unless_too_deep
def arguments(tool: str, text: str) -> Markup | None:
    """A call's arguments by name. Code, and any text of several lines, stands as a block."""
    values = _parsed(text)
    if not isinstance(values, dict):
        return None
    suffixes = (str(values[name]).rpartition(".")[2] for name in _PATH_ARGUMENTS if name in values)
    named = (hint for hint in (values.get("language"), *suffixes, tool) if _LANGUAGES.fullmatch(str(hint).lower()))
    language = next(named, None)
    shown = []
    for name, value in values.items():
        label = tag("span.dim", name)
        if type(value) is str and (name in _LANGUAGE_OF_ARGUMENT or "\n" in value):
            shown.append(tag("div.block", label, " ", code(value, language or _LANGUAGE_OF_ARGUMENT.get(name, ""))))
        else:
            shown.append(tag("div", label, " ", code(_laid_out(value), "json")))
    is_short = len(text) <= _JSON_WIDTH and not any("vf-block" in item for item in shown)
    return tag("div.arguments" + ".short" * is_short, tag("b", tool), " ", *shown)


def code(text: str, language: str) -> Markup:
    """A block of code, which is highlighted if its language is a common one."""
    if len(text) > _LONGEST or not _LANGUAGES.fullmatch(language.lower()):
        return html.text_block(text, code=True)
    tokens = _lexer(language.lower()).get_tokens_unprocessed(text if text.endswith("\n") else text + "\n")
    runs = itertools.groupby(tokens, lambda token: _class_of(token[1]))
    texts = ((name, html.escape("".join(token[2] for token in run))) for name, run in runs)
    spans = (f'<span class="vf-{name}">{text}</span>' if name else text for name, text in texts)
    return tag("pre.code", Markup("\n" + "".join(spans)))


@functools.cache
def _lexer(language: str) -> Lexer:
    return get_lexer_by_name("yaml" if language == "yml" else language)


@functools.cache
def _class_of(kind: Any) -> str | None:
    return next((name for family, name in _TOKEN_CLASSES.items() if kind in family), None)


class _Digits(str):
    """A JSON number as it was written."""


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, parse_float=_Digits, parse_int=_Digits) if len(text) <= _LONGEST else None
    except ValueError:
        return None


def _laid_out(value: Any, indent: str = "") -> str:
    """JSON in which a list or an object that fits on one line has one."""
    if not isinstance(value, dict | list):
        return value if isinstance(value, _Digits) else json.dumps(value, ensure_ascii=False)
    inner, (start, end) = indent + "  ", "{}" if isinstance(value, dict) else "[]"
    if isinstance(value, dict):
        items = [f"{_laid_out(key)}: {_laid_out(item, inner)}" for key, item in value.items()]
    else:
        items = [_laid_out(item, inner) for item in value]
    if len(line := ", ".join(items)) <= _JSON_WIDTH:
        return start + line + end
    return f"{start}\n{inner}" + f",\n{inner}".join(items) + f"\n{indent}{end}"


@functools.cache
def _parser() -> MarkdownIt:
    blocks = ["blockquote", "code", "fence", "heading", "hr", "list", "table"]
    parser = MarkdownIt("zero").enable([*blocks, "backticks", "emphasis"])
    parser.inline.ruler.before("backticks", "literal", _read_literal)
    parser.inline.ruler.before("backticks", "maths", _read_maths)
    parser.add_render_rule("maths", lambda _, tokens, at, *rest: tokens[at].content)
    parser.add_render_rule("list_item_open", _render_list_item)
    for name in ("fence", "code_block"):
        parser.add_render_rule(name, _render_code)
    return parser


def _render_list_item(_: object, tokens: Sequence[Token], at: int, *rest: object) -> str:
    """An item keeps its own number, and a sign that it begins with."""
    if tokens[at].info:
        return f'<li value="{int(tokens[at].info)}">'
    return {"-": '<li class="vf-minus">', "+": '<li class="vf-plus">'}.get(tokens[at].markup, "<li>")


def _render_code(_: object, tokens: Sequence[Token], at: int, *rest: object) -> str:
    language, text = tokens[at].info.strip(), tokens[at].content.replace(_BREAK, "\n")
    return html.join([tag("div.language", language) if language else None, code(text, language)])


def _read_literal(state: StateInline, silent: bool) -> bool:
    """An underscore is never emphasis, and stars only where they open or close it."""
    stars = None if _EMPHASIS.match(state.src, state.pos) else _STARS.match(state.src, state.pos)
    text = stars[0] if stars else "_" * (state.src[state.pos] == "_")
    state.pending += "" if silent else text
    state.pos += len(text)
    return bool(text)


def _read_maths(state: StateInline, silent: bool) -> bool:
    found = _MATHS.match(state.src, state.pos, state.posMax)
    if found and not silent:
        tex, written = (part.replace(_BREAK, "\n") for part in (found[found.lastindex or 0], found[0]))
        is_block = found.lastgroup not in ("inline", "dollars")
        state.push("maths", "", 0).content = _maths(tex, is_block) or html.escape(written)
    state.pos = found.end() if found else state.pos
    return bool(found)


@functools.lru_cache(_REMEMBERED)
def _maths(tex: str, is_block: bool) -> Markup | None:
    if _UNSAFE_TEX.search(tex):
        return None
    # The converter would take a percent sign for a comment, and knows `aligned` by another name.
    tex = re.sub(r"(?<!\\)%", r"\\%", tex).replace("{aligned}", "{align*}")
    try:
        return _mathml(convert_to_element(tex, display="block" if is_block else "inline"))
    except Exception:
        return None  # It raises many kinds for TeX that it cannot read.


def _mathml(element: Element) -> Markup:
    """The converter's own serialiser lets HTML in `\\text` through, and keeps links and colours.

    Raises ValueError for what a browser would show as something else, such as a cancelled number.
    """
    text = entities.unescape(element.text or "")
    is_unread = element.tag != "mtext" and (text.startswith("\\") or text == "&")
    if is_unread or not _MATHML_TAGS.fullmatch(element.tag) or element.get("notation", "box") != "box":
        raise ValueError(element.tag)
    attributes = {name: element.get(name) for name in _MATHML_ATTRIBUTES}
    width = "0.3em" if element.tag == "mspace" else None
    return tag(element.tag, text, *map(_mathml, element), **attributes, width=width)

"""Markdown, maths and code in a transcript."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.views.test_html import Page
from vfnb.views import rendering

OURS = re.compile(r"m\w+|p|pre|span|div|b|em|strong|code|[uo]l|li|h[1-6r]|blockquote|t(able|head|body|[rhd])")
PIECES = [
    *"<>&\"'`*_$#|\\{}[]()!\n -1a",
    *("```", "```html\n", "$$", "\\[", "\\]", "\\text{", "\\href{", "\\style{", "\\color{white}", "&lt;", "&#60;"),
    *("<script>", "<img src=x onerror=y>", "![a](http://x/y)", "[a]: javascript:b", "<http://x>", "|-|-|\n"),
]


def text_of(markup):
    return Page(markup).text.strip()


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
def test_no_text_gives_a_tag_or_an_attribute_of_its_own(text):
    for markup in (rendering.markdown(text), rendering.markdown(f"$${text}$$"), rendering.code(text, "html")):
        for name, attributes in Page(markup or "").tags:
            assert OURS.fullmatch(name)
            assert not {"href", "src", "mathcolor", "id"} & set(attributes)
            assert re.fullmatch(r"(text-align:\w+)?", attributes.get("style", ""))


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4 and 5 * 6 * 7, or (1+2)*3*(4), or 2**3**4",
        "__init__ and snake_case_name and _x_",
        "$5 or $6, from $5-$10, and $2*3=$<<2*3=6>>6",
        "$HOME/$USER and C:\\temp\\*.txt and \\$5",
        "SELECT COUNT(*), MAX(*), ls */*.txt, 5 *3 and 4* 2",
        "$\\cancel{5}$ and $\\phantom{0}3$ and $x \\not= 5$ and $\\unknown{2}$",
        "<answer>4</answer> &lt; &amp;",
        "[a](http://x/y) ![b](http://x/z.png) <http://x>",
        "[a]: http://x/y",
        "$\\newcommand{\\a}{\\a\\a}\\a$ and $\\frac{$",
    ],
)
def test_what_markdown_would_drop_stays(text):
    assert text_of(rendering.markdown(f"{text}\n\n**end**")) == f"{text}\nend"


def test_markdown_and_maths_are_rendered():
    markup = rendering.markdown(
        "# Title\n\n3. **a** $x^2$\n7. \\(y\\) `z`\n\n\\[\\frac12\\] $$\\boxed{50%}$$\n\n|a|\n|-|\n|1|"
    )
    names = [name for name, _ in Page(markup).tags]
    assert {"h1", "strong", "msup", "code", "mfrac", "menclose", "table"} <= set(names)
    assert ([found["value"] for name, found in Page(markup).tags if name == "li"], names.count("math")) == (
        ["3", "7"],
        4,
    )
    assert "50%" in text_of(markup)
    assert rendering.markdown("Plain words, and $5.") is None


def test_json_is_laid_out_with_its_numbers_as_written():
    text = '{"price": 1.10, "big": 1e400, "city": "Z\\u00fcrich", "items": ' + json.dumps([{"a": "x" * 40}] * 2) + "}"
    lines = text_of(rendering.json_document(text)).splitlines()
    assert (lines[1:4], len(lines)) == (['  "price": 1.10,', '  "big": 1e400,', '  "city": "Zürich",'], 9)
    assert [rendering.json_document(text) for text in ("42", "{", "[" * 5000 + "]" * 5000)] == [None] * 3


@pytest.mark.parametrize(
    ("tool", "arguments", "keyword"),
    [
        ("run", '{"code": "import os"}', "import"),
        ("bash", '{"command": "if true; then ls; fi"}', "if"),
        ("edit", '{"path": "a.js", "new_str": "function f() {\\n}"}', "function"),
        ("query", '{"sql": "select 1"}', "select"),
    ],
)
def test_a_code_argument_is_highlighted_in_its_language(tool, arguments, keyword):
    assert f'<span class="vf-keyword">{keyword}</span>' in rendering.arguments(tool, arguments)


def test_maths_keeps_a_sign_that_begins_a_line_and_a_table_that_would_drop_a_cell_is_raw():
    for text in ("$$\na = 5\n- 3\n$$", "So \\[a = 5\n\n- 3\\]", "\\begin{align*}\na &= 5\n- 3\n\\end{align*}"):
        markup = rendering.markdown(text)
        assert ("<math" in markup, "<li" in markup, "5−3" in text_of(markup)) == (True, False, True)
    assert rendering.markdown("| event | p |\n|-|-|\n| P(A|B) | 0.3 |") is None


@pytest.mark.parametrize(
    "text", ["**Answer:** 4", "It is **4**.", "(*so* it is)", "**$x$**", "***both***", "**-3**, then"]
)
def test_stars_around_words_are_emphasis(text):
    assert "*" not in text_of(rendering.markdown(text))

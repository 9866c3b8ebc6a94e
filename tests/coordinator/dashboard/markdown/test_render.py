import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.dashboard.markdown.render import render


def blocks(text):
    found = json.loads(render(text))
    return found["settled"] + found["open"]


def outline(nodes):
    """`p(strong(bold))`: the tags and the text."""
    return "".join(
        node if isinstance(node, str) else f"{node['tag']}({outline(node['children'])})"
        for node in nodes
    )


def walk(nodes):
    for node in nodes:
        yield node
        yield from [] if isinstance(node, str) else walk(node["children"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# A\n**b** `c` ~~d~~\ne", "h1(A)p(strong(b) code(c) s(d)br()e)"),
        ("- a\n  1. b\n\n---", "ul(li(aol(li(b))))hr()"),
        ("|a|\n|-|\n|b<br>c|", "div(table(thead(tr(th(a)))tbody(tr(td(bbr()c)))))"),
        ("<b>x</b> <br> &amp;", "p(<b>x</b> <br> &)"),
        ("main.py and https://a.test/b.", "p(main.py and a(https://a.test/b).)"),
        ("[a](javascript:b) [c](/api/d)", "p([a](javascript:b) [c](/api/d))"),
        ("![cat](https://a.test/c.png)", "p(a(Image: cat))"),
        ("$5 to $10, $HOME/$USER, a\\[0\\]", "p($5 to $10, $HOME/$USER, a[0])"),
        ("$x^2$ \\(\\pi\\)", "p(math(mrow(msup(mi(x)mn(2)))) math(mrow(mi(π))))"),
        ("So\n\\[\na\n=\nb\n\\]\nok", "p(So)div(math(mrow(mi(a)mo(=)mi(b))))p(ok)"),
        ("$x^$", "p(code(x^))"),
        ("```no-such\n<a>\n```", "figure(figcaption(no-such)pre(code(span(<a>\n))))"),
        ("```py\nif x\n```", "figure(figcaption(py)pre(code(span(span(if) x\n))))"),
    ],
)
def test_markdown_becomes_elements(text, expected):
    assert outline(blocks(text)) == expected


@given(st.sampled_from(["python", "c", "html", "console", "raw", "json", "diff", "md"]), st.text())
def test_code_is_shown_exactly_as_written(language, code):
    code = "".join(c for c in code if c not in "\r\0~") + "\n"
    (figure,) = blocks(f"~~~{language}\n{code}~~~")
    assert "".join(node for node in walk(figure["children"][1:]) if isinstance(node, str)) == code


_PIECES = [
    "\n",
    "\n\n",
    "\r\n",
    "word",
    "🌊",
    " ",
    "    ",
    "- ",
    "1. ",
    "2",
    "> ",
    "# ",
    "```",
    "**",
]
_PIECES += ["|a|b|\n", "|-|-|\n", "===", "$$", "\\[", "\\]", "`", "<br>"]


@given(st.lists(st.sampled_from(_PIECES), max_size=30).map("".join), st.integers(1, 6))
def test_rendering_as_it_streams_gives_what_rendering_the_whole_does(text, step):
    settled, start = [], 0
    for end in [*range(0, len(text), step), len(text)]:
        found = json.loads(render(text[start:end]))
        settled += found["settled"]
        start += len(
            text[start:].encode("utf-16-le")[: 2 * found["settled_length"]].decode("utf-16-le")
        )
    assert settled + found["open"] == blocks(text)


_HOSTILE = [
    "<script>",
    "<img src=x>",
    "[a](",
    "![a](",
    "javascript:x",
    "JaVa&#9;script:x",
    "data:,",
]
_HOSTILE += [
    ")",
    "<",
    ">",
    "http://a.test",
    "$",
    "\\href{x}{y}",
    "\\style{x}{y}",
    "\\text{<b>}",
    "\n",
]


@given(st.lists(st.sampled_from(_HOSTILE), max_size=20).map("".join))
def test_no_text_makes_anything_that_runs_or_loads(text):
    for node in walk(blocks(text)):
        if isinstance(node, dict):
            assert (
                node["tag"] in ("p", "a", "br", "code", "blockquote", "div")
                or node["tag"][0] == "m"
            )
            assert set(node["attrs"]) <= {
                "href",
                "title",
                "target",
                "rel",
                "class",
                "display",
                "stretchy",
            }
            assert node["attrs"].get("href", "http://").startswith("http://")


def test_deep_nesting_is_flattened():
    assert outline(blocks("*a " * 2000 + "b* " * 2000)).count("em(") < 50

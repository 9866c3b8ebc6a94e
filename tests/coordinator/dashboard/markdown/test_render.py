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


def rows(text):
    """The cells of a formula's outermost table."""
    table = next(n for n in walk(blocks(text)) if isinstance(n, dict) and n["tag"] == "mtable")
    return [
        ["".join(n for n in walk([cell]) if isinstance(n, str)) for cell in row["children"]]
        for row in table["children"]
    ]


@pytest.mark.parametrize("around", ["$${}$$", "So\n\\[\n{}\n\\]", "So ${}$.", "{}", "So {} holds"])
@pytest.mark.parametrize(
    "opening",
    [
        *("{aligned}", "{aligned}[t]", "{align}", "{align*}", "{alignat*}{1}", "{alignedat}{1}"),
        *("{split}", "{flalign}", "{eqnarray*}", "{cases}", "{dcases}", "{rcases}", "{equation}"),
        *("{matrix}", "{pmatrix}", "{bmatrix*}", "{smallmatrix}", "{array}{r|l}"),
    ],
)
def test_an_environment_has_rows_and_columns(opening, around):
    name = opening[: opening.index("}") + 1]
    latex = rf"\begin{opening} a &= b \nonumber \\[2pt] c &= d \label{{x}} \end{name}"
    assert rows(around.format(latex)) == [["a", "=b"], ["c", "=d"]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"$$\begin{gather*} a=b \\ c \end{gather*}$$", [["a=b"], ["c"]]),
        (r"$$\begin{multline} a \\ +c \\ \end{multline}$$", [["a"], ["+c"]]),
        (r"$$\begin{aligned} [H] &= 1 \\ [O] &= 2 \end{aligned}$$", [["[H]", "=1"], ["[O]", "=2"]]),
        (r"$$\begin{cases}{1}&x \\ 2&y \end{cases}$$", [["1", "x"], ["2", "y"]]),
        (r"$$a=b \\ c$$", [["a=b"], ["c"]]),
        (
            r"$$\boxed{\begin{aligned} a &= b \\ [0,1] &= d \end{aligned}}$$",
            [["a", "=b"], ["[0,1]", "=d"]],
        ),
        (
            "\\begin{equation}\n\\begin{aligned}\na &\n=\n"
            "\\begin{cases} 1 & x \\\\ 2 & y \\end{cases}"
            " \\\\\n- c &= d\n\\end{aligned}\n\\end{equation}",
            [["a", "={1x2y"], ["\N{MINUS SIGN}c", "=d"]],
        ),
    ],
)
def test_lines_of_a_formula_are_rows(text, expected):
    assert rows(text) == expected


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
_PIECES += [
    "|a|b|\n",
    "|-|-|\n",
    "===",
    "$$",
    "\\[",
    "\\]",
    "`",
    "<br>",
    "\\begin{align}",
    "\\end{align}",
]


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

"""LaTeX between the delimiters that models use, as MathML, which browsers draw themselves."""

import html
import re
from xml.etree import ElementTree

from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

from coordinator.dashboard.markdown import Child, Element
from coordinator.dashboard.markdown.environments import with_known_environments

_MAX_LENGTH = 2000
_MAX_LINES = 60
_CLOSERS = {"$$": "$$", "\\[": "\\]"}
_BEGIN = re.compile(r"\\begin\{(\w+\*?)\}")
# Between single dollars, no space inside and no digit after: "$5 to $10" is money.
_INLINE = re.compile(
    r"\\\((.+?)\\\)|\$\$(.+?)\$\$|\\\[(\s.+?)\\\]|(?<![\w$])\$(?![\s$])([^$`\n]+)(?<!\s)\$(?!\w)"
    r"|(\\begin\{(?P<environment>\w+\*?)\}.+?\\end\{(?P=environment)\})",
    re.DOTALL,
)
_TAGS = re.compile(
    "math|mi|mn|mo|mtext|mspace|mrow|mfrac|msqrt|mroot|mstyle|mpadded|mphantom|menclose"
    "|msub|msup|msubsup|munder|mover|munderover|mtable|mtr|mtd"
)
_ATTRIBUTES = re.compile(
    "display|displaystyle|mathvariant|stretchy|fence|form|accent|linethickness|columnalign|notation"
    "|data-rule"
)


def add_formulas(parser: MarkdownIt) -> None:
    parser.inline.ruler.before("escape", "formula", _inline_rule)
    # Before the rules that would read a formula's `=` and `-` lines as headings and lists.
    parser.block.ruler.before("table", "formula", _block_rule, {"alt": ["paragraph"]})


def formula(latex: str, display: str) -> Element:
    try:
        known = with_known_environments(latex)
        root = convert_to_element(known, display=display)
        # Browsers break lines only between a table's rows.
        if root.find("mrow/mspace[@linebreak]") is not None:
            name = "aligned" if root.find("mrow/mi[.='&']") is not None else "gathered"
            rows = with_known_environments(rf"\begin{{{name}}}{known}\end{{{name}}}")
            root = convert_to_element(rows, display=display)
        return _mathml(root)
    except Exception:  # the converter has no one error for what it cannot read
        return Element("code", {}, [latex])


def _mathml(node: ElementTree.Element) -> Element:
    attrs = {name: value for name, value in node.items() if _ATTRIBUTES.fullmatch(name)}
    if node.tag == "mspace":
        attrs["width"] = "0.3em"
    if node.tag == "mtable":
        _mark_rules(node)
    children: list[Child] = [html.unescape(node.text)] if node.text else []
    tag = node.tag if _TAGS.fullmatch(node.tag) else "mrow"
    return Element(tag, attrs, [*children, *map(_mathml, node)])


def _mark_rules(table: ElementTree.Element) -> None:
    """Browsers ignore a table's `rowlines` and `columnlines`, so CSS draws them by `data-rule`."""
    groups = [(table, "rowlines"), *((row, "columnlines") for row in table)]
    for group, attribute in groups:
        for member, line in zip(group, table.get(attribute, "").split(), strict=False):
            member.set("data-rule", line)


def _inline_rule(state: StateInline, silent: bool) -> bool:
    found = _INLINE.match(state.src, state.pos, min(state.posMax, state.pos + _MAX_LENGTH))
    if not found:
        return False
    if not silent:
        token = state.push("formula", "", 0)
        token.content, token.info = next(filter(None, found.groups())), "inline"
    state.pos = found.end()
    return True


def _block_rule(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    def line(number: int) -> str:
        return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]]

    # An environment needs no delimiters, and its own are part of the formula.
    bare = _BEGIN.match(line(start))
    closer = rf"\end{{{bare[1]}}}" if bare else _CLOSERS.get(line(start)[:2])
    if closer is None or state.is_code_block(start):
        return False
    text = ""
    for number in range(start, min(end, start + _MAX_LINES)):
        text += line(number) + "\n"
        latex, closed, rest = text[0 if bare else 2 :].partition(closer)
        if state.isEmpty(number) or rest.strip() or len(text) > _MAX_LENGTH:
            break
        if closed:
            if not silent:
                token = state.push("formula", "", 0)
                token.content = latex + closer if bare else latex
                token.info, token.map = "block", [start, number + 1]
                state.line = number + 1
            return True
    return False

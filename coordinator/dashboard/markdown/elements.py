"""markdown-it's tokens as elements. The text never chooses a tag or an attribute's name."""

import re
from collections.abc import Iterable

from markdown_it.token import Token

from coordinator.dashboard.markdown import Child, Element
from coordinator.dashboard.markdown.code import code_block
from coordinator.dashboard.markdown.formulas import formula

# The one piece of HTML that is honoured: a table's cell has no other way to break a line.
_LINE_BREAK = re.compile(r"<br ?/?>")
_MAX_DEPTH = 40


def elements(tokens: Iterable[Token]) -> list[Child]:
    root = Element("")
    parents = [root]
    for token in tokens:
        if token.hidden:  # the paragraphs of a tight list
            continue
        if token.nesting < 0:
            parents.pop()
        elif token.nesting == 0:
            parents[-1].children += _leaf(token, in_cell=parents[-1].tag in ("td", "th"))
        elif len(parents) > _MAX_DEPTH:
            parents.append(parents[-1])
        else:
            element = _container(token)
            parents[-1].children.append(_scrolling(element) if token.tag == "table" else element)
            parents.append(element)
    return root.children


def _container(token: Token) -> Element:
    if token.tag == "a":
        return _link(str(token.attrs["href"]))
    if "start" in token.attrs:
        return Element(token.tag, {"start": str(token.attrs["start"])})
    if "style" in token.attrs:
        return Element(token.tag, {"class": str(token.attrs["style"]).removeprefix("text-align:")})
    return Element(token.tag)


def _leaf(token: Token, in_cell: bool) -> list[Child]:
    match token.type:
        case "inline":
            children = token.children or []
            return elements(_with_breaks(children) if in_cell else children)
        case "fence" | "code_block":
            return [code_block(token.content, "".join(token.info.split()[:1])[:40])]
        case "code_inline":
            return [Element("code", {}, [token.content])]
        case "formula":
            element = formula(token.content, token.info)
            return [_scrolling(element) if token.info == "block" else element]
        case "image":  # never loaded: the request alone could carry the conversation away
            link = _link(str(token.attrs["src"]))
            link.children.append(f"Image: {token.content or link.attrs['href']}")
            return [link]
        case "softbreak" | "hardbreak" | "hr":
            return [Element(token.tag)]
    return [token.content] if token.content else []


def _with_breaks(tokens: Iterable[Token]) -> Iterable[Token]:
    for token in tokens:
        if token.type != "text":
            yield token
            continue
        for index, text in enumerate(_LINE_BREAK.split(token.content)):
            yield from [Token("hardbreak", "br", 0)] if index else []
            yield Token("text", "", 0, content=text)


def _link(url: str) -> Element:
    return Element("a", {"href": url, "title": url, "target": "_blank", "rel": "noreferrer"})


def _scrolling(wide: Element) -> Element:
    return Element("div", {"class": "wide"}, [wide])

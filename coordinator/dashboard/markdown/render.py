"""Renders a text that may still be growing. It runs in a child process."""

import re
from collections.abc import Sequence

import msgspec
from markdown_it import MarkdownIt
from markdown_it.token import Token

from coordinator.dashboard.markdown.elements import elements
from coordinator.dashboard.markdown.formulas import add_formulas

_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)")


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://", "mailto:"))


_parser = _Parser("gfm-like", {"html": False}).use(add_formulas)
assert _parser.linkify is not None
_parser.linkify.set({"fuzzy_link": False, "fuzzy_email": False})  # `main.py` is not a site


def render(text: str) -> bytes:
    """JSON: `settled` blocks, which no further text can change, and the `open` ones after them.

    `settled_length` is the length of their source, in JavaScript's units. The page never sends
    that part again, so the work for a reply grows with its length, and not with its square.
    """
    tokens = _parser.parse(text)
    lines = _LINE.findall(text, 0, max(text.rfind("\n"), text.rfind("\r")) + 1)
    index, line = _first_open(tokens, lines)
    return msgspec.json.encode(
        {
            "settled": elements(tokens[:index]),
            "open": elements(tokens[index:]),
            "settled_length": len("".join(lines[:line]).encode("utf-16-le")) // 2,
        }
    )


def _first_open(tokens: Sequence[Token], whole_lines: Sequence[str]) -> tuple[int, int]:
    """The token and line of the last block that follows a blank line and has a whole line.

    Until its first line is whole, a block may yet prove to be the next item of a list above.
    """
    for index in reversed(range(len(tokens))):
        token = tokens[index]
        line = token.map[0] if token.map and token.level == 0 else 0
        if 0 < line < len(whole_lines) and not whole_lines[line - 1].strip(" \t\r\n"):
            return index, line
    return 0, 0

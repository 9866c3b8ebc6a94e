"""Highlighted code, a line to an element, so that a growing block lays out only its last lines."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby
from operator import itemgetter

from pygments.lexer import Lexer
from pygments.lexers import TextLexer, get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String
from pygments.util import ClassNotFound

from coordinator.dashboard.markdown import Child, Element

_MAX_HIGHLIGHTED = 200_000
_COLOURS = {
    "comment": (Comment, Generic.Prompt),
    "keyword": (Keyword, Operator.Word, Generic.Deleted),
    "string": (String, Generic.Inserted),
    "number": (Number, Name.Constant, Name.Builtin, Name.Variable, Name.Attribute),
    "name": (Name.Function, Name.Class, Name.Tag, Name.Decorator, Generic.Subheading),
}


def code_block(code: str, language: str) -> Element:
    lines: list[Child] = list(_lines(_runs(code, language)))
    caption = Element("figcaption", {}, [language or "text"])
    # Focusable, so that the keyboard can scroll it.
    body = Element("pre", {"tabindex": "0"}, [Element("code", {}, lines)])
    return Element("figure", {"class": "code"}, [caption, body])


def _runs(code: str, language: str) -> list[tuple[str, str]]:
    tokens = _lexer(language.lower() if len(code) <= _MAX_HIGHLIGHTED else "").get_tokens(code)
    coloured = ((_colour(kind), text) for kind, text in tokens)
    runs = [(c, "".join(text for _, text in run)) for c, run in groupby(coloured, itemgetter(0))]
    # Some lexers drop or add text, and what is copied must be what the model wrote.
    return runs if "".join(text for _, text in runs) == code else [("", code)]


@lru_cache(64)
def _lexer(language: str) -> Lexer:
    try:
        lexer: Lexer = get_lexer_by_name(language, stripnl=False, ensurenl=False)
    except ClassNotFound:
        lexer = TextLexer(stripnl=False, ensurenl=False)
    return lexer


@lru_cache(256)
def _colour(kind: tuple[str, ...]) -> str:
    return next(
        (name for name, kinds in _COLOURS.items() if any(kind[: len(k)] == k for k in kinds)), ""
    )


def _lines(runs: Iterable[tuple[str, str]]) -> Iterator[Element]:
    line: list[Child] = []
    for colour, text in runs:
        for piece in text.splitlines(keepends=True):
            line.append(Element("span", {"class": colour}, [piece]) if colour else piece)
            if piece.endswith("\n"):
                yield Element("span", {"class": "line"}, line)
                line = []
    if line:
        yield Element("span", {"class": "line"}, line)

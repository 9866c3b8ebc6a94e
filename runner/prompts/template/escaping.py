"""Escapes a request's text, so that it cannot become a marker on its way through a template.

A template may join fields, wrap one in brackets, or cut a word out of one, so looking for whole
markers is not enough. A separator goes beside every character that can begin or end a marker.
Any marker in the output is then the template's own, and the separators are taken out again.
"""

import string
from collections.abc import Collection
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from runner.engines.tokenizer import Span, marker_pattern

T = TypeVar("T")

# Yi syllables: printable and without case, so that `repr`, `upper` and `trim` leave them be.
ESCAPE = "\ua000"
SEPARATOR = ESCAPE + "\ua001"
OWN_ESCAPE = ESCAPE + "\ua002"  # the request itself held ESCAPE
JSON_ESCAPE = r"\ua000"
CUT = ESCAPE + "\ua003"  # where a continued message ends

PUNCTUATION = string.punctuation + string.whitespace + "｜"
# Templates compare these, so they must arrive as they are.
KEYWORDS = frozenset(
    {"type", "properties", "items", "required", "description", "enum", "default", "title"}
    | {"object", "array", "string", "number", "integer", "boolean", "null"}
)


class Escaper:
    def __init__(self, markers: Collection[str]) -> None:
        self._pattern = marker_pattern(markers)
        self._brackets = {m[0]: m[0] + SEPARATOR for m in markers if _is_bracket(m[0])}
        for end in {m[-1] for m in markers if _is_bracket(m[-1])}:
            self._brackets[end] = SEPARATOR + self._brackets.get(end, end)
        self._words = {marker.strip(PUNCTUATION).lower() for marker in markers} - KEYWORDS - {""}

    def escape(self, value: T) -> T:
        escaped: Any = value
        if isinstance(value, str):
            escaped = self._escape_text(value)
        elif isinstance(value, dict):
            escaped = {self.escape(key): self.escape(item) for key, item in value.items()}
        elif isinstance(value, list | tuple):
            escaped = type(value)(map(self.escape, value))
        elif is_dataclass(value) and not isinstance(value, type):
            names = [field.name for field in fields(value) if field.name != "role"]
            escaped = replace(value, **{name: self.escape(getattr(value, name)) for name in names})
        return escaped  # type: ignore[no-any-return]

    def _escape_text(self, text: str) -> str:
        word = text.strip(PUNCTUATION)
        text = text.replace(ESCAPE, OWN_ESCAPE).replace(JSON_ESCAPE, JSON_ESCAPE + SEPARATOR)
        for character, escaped in self._brackets.items():
            text = text.replace(character, escaped)
        if word.lower() in self._words:
            text = text.replace(word, word + SEPARATOR, 1)
        return self._pattern.sub(lambda marker: SEPARATOR.join(marker[0]), text)

    def spans(self, text: str) -> list[Span]:
        parts = self._pattern.split(text)
        return [Span(p) if i % 2 else Span(unescape(p), True) for i, p in enumerate(parts) if p]


def _is_bracket(character: str) -> bool:
    return not character.isalnum() and not character.isspace()


def unescape(text: str) -> str:
    if JSON_ESCAPE in text:  # by `tojson(ensure_ascii=True)`
        text = text.replace(JSON_ESCAPE + r"\ua001", "")
        text = text.replace(JSON_ESCAPE + r"\ua002", JSON_ESCAPE)
    return text.replace(SEPARATOR, "").replace(OWN_ESCAPE, ESCAPE)

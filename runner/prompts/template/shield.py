"""Keeps a request's text from becoming a marker on its way through a template.

A template may join fields, wrap one in brackets, or cut a word out of one, so looking for whole
markers is not enough. A guard goes inside every character that can begin or end a marker. Any
marker in the output is then the template's own, and the guards are taken out again.
"""

import string
from collections.abc import Collection
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from runner.engines.markers import marker_pattern
from runner.engines.tokenizer import Span

T = TypeVar("T")

# Yi syllables: printable and without case, so that `repr`, `upper` and `trim` leave them be.
ESCAPE = "\ua000"
GUARD = ESCAPE + "\ua001"
OWN_ESCAPE = ESCAPE + "\ua002"  # the request itself held ESCAPE
ESCAPED = r"\ua000"
CUT = ESCAPE + "\ua003"  # where a continued message ends

PUNCTUATION = string.punctuation + string.whitespace + "｜"
# Templates compare these, so they must arrive as they are.
KEYWORDS = frozenset(
    {"type", "properties", "items", "required", "description", "enum", "default", "title"}
    | {"object", "array", "string", "number", "integer", "boolean", "null"}
)


class Shield:
    def __init__(self, markers: Collection[str]) -> None:
        self._pattern = marker_pattern(markers)
        self._guarded = {m[0]: m[0] + GUARD for m in markers if _is_bracket(m[0])}
        for end in {m[-1] for m in markers if _is_bracket(m[-1])}:
            self._guarded[end] = GUARD + self._guarded.get(end, end)
        self._words = {marker.strip(PUNCTUATION).lower() for marker in markers} - KEYWORDS - {""}

    def guard(self, value: T) -> T:
        guarded: Any = value
        if isinstance(value, str):
            guarded = self._guard_text(value)
        elif isinstance(value, dict):
            guarded = {self.guard(key): self.guard(item) for key, item in value.items()}
        elif isinstance(value, list | tuple):
            guarded = type(value)(map(self.guard, value))
        elif is_dataclass(value) and not isinstance(value, type):
            names = [field.name for field in fields(value) if field.name != "role"]
            guarded = replace(value, **{name: self.guard(getattr(value, name)) for name in names})
        return guarded  # type: ignore[no-any-return]

    def _guard_text(self, text: str) -> str:
        word = text.strip(PUNCTUATION)
        text = text.replace(ESCAPE, OWN_ESCAPE).replace(ESCAPED, ESCAPED + GUARD)
        for character, guarded in self._guarded.items():
            text = text.replace(character, guarded)
        if word.lower() in self._words:
            text = text.replace(word, word + GUARD, 1)
        return self._pattern.sub(lambda marker: GUARD.join(marker[0]), text)

    def spans(self, text: str) -> list[Span]:
        parts = self._pattern.split(text)
        return [Span(p) if i % 2 else Span(unguard(p), True) for i, p in enumerate(parts) if p]


def _is_bracket(character: str) -> bool:
    return not character.isalnum() and not character.isspace()


def unguard(text: str) -> str:
    if ESCAPED in text:  # by `tojson(ensure_ascii=True)`
        text = text.replace(ESCAPED + r"\ua001", "").replace(ESCAPED + r"\ua002", ESCAPED)
    return text.replace(GUARD, "").replace(OWN_ESCAPE, ESCAPE)

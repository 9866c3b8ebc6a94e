"""Builds one grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from parsers.syntax import Maybe, Parts, Slot, is_marker, split_marker

Schema = dict[str, Any]

ANY_TEXT = "/(?s:.*)/"
# With no keys to fast-forward, this one may be laid out as the model likes.
ANY_OBJECT: Schema = {"type": "object"}
GAP = r"/[ \n]{1,4}/?"  # white space between the parts of a reply, which must not run on


class Gbnf(NamedTuple):
    """A client's grammar, translated."""

    root: str
    definitions: dict[str, str]
    names_tokens: bool  # such as <think>, so it is written for the whole reply


class Lark:
    def __init__(self, markers: Mapping[str, int]) -> None:
        self._markers = markers
        self._splits: dict[str, list[str]] = {}
        self._names: dict[str, str] = {}
        self._definitions: dict[str, str] = {}

    def split(self, marker: str) -> list[str]:
        if marker not in self._splits:
            self._splits[marker] = split_marker(marker, self._markers)
        return self._splits[marker]

    def mark(self, text: str) -> str:
        """A marker's tokens, and its spelling where the vocabulary has none."""
        parts = enumerate(self.split(text))
        return " ".join(f"<[{self._markers[p]}]>" if i % 2 else literal(p) for i, p in parts if p)

    def sequence(self, parts: Parts, slots: Mapping[Slot, str]) -> str:
        """A declared syntax, given the grammar of each of its slots."""
        written = []
        for part in parts:
            if isinstance(part, Maybe):
                written.append(f"({self.sequence(part, slots)})?")
            elif isinstance(part, Slot):
                written.append(GAP if part is Slot.SPACE else slots[part])
            else:
                written.append(self.mark(part) if is_marker(part) else literal(part))
        return " ".join(written)

    def reserve(self, key: str, prefix: str = "rule") -> tuple[str, bool]:
        """The name that stands for `key`, and whether it has yet to be defined."""
        fresh = key not in self._names
        return self._names.setdefault(key, f"{prefix}_{len(self._names)}"), fresh

    def define(self, name: str, body: str) -> str:
        self._definitions[name] = body
        return name

    def rule(self, body: str) -> str:
        return self.define(self.reserve(body)[0], body)

    def terminal(self, body: str) -> str:
        return self.define(self.reserve(body, "TEXT")[0], body)

    def content(self, wanted: Schema | Gbnf) -> str:
        if not isinstance(wanted, Gbnf):
            return self.json(wanted)
        self._definitions |= wanted.definitions
        return wanted.root

    def json(self, schema: Schema) -> str:
        """JSON on one line, with a space after every separator or after none.

        The first separator settles the style. From there on, all that lies between two values
        is forced, and can be fast-forwarded; free white space would cost steps at every key.
        """
        if schema == ANY_OBJECT:
            return self.free_json(schema)
        return either(self._json(schema, _style(space)) for space in ("", " "))

    def free_json(self, schema: Schema) -> str:
        return self._json(schema, {"whitespace_pattern": r"[ \t\r\n]{1,32}"})

    def source(self, start: str) -> str:
        rules = {"start": start} | self._definitions
        return "".join(f"{name}: {body}\n" for name, body in rules.items())

    def _json(self, schema: Schema, style: Schema) -> str:
        options = {"coerce_one_of": True, "json_allow_general_unicode_escapes": True} | style
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def repeated(part: str, least: int, most: int | None) -> str:
    return "" if most == 0 else f"({part}){{{max(least, 0)},{'' if most is None else most}}}"


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def _style(space: str) -> Schema:
    separators = {"item_separator": "," + space, "key_separator": ":" + space}
    return separators | {"whitespace_flexible": False}

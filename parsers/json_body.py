"""Collects what should be JSON, following only its strings and brackets."""

import re

from parsers.deltas import Deltas
from parsers.jsontext import arguments_follow, escape_controls
from parsers.syntax import JsonObject

_SPECIAL = re.compile(r'["\\{}\[\]]')


class JsonBody:
    """`name` is the call's, or else the keys of an object that holds the name and the arguments."""

    def __init__(self, name: str | JsonObject, deltas: Deltas | None) -> None:
        self.in_string = False
        self._name = name
        self._deltas = deltas  # None once the arguments have ended, or cannot be streamed
        self._level = int(isinstance(name, JsonObject))  # the depth around the arguments
        self._streaming = False
        self._parts: list[str] = []
        self._depth = 0
        self._escaped = -1  # where, in the next text, a character follows a backslash

    @property
    def text(self) -> str:
        return "".join(self._parts)

    @property
    def whole(self) -> bool:
        return self._depth <= 0 and not self.in_string

    def feed(self, text: str, *, one_value: bool = False) -> int | None:
        """With `one_value`, stop after the bracket that closes it, and return that place."""
        done, end = 0, None
        for found in _SPECIAL.finditer(text):
            character, place = found[0], found.start()
            if place == self._escaped:
                continue
            if character == '"':
                done = self._add(text, done, place)
                self.in_string = not self.in_string
            elif self.in_string:
                if character == "\\":
                    self._escaped = place + 1
            elif character in "{[":
                if self._deltas and self._depth == self._level:
                    done = self._add(text, done, place)
                    self._begin(self._deltas, character)
                self._depth += 1
            elif character in "}]":
                self._depth -= 1
                if self._streaming and self._depth == self._level:
                    done = self._add(text, done, place + 1)
                    self._streaming, self._deltas = False, None
                if one_value and self._depth <= 0:
                    end = place + 1
                    break
        self._add(text, done, end or len(text))
        self._escaped = 0 if self._escaped == len(text) else -1
        return end

    def _add(self, text: str, start: int, end: int) -> int:
        self._parts.append(part := text[start:end])
        if self._streaming and self._deltas:
            plain = not self.in_string or part.isprintable()
            self._deltas.write(part if plain else escape_controls(part))
        return end

    def _begin(self, deltas: Deltas, bracket: str) -> None:
        head = self.text
        if isinstance(self._name, JsonObject):
            name, head = arguments_follow(head, self._name), ""
        else:
            name = None if head.strip() else self._name
        if name and bracket == "{":
            self._streaming = True
            deltas.begin(name)
            deltas.write(head)
        else:
            self._deltas = None

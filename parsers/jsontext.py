"""JSON as text. Numbers are never converted, so arguments stay as the model wrote them."""

import json
import re
from collections.abc import Container

from parsers.blocks import END, Reads, shown
from parsers.events import Call


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_int=len, parse_float=len, parse_constant=_refuse)
_SURROGATE = re.compile("[\ud800-\udfff]")
_KEY = re.compile(r'\s*+[{,]\s*+"([^"]*+)"\s*+:\s*+')
_LAST_MEMBER = re.compile(r',\s*+"(?:name|id)"\s*+:\s*+"[^"]*+"\s*+$')
_ARGUMENT_KEYS = ("arguments", "parameters")

# Chat templates are Python, and teach their models these spellings.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def _value_end(text: str, start: int) -> int | None:
    try:
        return _DECODER.raw_decode(text, start)[1]
    except (ValueError, RecursionError):
        return None


def is_json(text: str) -> bool:
    text = text.strip(" \t\r\n")
    return _value_end(text, 0) == len(text)


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def unquote(text: str) -> str | None:
    """Decode a JSON string, or return None if `text` is none."""
    if not text.startswith('"') or not is_json(text):
        return None
    return _SURROGATE.sub("\ufffd", json.loads(text))


def json_object(members: dict[str, str]) -> str:
    """Write an object from values that are JSON text already."""
    return "{" + ", ".join(f"{quote(key)}: {value}" for key, value in members.items()) + "}"


def as_arguments(text: str) -> str:
    return text if text.strip() else "{}"


class JsonText:
    """Collects what should be JSON, following only its strings and brackets."""

    def __init__(self) -> None:
        self._units: list[str] = []
        self._depth = 0
        self._in_string = False
        self._escaped = False

    @property
    def text(self) -> str:
        return shown(self._units).strip()

    @property
    def whole(self) -> bool:
        return self._depth <= 0 and not self._in_string

    def add(self, unit: str) -> None:
        self._units.append(unit)
        if self._escaped:
            self._escaped = False
        elif unit == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._escaped = unit == "\\"
        elif unit in ("{", "["):
            self._depth += 1
        elif unit in ("}", "]"):
            self._depth -= 1

    def read(self, unit: str, ends: Container[str], *, one_value: bool = False) -> Reads[str]:
        """Collect from `unit` on, up to END or one of `ends` outside a string, and return that.

        With `one_value`, also stop at the bracket that closes the value, which is collected.
        """
        quoted_end = None
        while unit != END:
            if unit in ends:
                if not self._in_string:
                    return unit
                quoted_end = len(self._units)
            self.add(unit)
            if one_value and unit in ("}", "]") and self.whole:
                return unit
            unit = yield
        # A string that is never closed does not swallow the marker that the output ends with.
        if quoted_end is not None and not shown(self._units[quoted_end + 1 :]).strip():
            unit = self._units[quoted_end]
            del self._units[quoted_end:]
        return unit


def named_call(text: str) -> Call | None:
    """Read `{"name": ..., "arguments": ...}`. The arguments alone may be invalid."""
    members: dict[str, str] = {}
    position = 0
    while key := _KEY.match(text, position):
        end = _value_end(text, key.end())
        if end is None:
            if key[1] not in _ARGUMENT_KEYS:
                return None
            end = _invalid_value_end(text, key.end())
        members.setdefault(key[1], text[key.end() : end].rstrip())
        position = end
    name = unquote(members.get("name", ""))
    if not name or text[position:].strip("}], \t\r\n"):
        return None
    arguments = next((members[key] for key in _ARGUMENT_KEYS if key in members), "")
    if (decoded := unquote(arguments)) is not None:
        arguments = decoded
    return Call(name, "{}" if arguments == "null" else as_arguments(arguments))


def _invalid_value_end(text: str, start: int) -> int:
    """An invalid value reaches to the object's last brace, or to a name or id just before it."""
    end = len(text.removesuffix("}"))
    for _ in range(2):
        if member := _LAST_MEMBER.search(text, start, end):
            end = member.start()
    return max(start, end)

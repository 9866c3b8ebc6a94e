"""JSON as text. Numbers are never converted, so arguments stay as the model wrote them."""

import json
import re
from collections.abc import Container

from parsers.events import Call
from parsers.syntax import JsonObject


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_int=len, parse_float=len, parse_constant=_refuse)
_ENCODER = json.JSONEncoder(ensure_ascii=False)
_SURROGATE = re.compile("[\ud800-\udfff]")
_LAST = frozenset('}]"el0123456789')  # what a value ends with
_KEY = re.compile(r'\s*+[{,]\s*+"([^"]*+)"\s*+:\s*+')
_LAST_MEMBER = re.compile(r',\s*+"(?:name|id)"\s*+:\s*+"[^"]*+"\s*+$')
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_CONTROL = re.compile("[\x00-\x1f]")

# Chat templates are Python, and teach their models these spellings.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def _value_end(text: str, start: int) -> int | None:
    try:
        return _DECODER.raw_decode(text, start)[1]
    except (ValueError, RecursionError):
        return None


def is_json(text: str) -> bool:
    text = text.strip(" \t\r\n")
    return text[-1:] in _LAST and _value_end(text, 0) == len(text)


def repeats_key(text: str, keys: Container[str]) -> bool:
    """Whether this JSON object gives one of `keys` two different values."""
    try:
        pairs = json.loads(text, parse_int=str, object_pairs_hook=list)
        last = dict(pairs)
        return any(key in keys and last[key] != value for key, value in pairs)
    except (ValueError, RecursionError):
        return False


def quote(text: str) -> str:
    return _ENCODER.encode(text)


def escape(text: str) -> str:
    return _ENCODER.encode(text)[1:-1]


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


def repaired(text: str) -> str | None:
    """JSON whose only fault was a raw control character in a string, such as a newline."""
    if text.isprintable() or is_json(text):
        return None
    text = _STRING.sub(lambda string: escape_controls(string[0]), text)
    return text if is_json(text) else None


def escape_controls(text: str) -> str:
    return _CONTROL.sub(lambda control: escape(control[0]), text)


def arguments_follow(head: str, keys: JsonObject) -> str | None:
    """The call's name, if this start of its object gives it and ends where the arguments begin."""
    members, position = dict[str, str](), 0
    while key := _KEY.match(head, position):
        if key.end() == len(head):
            if not keys.name:
                return None if members else key[1]
            return unquote(members.get(keys.name, "")) if key[1] in argument_keys(keys) else None
        position = _value_end(head, key.end()) or len(head)
        members.setdefault(key[1], head[key.end() : position])
    return None


def argument_keys(keys: JsonObject) -> tuple[str, ...]:
    return tuple(dict.fromkeys(("arguments", "parameters", keys.arguments)))


def named_call(text: str, keys: JsonObject) -> Call | None:
    """Read `{"name": ..., "arguments": ...}`. The arguments alone may be invalid."""
    members: dict[str, str] = {}
    wanted = argument_keys(keys)
    position = 0
    while key := _KEY.match(text, position):
        end = _value_end(text, key.end())
        if end is None:
            if key[1] not in wanted:
                return None
            end = _invalid_value_end(text, key.end())
        members.setdefault(key[1], text[key.end() : end].rstrip())
        position = end
    name = unquote(members.get(keys.name, ""))
    if not keys.name and len(members) == 1:
        name, wanted = next(iter(members)), tuple(members)
    if not name or text[position:].strip("}], \t\r\n"):
        return None
    arguments = next((members[key] for key in wanted if key in members), "")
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

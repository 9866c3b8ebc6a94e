"""Translates a schema's `pattern` from JavaScript's or Python's dialect to llguidance's."""

import re
from typing import NamedTuple

_ANY = r"[\s\S]"
_SURROGATE = r"\\u[dD][89a-fA-F][0-9a-fA-F]{2}"
_ESCAPE = (
    r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}"
    r"|\\[pPux]\{[^{}]*\}|\\c[A-Za-z]|\\0[0-7]{0,2}|\\."
)
_CLASS_PART = re.compile(rf"{_SURROGATE}-{_SURROGATE}|{_ESCAPE}|\[:\^?[a-z]+:\]|.", re.DOTALL)
# A `]` that comes first is a member, as in Python, if another closes the class; else it ends it.
_CLASS = r"\[\^?(?:\](?=[^\[\]]*\]))?(?:\\.|\[:\^?[a-z]+:\]|[^\]\\])*+\]"
_PART = re.compile(rf"{_ESCAPE}|{_CLASS}|\{{(?:\d+,?\d*|,\d+)\}}|\(\?<?[=!]|.", re.DOTALL)
_FLAGS = re.compile(r"\(\?[a-z]+\)")
_UNSUPPORTED = re.compile(r"\(\?<?[=!]|\\[1-9k]")  # lookarounds and backreferences
_OUTSIDE_CLASS = {"[^]": _ANY, "[]": r"[^\s\S]", "{": r"\{", r"\A": "^", r"\Z": "$", r"\z": "$"}
_INSIDE_CLASS = {r"\b": r"\x08", "[": r"\[", "&": r"\&", "~": r"\~"}
_BOUNDARIES = (r"\b", r"\B")


class Translation(NamedTuple):
    pattern: str
    exact: bool  # False if a word boundary was left out


def translate(pattern: str) -> Translation | None:
    """None if it has a lookaround or a backreference. Invalid syntax is left for llguidance."""
    flags = found[0] if (found := _FLAGS.match(pattern)) else ""
    parts = _PART.findall(pattern, len(flags))
    if any(map(_UNSUPPORTED.fullmatch, parts)):
        return None
    branches = [_with_edge_boundaries(branch) for branch in _branches(list(map(_part, parts)))]
    kept = ["".join(part for part in branch if part not in _BOUNDARIES) for branch in branches]
    exact = not any(part in _BOUNDARIES for branch in branches for part in branch)
    return Translation(flags + "|".join(kept), exact)


def _part(part: str) -> str:
    if part in _OUTSIDE_CLASS:
        return _OUTSIDE_CLASS[part]
    if part.startswith("{,"):
        return "{0" + part[1:]
    if part.startswith("[") and len(part) > 1:
        members = [_INSIDE_CLASS.get(m) or _escape(m) for m in _CLASS_PART.findall(part[1:-1])]
        inside = "".join(members)
        return _OUTSIDE_CLASS.get(f"[{inside}]", f"[{inside}]")
    return _escape(part)


def _escape(part: str) -> str:
    if not part.startswith("\\") or len(part) < 2:
        return part
    if re.fullmatch(f"{_SURROGATE}-{_SURROGATE}", part):
        return r"\x{10000}-\x{10FFFF}"  # the characters that JavaScript writes as two halves
    if re.fullmatch(_SURROGATE * 2, part):
        return bytes.fromhex(part.replace("\\u", "")).decode("utf-16-be")
    if part[1] == "0":
        return rf"\x{int(part[1:], 8):02X}"
    if part[1] == "c" and len(part) == 3:
        return rf"\x{ord(part[2]) % 32:02X}"
    return part[1] if part[1] in "<>" or not part.isascii() else part


def _branches(parts: list[str]) -> list[list[str]]:
    """Split at each `|` that is in no group."""
    branches: list[list[str]] = [[]]
    depth = 0
    for part in parts:
        depth += (part == "(") - (part == ")")
        if part == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(part)
    return branches


def _with_edge_boundaries(parts: list[str]) -> list[str]:
    """Rewrite a `\\b` at either end of a branch, taking it to stand beside a word."""
    match parts:
        case ["^", r"\b", *rest]:
            parts = ["^", *rest]
        case ["^", ".", "*", r"\b", *rest]:
            parts = [r"^(?:.*\W)?", *rest]
        case [r"\b", *rest] | [".", "*", r"\b", *rest]:
            parts = [rf"^(?:{_ANY}*\W)?", *rest]
    match parts:
        case [*rest, r"\b", "$"]:
            parts = [*rest, "$"]
        case [*rest, r"\b", ".", "*", "$"]:
            parts = [*rest, r"(?:\W.*)?$"]
        case [*rest, r"\b"] | [*rest, r"\b", ".", "*"]:
            parts = [*rest, rf"(?:\W{_ANY}*)?$"]
    return parts

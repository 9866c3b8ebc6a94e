"""Reads a Harmony header: the lead, which is the text before its first marker, and its parts."""

import re
from collections.abc import Sequence

from parsers.events import Header

START, END, MESSAGE = "<|start|>", "<|end|>", "<|message|>"
CHANNEL, CONSTRAIN = "<|channel|>", "<|constrain|>"

_CHANNELS = ("analysis", "commentary", "final")
_TYPES = ("json", "code")
_LEAD_WORDS = ("assistant", "to=", *_CHANNELS, *_TYPES)
_ROLE = re.compile(r"user|system|developer|tool|python|(?:functions|browser)\.\S*")
# Where `<|message|>` is left out, no space parts the channel from a sentence: `finalIt is`.
_WORD = re.compile(rf"\s*+(?!to=)((?:{'|'.join(_CHANNELS)})(?=[A-Z])|[A-Za-z]*+)")
_RECIPIENT = re.compile(r'\bto=\s*+([^\s<{(\["]*+)')
_ADDRESS = re.compile(rf"\s*+{_RECIPIENT.pattern}(?:\s++(?:json|code)\b)?")


def may_be_lead(text: str, *, after_start: bool) -> bool:
    """Whether text where a header should be can still turn out to be one."""
    words = text.split()
    if after_start and not text.startswith("assistant"):
        words = words[1:]  # a role
    for index, word in enumerate(words):
        if word.startswith("to="):
            return True
        growing = index == len(words) - 1 and not text[-1].isspace()
        if not any(known.startswith(word) if growing else known == word for known in _LEAD_WORDS):
            return False
    return True


def is_other_role(lead: str, *, framed: bool) -> bool:
    """Whether the lead after `<|start|>` names a role that is not the model's.

    `framed` says that a header's marker follows. Without one, an unknown word is just text.
    """
    role = next(iter(lead.split()), "")
    if framed:
        return role.lower() not in ("", *_LEAD_WORDS) and not role.startswith(("assistant", "to="))
    return _ROLE.fullmatch(role) is not None


def read_header(lead: str, units: Sequence[str]) -> Header:
    parts = _split(units)
    channels = [word for word in lead.split() if word in _CHANNELS]
    channels += [_leading_word(text)[0] for marker, text in parts if marker == CHANNEL]
    channels = [channel for channel in channels if channel in _CHANNELS] or channels
    recipients = [
        found[1].removeprefix("functions.")
        for text in (lead, *(text for _, text in parts))
        for found in _RECIPIENT.finditer(text)
        if found[1] != "assistant"
    ]
    return Header(channels[-1] if channels else None, next(filter(None, recipients), None))


def split_body(lead: str, units: Sequence[str]) -> tuple[Header, str]:
    """Read a message that lacks `<|message|>`: what follows the header's words is its body."""
    head: list[str] = []
    bodies = []
    if address := _ADDRESS.search(lead):
        lead, bodies = lead[: address.end()], [lead[address.end() :]]
    for marker, text in _split(units):
        end = _leading_word(text)[1]
        if address := _ADDRESS.match(text, end):
            end = address.end()
        head += [marker, *text[:end]]
        bodies.append(text[end:])
    return read_header(lead, head), "".join(bodies).lstrip()


def _split(units: Sequence[str]) -> list[tuple[str, str]]:
    """Pair each marker with the text after it. The units are markers and single characters."""
    starts = [index for index, unit in enumerate(units) if len(unit) > 1]
    ends = [*starts[1:], len(units)]
    return [(units[a], "".join(units[a + 1 : b])) for a, b in zip(starts, ends, strict=False)]


def _leading_word(text: str) -> tuple[str, int]:
    found = _WORD.match(text)
    return (found[1].lower(), found.end()) if found else ("", 0)

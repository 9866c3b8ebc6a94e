"""Harmony, the format of gpt-oss: a turn is a series of messages, each with a header."""

import re

from parsers.deltas import Deltas
from parsers.events import Call, Content, Header, Opening, Phase, Reasoning
from parsers.harmony_header import (
    CHANNEL,
    END,
    MESSAGE,
    START,
    is_other_role,
    may_be_lead,
    read_header,
    split_body,
)
from parsers.json_body import JsonBody
from parsers.jsontext import as_arguments, repaired
from parsers.machine import Machine

# No real header is longer. This bounds the work of looking at one while it grows.
_HEADER_SIZE = 256
_NO_TEXT = ("", "assistant")
_ADDRESSED = re.compile(r"\bto=(functions\.|browser\.|assistant)")


class HarmonyMachine(Machine):
    _after_start: bool  # the header began with `<|start|>`, so its first word is a role
    _lead: str  # the header's text before its first marker
    _units: list[str]  # the rest of the header: markers and single characters
    _header: Header  # of the open message
    _separator: str  # what goes before that message's first text
    _arguments: JsonBody

    def __init__(self, opening: Opening, *, deltas: bool) -> None:
        super().__init__()
        self._deltas = Deltas(self.events) if deltas else None
        self._written: set[Phase] = set()  # the fields that have text
        self._next_header()
        if opening is not Opening.TURN:
            reasoning = opening in (Opening.REASONING, Opening.WITHIN_REASONING)
            self._open_body(Header("analysis" if reasoning else "final"))
        if opening in (Opening.WITHIN_REASONING, Opening.WITHIN_CONTENT):
            self._written.add(self._phase)

    @property
    def header(self) -> Header | None:
        if self._phase is Phase.FRAMING:
            return read_header(self._lead, self._units[:_HEADER_SIZE])
        return None if self._phase is Phase.DONE else self._header

    def text(self, text: str) -> None:
        if self._phase is Phase.FRAMING and not self._units:
            text = self._read_lead(text)
        if not text or self._phase is Phase.DONE:
            return
        if self._phase is Phase.FRAMING:
            self._units += text
        elif self._phase is Phase.CALL:
            self._arguments.feed(text)
            if self._deltas:
                self._deltas.flush()
        else:
            self._written.add(self._phase)
            text, self._separator = self._separator + text, ""
            self.events.append(Content(text) if self._phase is Phase.CONTENT else Reasoning(text))

    def marker(self, marker: str) -> None:
        self._end_lead()
        if self.phase is Phase.DONE:
            return
        if marker in (START, END) or (marker == CHANNEL and self._phase is not Phase.FRAMING):
            if marker != END and self._phase is not Phase.FRAMING:
                self.malformed += 1
            self._end_message()
            if self._phase is not Phase.DONE:
                self._next_header(after_start=marker == START)
                self._units += [marker] * (marker == CHANNEL)
        elif self._phase is not Phase.FRAMING:
            self.malformed += 1
        elif self._after_start and not self._units and is_other_role(self._lead, framed=True):
            self.malformed += 1
            self._phase = Phase.DONE
        elif marker == MESSAGE:
            self._open_body(read_header(self._lead, self._units))
        else:
            self._units.append(marker)

    def finish(self, *, cut: bool) -> None:
        if not cut:
            self._end_message()
        self._phase = Phase.DONE

    def _next_header(self, *, after_start: bool = False) -> None:
        self._phase = Phase.FRAMING
        self._after_start = after_start
        self._lead = ""
        self._units = []

    def _read_lead(self, text: str) -> str:
        """Take text while it may be the start of a header, and return the rest."""
        for index, character in enumerate(text):
            if not self._lead and character.isspace():
                continue
            self._lead += character
            if not may_be_lead(self._lead, after_start=self._after_start):
                self._lead_is_text()
            elif len(self._lead) > _HEADER_SIZE:
                self._read_unframed()
            if self._phase is not Phase.FRAMING:
                return text[index + 1 :]
        return ""

    def _end_lead(self) -> None:
        """A word that only began like a header's, such as "a", is text."""
        leading = self._phase is Phase.FRAMING and not self._units
        if leading and not may_be_lead(self._lead + " ", after_start=self._after_start):
            self._lead_is_text()

    def _lead_is_text(self) -> None:
        self.malformed += 1
        if self._after_start and is_other_role(self._lead, framed=False):
            self._phase = Phase.DONE
            return
        text = self._lead.removeprefix("assistant") if self._after_start else self._lead
        self._open_body(Header())
        self.text(text.lstrip())

    def _open_body(self, header: Header) -> None:
        self._header = header
        if header.recipient:
            self._arguments = JsonBody(header.recipient, self._deltas)
            self._phase = Phase.CALL
        elif header.channel in (None, "final", "commentary"):
            self._phase = Phase.CONTENT
        else:
            self._phase = Phase.REASONING
        self._separator = "\n\n" if self._phase in self._written else ""

    def _end_message(self) -> None:
        if self._phase is Phase.FRAMING and (self._units or self._lead.strip() not in _NO_TEXT):
            self._read_unframed()
        if self._phase is Phase.CALL and self._header.recipient:
            text = self._arguments.text
            if fixed := repaired(text):
                self.repairs += 1
            call = Call(self._header.recipient, as_arguments(fixed or text))
            if self._deltas:
                self._deltas.end(call)
            self.events.append(call)

    def _read_unframed(self) -> None:
        """Open the body of a message that has no `<|message|>`."""
        other_role = self._after_start and is_other_role(self._lead, framed=False)
        if not other_role and (self._units or _ADDRESSED.search(self._lead)):
            self.malformed += 1
            header, body = split_body(self._lead, self._units)
            self._open_body(header)
            self.text(body)
        else:
            self._lead_is_text()

"""The state machine of every family but Harmony: tagged reasoning, then content and call blocks."""

import re
from collections.abc import Callable

from parsers.blocks import Block, Tools
from parsers.calls import read_block
from parsers.cursor import Control, Reads
from parsers.events import Content, Event, Opening, Phase, Reasoning
from parsers.fields import Field
from parsers.machine import Machine
from parsers.syntax import CallFormat, ReasoningFormat, Slot, is_marker
from parsers.untagged import read_untagged

_ANSWERING = (Phase.FRAMING, Phase.CONTENT)
_HEADER = re.compile(r"[\w\s.=:-]{0,128}", re.ASCII)  # a role and a recipient


class TaggedMachine(Machine):
    def __init__(
        self,
        reasoning: ReasoningFormat | None,
        calls: CallFormat | None,
        tools: Tools,
        opening: Opening,
        *,
        deltas: bool,
    ) -> None:
        super().__init__()
        self._tags = reasoning
        self._calls = calls if tools else None
        self._tools = tools
        self._deltas = deltas
        self._phase = _first_phase(opening) if reasoning else Phase.CONTENT
        fresh = opening not in (Opening.WITHIN_REASONING, Opening.WITHIN_CONTENT)
        self._may_open = fresh  # only white space so far, so reasoning may still be opened
        self._unanswered = opening is not Opening.WITHIN_CONTENT  # no content or call so far
        self._after_call = False  # nothing but white space has followed a call block
        self._opens = self._calls.opens if self._calls else ()
        self._closers = calls.syntax.closers if calls and calls.syntax else ()
        self._wrappers = {m: part for part in (reasoning, calls) if part for m in part.wrappers}
        self._wrapped = False  # the answer began with a wrapper that could also be text
        self._thought = False  # some reasoning has been closed
        self._reasoning = Field(
            lambda text: self.events.append(Reasoning(text)), trim_start=fresh, hold_end=True
        )
        self._content = Field(
            lambda text: self.events.append(Content(text)),
            trim_start=reasoning is not None and opening is not Opening.WITHIN_CONTENT,
            hold_end=bool(tools) or bool(self._wrappers),
        )
        # Text is held here while it may be syntax: a label, a header, or a word that begins a turn.
        self._held = ""
        self._reading: Callable[[str], None] | None = None
        self._first_word = _first_word(reasoning, calls) if opening is Opening.TURN else ""
        if self._first_word:
            self._reading = self._read_first_word
        elif fresh and self._phase is not Phase.REASONING:
            self._expect_header()
        self._open: tuple[Block, Reads[None]] | None = None
        # Call blocks that end the reasoning so far. What follows decides which they were.
        self._drafts: list[Event] = []
        self._draft_text: list[str] = []

    @property
    def phase(self) -> Phase:
        return Phase.CALL if self._open and self._phase is Phase.CONTENT else self._phase

    @property
    def call_in_reasoning(self) -> bool:
        return bool(self._drafts) or (self._open is not None and self._phase is Phase.REASONING)

    def text(self, text: str) -> None:
        # Go by characters only while something is undecided.
        index = 0
        while not self._open and index < len(text):
            if self._reading:
                self._reading(text[index])
            elif self._unanswered and self._tools and self._phase in _ANSWERING:
                self._outside(text[index])
            else:
                if self._phase is not Phase.DONE:
                    self._write(text[index:])
                return
            index += 1
        if self._open and index < len(text):
            self._open[0].units += text[index:]
            self._resume()

    def marker(self, marker: str) -> None:
        if self._reading:
            self._release(header_ends=marker in self._wrappers or marker in self._all_opens)
        if self._tags and self._phase is Phase.REASONING and marker in self._tags.closes:
            self._end_block(cut=False)
            self._phase = Phase.CONTENT
            self._may_open, self._thought = False, True
            self._expect_header()
        elif self._open:
            self._open[0].units.append(marker)
            self._resume()
        else:
            self._outside(marker)

    def finish(self, *, cut: bool) -> None:
        self._end_block(cut=cut)
        if not cut or self._reading == self._read_first_word:
            self._release(header_ends=False)
            self._end_block(cut=cut)  # what was held may have opened one
        if cut:
            self._demote_drafts()
        elif self._drafts or self._phase is Phase.REASONING:
            self.malformed += 1
        self.events += self._drafts
        self._drafts = []
        self._content.flush()
        self._phase, self._reading = Phase.DONE, None

    @property
    def _all_opens(self) -> tuple[str, ...]:
        return (*self._opens, *(self._tags.opens if self._tags else ()))

    def _outside(self, unit: str) -> None:
        """Take a character or a marker that is in no call block."""
        tags, answering = self._tags, self._phase in _ANSWERING
        if unit in self._opens:
            self._open_block(unit, tentative=False)
        elif len(unit) == 1 and answering and self._unanswered and not unit.isspace():
            self._open_block(unit, tentative=True)
        elif tags and unit in tags.opens and (self._may_open or type(unit) is Control):
            self._reading = self._read_label if tags.label else None
            self.malformed += not (self._may_open or tags.header)
            if self._may_open or (tags.control and answering):
                self._begin_reasoning()
        elif answering and unit in self._wrappers:
            self._on_wrapper(unit)
        elif self._after_call and unit in self._closers:
            self.repairs += 1
        elif tags and tags.control and self._may_open and unit in tags.closes:
            pass  # says that there is no reasoning
        elif type(unit) is not Control:
            self._write(unit)

    def _on_wrapper(self, marker: str) -> None:
        format = self._wrappers[marker]
        if self._tags and marker == self._tags.header:
            self._expect_header()
        elif format.control or type(marker) is Control:
            pass
        elif marker != format.answer[-1] and self._unanswered and self._phase is Phase.CONTENT:
            self._wrapped = True
        elif marker == format.answer[-1] and self._wrapped:
            self._content.hold(marker)
        else:
            self._write(marker)

    def _open_block(self, unit: str, *, tentative: bool) -> None:
        if self._phase is not Phase.REASONING:
            self._begin_content()
        self._may_open = False
        block = Block(self._tools, deltas=self._deltas and self._phase is Phase.CONTENT)
        block.units.append(unit)
        block.tentative = tentative
        calls = None if tentative else self._calls
        self._open = block, read_block(block, calls) if calls else self._try(block)
        self._resume()

    def _try(self, block: Block) -> Reads[None]:
        """Read the start of the answer, which is a call if no more than its opener is missing."""
        if self._calls:
            yield from read_block(block, self._calls)
        if block.tentative:
            yield from read_untagged(block, self._closers)

    def _read_label(self, character: str) -> None:
        label = self._tags.label if self._tags else ""
        ended = self._held == label and character.isspace()
        self._held += "" if ended else character
        if ended or not label.startswith(self._held):
            self._release(header_ends=False)

    def _expect_header(self) -> None:
        if self._tags and self._tags.header:
            self._reading = self._read_header

    def _read_header(self, character: str) -> None:
        self._held += character
        if not _HEADER.fullmatch(self._held):
            self._release(header_ends=False)

    def _read_first_word(self, character: str) -> None:
        self._held += character
        if self._held == self._first_word:
            self._held, self._reading = "", None
            if self._phase is Phase.FRAMING:  # a label that lacks its marker
                self.malformed += 1
                self._begin_reasoning()
            else:
                self._begin_content()
        elif not self._first_word.startswith(self._held):
            self._release(header_ends=False)

    def _release(self, *, header_ends: bool) -> None:
        """Stop holding text. It is dropped if it was a whole label or header."""
        reading, held, self._reading, self._held = self._reading, self._held, None, ""
        label = reading == self._read_label and self._tags and held == self._tags.label
        if held and not label and not (header_ends and reading == self._read_header):
            self.text(held)

    def _write(self, text: str) -> None:
        blank = not text or text.isspace()
        if not blank:
            self._may_open = self._after_call = False
        if self._phase is not Phase.REASONING:
            if not blank and (self._unanswered or self._drafts):
                self._begin_content()
            self._content.write(text)
        elif blank and self._drafts:
            self._draft_text.append(text)
        else:
            if self._drafts:
                self._demote_drafts()
            self._reasoning.write(text)

    def _begin_reasoning(self) -> None:
        self._phase = Phase.REASONING
        if self._thought:
            self._reasoning.paragraph()

    def _begin_content(self) -> None:
        self._demote_drafts()
        self._phase = Phase.CONTENT
        self._unanswered = False

    def _demote_drafts(self) -> None:
        if self._drafts:
            self._reasoning.write("".join(self._draft_text))
            self._drafts, self._draft_text = [], []

    def _resume(self) -> None:
        """Let the open block's reader go on. What it leaves when it ends is read anew."""
        assert self._open
        block, reader = self._open
        if next(reader, block) is None:
            if block.deltas:
                block.deltas.flush()
                if block.events:
                    self._hand_on(block)
            return
        if block.deltas:
            block.deltas.end(None)
        self._settle(block, block.since(block.accepted))
        while block.position < len(block.units):
            if text := block.scan():
                self.text(text)
            else:
                block.position += 1
                self.marker(block.units[block.position - 1])

    def _end_block(self, *, cut: bool) -> None:
        """A cut block keeps its whole calls. The rest is dropped, unless it is reasoning."""
        while self._open and not cut:
            self._open[0].ended = True
            self._resume()
        if self._open:
            block = self._open[0]
            block.position = len(block.units)
            if self._phase is Phase.CONTENT and not block.tentative:
                self._content.trim()
            self._settle(block, block.since(0) if block.tentative else "", whole=False)

    def _settle(self, block: Block, rest: str, *, whole: bool = True) -> None:
        """Hand on a block's calls, and `rest`, the part of it that was no call."""
        self._open = None
        if self._phase is not Phase.REASONING:
            self._hand_on(block)
            self.repairs += block.accepted_repairs
            if not block.tentative and (rest.strip() or (whole and not block.accepted)):
                self.malformed += 1
            self._after_call = bool(block.accepted)
            self._write(rest)
            if self._after_call:
                self._expect_header()
        elif block.events and not block.since(block.accepted).strip():
            self._drafts += block.events
            self._draft_text.append(block.since(0))
        else:
            self._write(block.since(0))

    def _hand_on(self, block: Block) -> None:
        if block.accepted:
            self._content.trim()
        self.events += block.events
        block.events.clear()


def _first_phase(opening: Opening) -> Phase:
    if opening is Opening.TURN:
        return Phase.FRAMING
    reasoning = opening in (Opening.REASONING, Opening.WITHIN_REASONING)
    return Phase.REASONING if reasoning else Phase.CONTENT


def _first_word(reasoning: ReasoningFormat | None, calls: CallFormat | None) -> str:
    """Text that, first in the output, opens reasoning or the answer."""
    if reasoning:
        return reasoning.label and reasoning.label + "\n"
    first = calls.answer[0] if calls else Slot.BODY
    return first if isinstance(first, str) and not is_marker(first) else ""

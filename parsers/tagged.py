"""The state machine of every family but Harmony: tagged reasoning, then content and call blocks."""

from itertools import groupby

from parsers.blocks import Block, Tools
from parsers.calls import read_block
from parsers.cursor import Control, Reads, shown
from parsers.events import Call, Content, Event, Opening, Phase, Reasoning
from parsers.fields import Field
from parsers.machine import Machine
from parsers.syntax import CallFormat, ReasoningFormat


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
        self._calls = calls = calls if tools else None
        self._deltas = deltas
        self._tools = tools
        self._phase = _first_phase(opening) if reasoning else Phase.CONTENT
        fresh = opening not in (Opening.WITHIN_REASONING, Opening.WITHIN_CONTENT)
        self._may_open = fresh  # only white space so far, so reasoning may still be opened
        self._bare = calls.bare if calls and opening is not Opening.WITHIN_CONTENT else ""
        self._reasoning = Field(
            lambda text: self.events.append(Reasoning(text)), trim_start=fresh, hold_end=True
        )
        self._content = Field(
            lambda text: self.events.append(Content(text)),
            trim_start=reasoning is not None and opening is not Opening.WITHIN_CONTENT,
            hold_end=calls is not None,
        )
        self._label: str | None = None  # what follows the open marker, while it may be the label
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
        for index, character in enumerate(text):
            if self._open:
                self._open[0].units += text[index:]
                self._resume()
                return
            if self._label is not None:
                self._read_label(character)
            elif self._bare and self._phase is not Phase.REASONING:
                self._outside(character)
            else:
                self._write(text[index:])
                return

    def marker(self, marker: str) -> None:
        self._end_label()
        if self._tags and self._phase is Phase.REASONING and marker == self._tags.close:
            self._end_block(cut=False)
            self._phase = Phase.CONTENT
            self._may_open = False
        elif self._open:
            self._open[0].units.append(marker)
            self._resume()
        else:
            self._outside(marker)

    def finish(self, *, cut: bool) -> None:
        if not cut:
            self._end_label()
        self._end_block(cut=cut)
        if cut:
            self._demote_drafts()
        elif self._drafts or self._phase is Phase.REASONING:
            self.malformed += 1
        self.events += self._drafts
        self._drafts = []
        self._content.flush()
        self._phase = Phase.DONE

    def _outside(self, unit: str) -> None:
        """Take a character or a marker that is in no call block."""
        calls, tags = self._calls, self._tags
        bare = unit == self._bare and self._phase is not Phase.REASONING
        if calls and (bare or unit in calls.opens):
            if self._phase is not Phase.REASONING:
                self._begin_content()
            self._may_open = False
            block = Block(self._tools, deltas=self._deltas and self._phase is Phase.CONTENT)
            block.units.append(unit)
            block.tentative = bare
            self._open = block, read_block(block, calls)
            self._resume()
        elif tags and unit == tags.open and (self._may_open or type(unit) is Control):
            self._label = "" if tags.label else None
            if self._may_open:
                self._phase = Phase.REASONING
            else:
                self.malformed += 1
        elif type(unit) is not Control:
            self._write(unit)

    def _read_label(self, character: str) -> None:
        label, read = self._tags.label if self._tags else "", f"{self._label}{character}"
        if label.startswith(read):
            self._label = read
        elif self._label == label and character.isspace():
            self._label = None
        else:
            self._label = None
            self._write(read)

    def _end_label(self) -> None:
        read, self._label = self._label, None
        if read and self._tags and read != self._tags.label:
            self._write(read)

    def _write(self, text: str) -> None:
        if not text:
            return
        blank = text.isspace()
        self._may_open &= blank
        if self._phase is not Phase.REASONING:
            if not blank:
                self._begin_content()
            self._content.write(text)
        elif blank and self._drafts:
            self._draft_text.append(text)
        else:
            self._demote_drafts()
            self._reasoning.write(text)

    def _begin_content(self) -> None:
        self._demote_drafts()
        self._phase = Phase.CONTENT
        self._bare = ""

    def _demote_drafts(self) -> None:
        if self._drafts:
            self._reasoning.write("".join(self._draft_text))
            self._drafts, self._draft_text = [], []

    def _resume(self) -> None:
        """Let the open block's reader go on. What it leaves when it ends is read anew."""
        assert self._open
        block, reader = self._open
        if next(reader, block) is None:
            if block.deltas and block.events:
                self._hand_on(block)
            return
        if block.deltas:
            block.deltas.end(None)
        self._settle(block, shown(block.units[block.accepted : block.position]))
        for is_text, run in groupby(block.units[block.position :], lambda unit: len(unit) == 1):
            for unit in ["".join(run)] if is_text else run:
                (self.text if is_text else self.marker)(unit)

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
            self._write(rest)
        elif block.events and not block.since(block.accepted).strip():
            self._drafts += block.events
            self._draft_text.append(block.since(0))
        else:
            self._write(block.since(0))

    def _hand_on(self, block: Block) -> None:
        if Call in map(type, block.events):
            self._content.trim()
        self.events += block.events
        block.events.clear()


def _first_phase(opening: Opening) -> Phase:
    if opening is Opening.TURN:
        return Phase.FRAMING
    reasoning = opening in (Opening.REASONING, Opening.WITHIN_REASONING)
    return Phase.REASONING if reasoning else Phase.CONTENT

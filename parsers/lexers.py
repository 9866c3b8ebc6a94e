"""The two lexers. Each tells markers from ordinary bytes; all that follows is shared."""

import codecs
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from parsers.blocks import Tools
from parsers.cursor import Control
from parsers.events import Event, Header, Opening, Phase, merge
from parsers.formats import Format
from parsers.scanner import Scanner


class Vocabulary(Protocol):
    @property
    def pieces(self) -> Sequence[bytes]:
        """Each token's bytes, by id."""

    @property
    def markers(self) -> Mapping[str, int]:
        """Every added token, special or not, by its text."""

    @property
    def control(self) -> Collection[int]:
        """The added tokens that are special: never text."""


class Parser:
    """One reply's parser, less the `feed` that `TokenParser` and `TextParser` add."""

    def __init__(
        self,
        format: Format,
        tools: Tools | None,
        opening: Opening,
        vocabulary: Vocabulary | None,
        stops: Collection[str],
        deltas: bool = False,
    ) -> None:
        self._machine = format.machine(tools or {}, opening, deltas=deltas)
        self._stops = {*format.stop_markers, *stops}
        own = format.markers | format.spelled
        control = set(format.control)
        tokenless = set(format.spelled - format.markers)
        if vocabulary is not None:
            added, special = vocabulary.markers, vocabulary.control
            self._stops &= added.keys()
            control.update(text for text, token in added.items() if token in special)
            tokenless = {marker for marker in own if marker not in added}
        self._markers = {marker: Control(marker) if marker in control else marker for marker in own}
        self._tokens = frozenset((own | control | self._stops) - tokenless)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._ordinary = Scanner(format.spelled | tokenless, self._on_text, self._on_spelled)

    @property
    def phase(self) -> Phase:
        """What the next text would be part of."""
        return self._machine.phase

    @property
    def header(self) -> Header | None:
        """The Harmony header being written, or that of the open message."""
        return self._machine.header

    @property
    def call_in_reasoning(self) -> bool:
        """Whether the output so far ends in a call block, whole or not, that is in reasoning."""
        return self._machine.call_in_reasoning

    @property
    def malformed(self) -> int:
        """How often the output broke its format and was read leniently."""
        return self._machine.malformed + self._machine.repairs

    @property
    def repairs(self) -> int:
        """How many of those times were slips in calls, which were repaired."""
        return self._machine.repairs

    def finish(self, cut: bool = False) -> list[Event]:
        """Flush what is held back. `cut` says that the model did not stop of its own accord."""
        self._flush()
        if self.phase is not Phase.DONE:
            self._machine.finish(cut=cut)
        return self._take()

    def _on_token(self, marker: str) -> None:
        self._flush()
        if self.phase is Phase.DONE:
            return
        if marker in self._stops:
            self._machine.finish(cut=False)
        elif marker in self._markers:
            self._machine.marker(self._markers[marker])

    def _on_spelled(self, marker: str) -> None:
        self._on_text(b"", final=True)
        if self.phase is not Phase.DONE:
            self._machine.marker(marker)  # never a Control: where it means nothing, it is text

    def _on_text(self, data: bytes, *, final: bool = False) -> None:
        text = self._decoder.decode(data, final)
        if text and self.phase is not Phase.DONE:
            self._machine.text(text)

    def _flush(self) -> None:
        self._ordinary.flush()
        self._on_text(b"", final=True)

    def _take(self) -> list[Event]:
        pending = self._machine.events
        events = merge(pending) if len(pending) > 1 else pending.copy()
        pending.clear()
        return events


class TokenParser(Parser):
    """Parses token ids."""

    def __init__(
        self,
        format: Format,
        tools: Tools | None = None,
        opening: Opening = Opening.TURN,
        *,
        vocabulary: Vocabulary,
        stops: Collection[str] = (),
        deltas: bool = False,
    ) -> None:
        super().__init__(format, tools, opening, vocabulary, stops, deltas)
        self._pieces = vocabulary.pieces
        added = vocabulary.markers
        self._by_id = {added[marker]: marker for marker in self._tokens}

    def feed(self, token: int) -> list[Event]:
        """Take one token. An id that the vocabulary lacks gives nothing."""
        if token in self._by_id:
            self._on_token(self._by_id[token])
        elif 0 <= token < len(self._pieces):
            self._ordinary.feed(self._pieces[token])
        return self._take()


class TextParser(Parser):
    """Parses text, split anywhere. Without a vocabulary, each marker is taken to have a token."""

    def __init__(
        self,
        format: Format,
        tools: Tools | None = None,
        opening: Opening = Opening.TURN,
        *,
        vocabulary: Vocabulary | None = None,
        stops: Collection[str] = (),
        deltas: bool = False,
    ) -> None:
        super().__init__(format, tools, opening, vocabulary, stops, deltas)
        self._unflagged = Scanner(self._tokens, self._ordinary.feed, self._on_token)

    def feed(self, piece: str | bytes, ordinary: bool = False) -> list[Event]:
        """Take a piece. `ordinary` says that it came from ordinary tokens, so it is no marker."""
        data = piece.encode(errors="surrogatepass") if isinstance(piece, str) else piece
        if not ordinary:
            self._unflagged.feed(data)
        elif data:
            self._unflagged.flush()
            self._ordinary.feed(data)
        return self._take()

    def finish(self, cut: bool = False) -> list[Event]:
        self._unflagged.flush()
        return super().finish(cut)

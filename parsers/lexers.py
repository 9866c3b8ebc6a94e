"""The two lexers. Each tells markers from ordinary bytes; all that follows is shared."""

import codecs
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from parsers.blocks import Tools
from parsers.cursor import Control
from parsers.events import Event, Header, Opening, Phase, merge
from parsers.formats import Format
from parsers.scanner import Scanner
from parsers.syntax import split_marker

_SURROGATES = 0xD800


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
        # How each marker looks in decoded text. There, a token that is only a part of one stands
        # as a surrogate, which decoding never gives.
        self._spellings = {marker: marker for marker in format.spelled | tokenless}
        self._parts: dict[str, str] = {}
        if vocabulary is not None:
            self._spell_with_tokens(tokenless, vocabulary.markers, control, format.spelled)
        self._tokens = frozenset((own | control | self._stops) - tokenless | self._parts.keys())
        self._undecoded = b""
        self._ordinary = Scanner(frozenset(self._spellings), self._machine.text, self._on_spelled)

    def _spell_with_tokens(
        self, markers: set[str], added: Collection[str], control: set[str], spelled: Collection[str]
    ) -> None:
        """Find the markers that are several tokens, such as `<|open|>think<|sep|>`."""
        for marker in sorted(markers):
            parts = split_marker(marker, added)
            if not (tokens := parts[1::2]):
                continue
            for token in tokens:
                sign = self._parts.setdefault(token, chr(_SURROGATES + len(self._parts)))
                self._spellings[sign] = Control(token) if token in control else token
            parts[1::2] = [self._parts[token] for token in tokens]
            if marker not in spelled:
                del self._spellings[marker]
            hidden = marker in control or not control.isdisjoint(tokens)
            self._spellings["".join(parts)] = Control(marker) if hidden else marker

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
        if cut and self._ordinary.held[:1] in self._parts.values():
            self._ordinary.held = ""  # half a marker
        self._flush()
        if not self._machine.done:
            self._machine.finish(cut=cut)
        return self._take()

    def _on_token(self, token: str) -> None:
        if token in self._parts and token not in self._stops:
            self._on_bytes(b"", final=True)
            self._ordinary.feed(self._parts[token])
            return
        self._flush()
        if self._machine.done:
            return
        if token in self._stops:
            self._machine.finish(cut=False)
        elif token in self._markers:
            self._machine.marker(self._markers[token])

    def _on_spelled(self, spelling: str) -> None:
        marker = self._spellings[spelling]
        if self._machine.done:
            return
        if marker in self._markers:
            self._machine.marker(marker)
        elif type(marker) is not Control:
            self._machine.text(marker)

    def _on_bytes(self, data: bytes, *, final: bool = False) -> None:
        data = self._undecoded + data
        text, used = codecs.utf_8_decode(data, "replace", final)
        self._undecoded = data[used:]
        self._ordinary.feed(text)

    def _flush(self) -> None:
        if self._undecoded:
            self._on_bytes(b"", final=True)
        self._ordinary.flush()

    def _take(self) -> list[Event]:
        if not (pending := self._machine.events):
            return []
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
            self._on_bytes(self._pieces[token])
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
        # Tokens are found among the bytes, each of which is one character in Latin-1.
        by_bytes = {token.encode().decode("latin-1"): token for token in self._tokens if token}
        self._unflagged = Scanner(
            frozenset(by_bytes),
            lambda text: self._on_bytes(text.encode("latin-1")),
            lambda text: self._on_token(by_bytes[text]),
        )

    def feed(self, piece: str | bytes, ordinary: bool = False) -> list[Event]:
        """Take a piece. `ordinary` says that it came from ordinary tokens, so it is no marker."""
        data = piece.encode(errors="surrogatepass") if isinstance(piece, str) else piece
        if not ordinary:
            self._unflagged.feed(data.decode("latin-1"))
        elif data:
            if self._unflagged.held:
                self._unflagged.flush()
            self._on_bytes(data)
        return self._take()

    def finish(self, cut: bool = False) -> list[Event]:
        self._unflagged.flush()
        return super().finish(cut)

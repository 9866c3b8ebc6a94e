"""What all requests share of one loaded model."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property

from parsers import Event, Format, Opening, Parser, TextParser, TokenParser
from runner.engines.interface import Engine
from runner.generation.grammar.compiler import Compiler
from runner.models.profile import Profile
from runner.prompts.infill import InfillRenderer


class LoadedModel:
    def __init__(self, engine: Engine, profile: Profile) -> None:
        self.profile = profile
        self.tokenizer = engine.tokenizer
        self.context = engine.context
        self.vision = engine.vision
        self.format = Format(profile.reasoning_format, profile.call_format)
        markers = self.tokenizer.markers
        stops = dict.fromkeys((*profile.stop_markers, *self.format.stop_markers))
        self._stops = [markers[text] for text in stops if text in markers]
        self.stop_tokens = frozenset(self._stops)
        self.infill = InfillRenderer(self.tokenizer)
        self.marker_ids = frozenset(markers.values())
        self._lexing = engine.lexing
        self._pieces = self.tokenizer.pieces

    @cached_property
    def compiler(self) -> Compiler:
        return Compiler(self.tokenizer, self._stops)

    def piece(self, token: int) -> bytes:
        return self._pieces[token] if token < len(self._pieces) else b""

    def decode(self, tokens: Iterable[int]) -> bytes:
        return b"".join(map(self.piece, tokens))

    def parser(
        self, format: Format, tools: Mapping[str, object], opening: Opening, deltas: bool
    ) -> tuple[Parser, Callable[[int], list[Event]]]:
        """A parser with the engine's lexer, and the function that feeds it a token."""
        if self._lexing == "tokens":
            by_id = TokenParser(format, tools, opening, vocabulary=self.tokenizer, deltas=deltas)
            return by_id, by_id.feed
        by_text = TextParser(format, tools, opening, vocabulary=self.tokenizer, deltas=deltas)
        feed, piece, markers = by_text.feed, self.piece, self.marker_ids
        return by_text, lambda token: feed(piece(token), token not in markers)

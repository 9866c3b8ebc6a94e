"""Chooses how a model's prompts are written, and tokenizes them."""

import re
from collections.abc import Iterator

from runner.engines.tokenizer import Span, Tokenizer
from runner.errors import InvalidRequest
from runner.models.profile import Profile
from runner.prompts.harmony.writer import write_harmony
from runner.prompts.prompt import Prompt
from runner.prompts.reading import read_conversation
from runner.prompts.template.writer import TemplateWriter
from tutti_proto.generation_pb2 import Request

# JSON escapes in schemas and arguments can give these, and no tokenizer takes them.
SURROGATE = re.compile("[\ud800-\udfff]")


class Renderer:
    """Safe to use from any thread."""

    def __init__(self, profile: Profile, tokenizer: Tokenizer) -> None:
        self._profile = profile
        self._tokenizer = tokenizer
        self._write = (
            write_harmony
            if profile.renderer == "harmony"
            else TemplateWriter(profile, tokenizer).write
        )

    def render(self, request: Request) -> Prompt:
        try:
            draft = self._write(read_conversation(request, self._profile))
        except RecursionError:
            raise InvalidRequest(
                "A schema, or a call's arguments, nests too deeply. Flatten it.", "tools"
            ) from None
        spans = [Span(SURROGATE.sub("\ufffd", text), literal) for text, literal in draft.spans]
        tokens = self._tokenizer.encode(spans)
        # Tokens never merge across a marker, so a checkpoint moves back to the end of one.
        ends = [end for end in self._marker_ends(spans, tokens) if end[1] < len(tokens)]
        checkpoints = {
            max((count for offset, count in ends if offset <= branch), default=0)
            for branch in draft.branches
        }
        text = "".join(span.text for span in spans)
        return Prompt(text, tokens, draft.opening, tuple(sorted(checkpoints - {0})))

    def _marker_ends(self, spans: list[Span], tokens: list[int]) -> Iterator[tuple[int, int]]:
        """Where each marker ends, in characters and in tokens."""
        offset = count = 0
        for text, literal in spans:
            offset += len(text)
            if not literal and text in self._tokenizer.markers:
                count = tokens.index(self._tokenizer.markers[text], count) + 1
                yield offset, count

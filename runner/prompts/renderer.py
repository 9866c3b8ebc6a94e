"""Chooses how a model's prompts are rendered, and tokenizes them."""

import re
from collections.abc import Iterator

from runner.engines.tokenizer import Span, Tokenizer
from runner.errors import InvalidRequest
from runner.models.profile import Profile
from runner.prompts.harmony.renderer import render_harmony
from runner.prompts.preprocess import preprocess
from runner.prompts.prompt import Prompt
from runner.prompts.template.renderer import TemplateRenderer
from tutti_proto.generation_pb2 import Request

# JSON escapes in schemas and arguments can give these, and no tokenizer takes them.
SURROGATE = re.compile("[\ud800-\udfff]")


class Renderer:
    """Safe to use from any thread."""

    def __init__(self, profile: Profile, tokenizer: Tokenizer) -> None:
        self._profile = profile
        self._tokenizer = tokenizer
        self._render = (
            render_harmony
            if profile.renderer == "harmony"
            else TemplateRenderer(profile, tokenizer).render
        )

    def render(self, request: Request) -> Prompt:
        try:
            rendered = self._render(preprocess(request, self._profile))
        except RecursionError:
            raise InvalidRequest(
                "A schema, or a call's arguments, nests too deeply. Flatten it.", "tools"
            ) from None
        spans = [Span(SURROGATE.sub("\ufffd", text), literal) for text, literal in rendered.spans]
        tokens = self._tokenizer.encode(spans)
        # Tokens never merge across a marker, so a checkpoint moves back to the end of one.
        ends = [end for end in self._marker_ends(spans, tokens) if end[1] < len(tokens)]
        checkpoints = {
            max((count for offset, count in ends if offset <= wanted), default=0)
            for wanted in rendered.checkpoints
        }
        text = "".join(span.text for span in spans)
        return Prompt(text, tokens, rendered.opening, tuple(sorted(checkpoints - {0})))

    def _marker_ends(self, spans: list[Span], tokens: list[int]) -> Iterator[tuple[int, int]]:
        """Where each marker ends, in characters and in tokens."""
        offset = count = 0
        for text, literal in spans:
            offset += len(text)
            if not literal and text in self._tokenizer.markers:
                count = tokens.index(self._tokenizer.markers[text], count) + 1
                yield offset, count

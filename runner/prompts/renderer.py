"""Chooses how a model's prompts are rendered, and tokenizes them."""

import re
from collections.abc import Callable, Iterator

from runner.engines.tokenizer import Span, Tokenizer
from runner.errors import InvalidRequest, PromptTooLong
from runner.models.profile import Profile
from runner.prompts.conversation import Conversation
from runner.prompts.harmony.renderer import render_harmony
from runner.prompts.limits import MAX_RENDER_TOKENS, PromptLimits, TokenBound
from runner.prompts.preprocess import preprocess
from runner.prompts.prompt import Prompt, PromptText
from runner.prompts.template.renderer import TemplateRenderer
from tutti_proto.generation_pb2 import TASK_RENDER, Request

# JSON escapes in schemas and arguments can give these, and no tokenizer takes them.
SURROGATE = re.compile("[\ud800-\udfff]")


class Renderer:
    """Safe to use from any thread."""

    def __init__(
        self, profile: Profile, tokenizer: Tokenizer, context: int = MAX_RENDER_TOKENS
    ) -> None:
        self._profile = profile
        self._tokenizer = tokenizer
        self._context = context
        self._bound = TokenBound(tokenizer.pieces)
        self._render: Callable[[Conversation, PromptLimits], PromptText] = render_harmony
        if profile.renderer != "harmony":
            self._render = TemplateRenderer(profile.template, profile, tokenizer).render
        self._render_with_tools = self._render
        if profile.renderer != "harmony" and (source := profile.tool_template):
            self._render_with_tools = TemplateRenderer(source, profile, tokenizer).render

    def limit(self, request: Request) -> PromptLimits:
        tokens = max(self._context, MAX_RENDER_TOKENS if request.task == TASK_RENDER else 0)
        # A template writes a header for each message, however short.
        size = request.ByteSize() + 32 * len(request.chat.messages)
        return PromptLimits(self._bound, tokens, size)

    def render(self, request: Request) -> Prompt:
        limits = self.limit(request)
        try:
            conversation = preprocess(request, self._profile, limits)
            render = self._render_with_tools if conversation.tools else self._render
            rendered = render(conversation, limits)
        except RecursionError:
            raise InvalidRequest(
                "A schema, or a call's arguments, nests too deeply. Flatten it.", "tools"
            ) from None
        limits.check(span.text for span in rendered.spans)
        spans = [Span(SURROGATE.sub("\ufffd", text), literal) for text, literal in rendered.spans]
        tokens = self._tokenizer.encode(spans)
        if len(tokens) > limits.tokens:
            raise PromptTooLong(len(tokens), limits.tokens)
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

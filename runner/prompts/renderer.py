"""Chooses how a model's prompts are rendered, and tokenizes them."""

import secrets
from collections.abc import Callable
from dataclasses import replace

from runner.engines.tokenizer import Span, Tokenizer
from runner.errors import InvalidRequest
from runner.models.profile import Profile
from runner.prompts.conversation import Conversation, Turn
from runner.prompts.harmony.renderer import render_harmony
from runner.prompts.images import ImageLoader, ImagePlaceholders, refuse_image
from runner.prompts.limits import MAX_RENDER_TOKENS, PromptLimits, TokenBound
from runner.prompts.preprocess import preprocess
from runner.prompts.prompt import Prompt, PromptBuilder, PromptText
from runner.prompts.template.renderer import TemplateRenderer
from runner.prompts.template.turns import show_response_format
from tutti_proto.generation_pb2 import ROLE_SYSTEM, TASK_RENDER, Request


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

    def render(
        self, request: Request, load_image: ImageLoader = refuse_image, system: str = ""
    ) -> Prompt:
        """`system` is for a chat that has no system message."""
        limits, images, chat = self.limit(request), ImagePlaceholders(), request.chat
        earlier = []
        if chat.context:
            # A turn stands for the context, so that the template writes what goes after one.
            earlier = [Turn("user", "Hi"), Turn("assistant", f"{secrets.randbelow(10**24):024}")]
        elif system and all(message.role != ROLE_SYSTEM for message in chat.messages):
            earlier = [Turn("system", system)]
        try:
            conversation = preprocess(request, self._profile, limits, images, earlier)
            if chat.context and (wanted := conversation.response_format):
                # The schema's usual place is at the start, which the context replaces.
                own = show_response_format(list(conversation.turns[len(earlier) :]), wanted)
                conversation = replace(conversation, turns=(*earlier, *own), response_format=None)
            render = self._render_with_tools if conversation.tools else self._render
            rendered = render(conversation, limits)
        except RecursionError:
            raise InvalidRequest(
                "A schema, or a call's arguments, nests too deeply. Flatten it.", "tools"
            ) from None
        limits.check(span.text for span in rendered.spans)
        builder, offset = PromptBuilder(self._tokenizer, limits.tokens), 0
        spans = rendered.spans
        if chat.context:
            builder.add_tokens(list(chat.context))
            spans = self._after(spans, earlier[-1].content, chat.context[-1])
            offset = sum(len(s.text) for s in rendered.spans) - sum(len(s.text) for s in spans)
        for span, image in images.split(spans):
            offset += len(span.text)
            if image is None:
                builder.add_text(span, offset)
            elif isinstance(loaded := load_image(image), str):
                builder.add_text(Span(loaded, literal=True), offset)
            else:
                builder.add_image(*loaded)
        return builder.finish(rendered)

    def _after(self, spans: list[Span], answer: str, last_token: int) -> list[Span]:
        """What follows an answer, less the end of its turn if `last_token` is that already."""
        place = next((i for i, span in enumerate(spans) if answer in span.text), None)
        if place is None:  # the template shows only the latest message
            return spans
        rest, later = spans[place].text.rpartition(answer)[2], spans[place + 1 :]
        ends = later and not later[0].literal and not rest.strip()
        if ends and last_token in self._tokenizer.control:
            return later[1:]
        return [Span(rest, literal=True), *later]

"""Anthropic's Messages API."""

from msgspec import Struct
from starlette.responses import Response

from coordinator.api.anthropic.reply import AnthropicMessage, MessageWriter
from coordinator.api.anthropic.request import (
    CountRequest,
    MessageRequest,
    left_out,
    message_request,
)
from coordinator.api.context import RequestContext
from coordinator.api.endpoint import APIRouter
from coordinator.api.wire import SSE

router = APIRouter(
    response_format="output_config.format",
    stop="stop_sequences",
    reasoning_effort="output_config.effort",
)


class TokenCount(Struct):
    input_tokens: int


@router.add("POST", "/v1/messages", AnthropicMessage, SSE)
async def create_message(ctx: RequestContext, body: MessageRequest) -> Response:
    """Answer a conversation, in Anthropic's dialect."""
    model = ctx.model(body.model)
    request = await ctx.translate(model, message_request, body, model, body.max_tokens)
    request.call_pieces = bool(body.stream)
    ctx.warnings += await ctx.offload(left_out, body)
    shows_thinking = body.thinking is None or body.thinking.on
    writer = MessageWriter(
        model.name, body.max_tokens, shows_thinking, ctx.services.settings.keep_alive
    )
    return ctx.generate(model, [request], writer, body.stream)


@router.add("POST", "/v1/messages/count_tokens")
async def count_tokens(ctx: RequestContext, body: CountRequest) -> TokenCount:
    """Count the tokens in the prompt that a Messages request gives the model."""
    model = ctx.model(body.model)
    rendered = await ctx.render(model, await ctx.translate(model, message_request, body, model))
    return TokenCount(len(rendered.tokens))

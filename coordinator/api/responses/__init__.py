"""OpenAI's Responses API."""

from typing import Literal

from msgspec import Struct
from starlette.responses import Response

from coordinator.api.context import RequestContext
from coordinator.api.endpoint import APIRouter
from coordinator.api.responses.generation import ResponseGenerator
from coordinator.api.responses.prepared import PreparedRequest
from coordinator.api.responses.request import ResponseRequest
from coordinator.api.responses.response import ResponseObject
from coordinator.api.wire import SSE

router = APIRouter(
    messages="input",
    max_tokens="max_output_tokens",
    response_format="text.format",
    reasoning_effort="reasoning.effort",
)


class InputTokenCount(Struct, kw_only=True):
    object: Literal["response.input_tokens"] = "response.input_tokens"
    input_tokens: int


@router.add("POST", "/v1/responses", ResponseObject, SSE)
async def create_response(ctx: RequestContext, body: ResponseRequest) -> Response:
    """Answer a conversation, in the Responses dialect."""
    generator = await ctx.offload(ResponseGenerator, ctx, await PreparedRequest.of(ctx, body))
    return ctx.respond([generator], generator.writer, body.stream)


@router.add("POST", "/v1/responses/input_tokens")
async def count_input_tokens(ctx: RequestContext, body: ResponseRequest) -> InputTokenCount:
    """Count the tokens in the prompt that a Responses request gives the model."""
    prepared = await PreparedRequest.of(ctx, body)
    rendered = await ctx.render(
        prepared.model, await ctx.translate(prepared.model, prepared.request)
    )
    return InputTokenCount(input_tokens=len(rendered.tokens))

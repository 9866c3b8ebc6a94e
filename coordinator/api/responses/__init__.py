"""OpenAI's Responses API."""

from typing import Literal

from msgspec import Struct, UnsetType
from msgspec.structs import replace
from starlette.responses import Response

from coordinator.api.context import RequestContext
from coordinator.api.endpoint import APIRouter
from coordinator.api.errors import invalid, required
from coordinator.api.responses.background import background_runs
from coordinator.api.responses.generation import ResponseGenerator
from coordinator.api.responses.items import Item
from coordinator.api.responses.prepared import PreparedRequest
from coordinator.api.responses.request import ResponseRequest
from coordinator.api.responses.response import ResponseObject, ResponseUsage
from coordinator.api.wire import SSE
from coordinator.api.writer import ServingStats

router = APIRouter(
    messages="input",
    max_tokens="max_output_tokens",
    response_format="text.format",
    reasoning_effort="reasoning.effort",
)


class InputTokenCount(Struct, kw_only=True):
    object: Literal["response.input_tokens"] = "response.input_tokens"
    input_tokens: int


class CompactedResponse(Struct, kw_only=True):
    id: str
    object: Literal["response.compaction"] = "response.compaction"
    created_at: int
    output: list[Item]
    usage: ResponseUsage | None
    tutti: ServingStats | UnsetType


@router.add("POST", "/v1/responses", ResponseObject, SSE)
async def create_response(ctx: RequestContext, body: ResponseRequest) -> Response:
    """Answer a conversation, in the Responses dialect."""
    if body.background and body.store is False:
        raise invalid("store", "a background response must be stored. Remove `store: false`.")
    prepared = await PreparedRequest.of(ctx, body)
    generator = await ctx.offload(ResponseGenerator, ctx, prepared)
    if not body.background:
        return ctx.respond([generator], generator.writer, body.stream)
    runs, response_id = background_runs(ctx.services), prepared.ids.response
    queued = await runs.start(ctx, response_id, generator)
    if body.stream:
        return await runs.stream(ctx, response_id, 0)
    return Response(queued, media_type="application/json")


@router.add("POST", "/v1/responses/compact", CompactedResponse)
async def compact_response(ctx: RequestContext, body: ResponseRequest) -> Response:
    """Shorten a conversation to its latest messages and a summary, to be sent back as input."""
    required(body.model, "model")
    body = replace(body, store=False, stream=False, background=False)
    prepared = await PreparedRequest.of(ctx, body, compacts=True)

    def compacted(response: ResponseObject) -> CompactedResponse:
        return CompactedResponse(
            id=response.id,
            created_at=response.created_at,
            output=[*prepared.history.items, *response.output],
            usage=response.usage,
            tutti=response.tutti,
        )

    generator = await ctx.offload(ResponseGenerator, ctx, prepared, compacted)
    return ctx.respond([generator], generator.writer, stream=False)


@router.add("POST", "/v1/responses/input_tokens")
async def count_input_tokens(ctx: RequestContext, body: ResponseRequest) -> InputTokenCount:
    """Count the tokens in the prompt that a Responses request gives the model."""
    prepared = await PreparedRequest.of(ctx, body)
    rendered = await ctx.render(
        prepared.model, await ctx.translate(prepared.model, prepared.request)
    )
    return InputTokenCount(input_tokens=len(rendered.tokens))

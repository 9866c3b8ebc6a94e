"""Reading and deleting stored responses."""

import asyncio
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from coordinator.api.context import RequestContext
from coordinator.api.endpoint import APIRouter
from coordinator.api.errors import invalid, unsupported
from coordinator.api.responses.items import Item
from coordinator.api.responses.response import ResponseObject
from coordinator.api.responses.storage import response_store
from coordinator.api.responses.storage.record import Record
from coordinator.api.validation import validate
from coordinator.errors import ApiError

router = APIRouter()
_PATH = "/v1/responses/{response_id}"


class DeletedResponse(Struct, kw_only=True):
    id: str
    object: Literal["response"] = "response"
    deleted: bool = True


class PageQuery(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


class ItemPage(Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[Item]
    first_id: str
    last_id: str
    has_more: bool


@router.add("GET", _PATH, ResponseObject)
async def get_response(ctx: RequestContext) -> msgspec.Raw:
    """Get a stored response."""
    if ctx.http.query_params.get("stream", "").lower() == "true":
        raise unsupported("stream", "streaming a stored response")
    return (await _record(ctx)).response


@router.add("DELETE", _PATH)
async def delete_response(ctx: RequestContext) -> DeletedResponse:
    """Delete a stored response."""
    store, response_id = response_store(ctx.services), ctx.http.path_params["response_id"]
    if not await store.delete(ctx.caller, response_id):
        raise _not_found(ctx)
    return DeletedResponse(id=response_id)


@router.add("GET", f"{_PATH}/input_items")
async def list_input_items(ctx: RequestContext) -> ItemPage:
    """List the items that a stored response answered, a page at a time."""
    given: dict[str, object] = dict(ctx.http.query_params)
    if (limit := str(given.get("limit"))).isdecimal():
        given["limit"] = int(limit[:9])
    query = validate(given, PageQuery)
    record = await _record(ctx)
    items = (await asyncio.to_thread(record.input_items))[:: 1 if query.order == "asc" else -1]
    if query.after:
        places = {item.id: place for place, item in enumerate(items)}
        if query.after not in places:
            raise invalid("after", f"{query.after!r:.80} is not an input item of this response.")
        items = items[places[query.after] + 1 :]
    page = items[: query.limit]
    first, last = (page[0].id, page[-1].id) if page else ("", "")
    return ItemPage(data=page, first_id=first, last_id=last, has_more=len(items) > len(page))


async def _record(ctx: RequestContext) -> Record:
    store = response_store(ctx.services)
    record = await store.get(ctx.caller, ctx.http.path_params["response_id"])
    if record is None:
        raise _not_found(ctx)
    return record


def _not_found(ctx: RequestContext) -> ApiError:
    message = response_store(ctx.services).not_found(ctx.http.path_params["response_id"])
    return ApiError(404, message, field="response_id", code="response_not_found")

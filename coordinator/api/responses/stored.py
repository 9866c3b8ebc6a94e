"""Reading, cancelling and deleting stored responses."""

import asyncio
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct
from starlette.responses import Response

from coordinator.api.context import RequestContext
from coordinator.api.endpoint import APIRouter
from coordinator.api.errors import invalid
from coordinator.api.responses.background import background_runs
from coordinator.api.responses.items import Item
from coordinator.api.responses.response import ResponseObject, upgraded
from coordinator.api.responses.storage import response_store
from coordinator.api.validation import validate
from coordinator.api.wire import SSE

T = TypeVar("T")

router = APIRouter()
_PATH = "/v1/responses/{response_id}"


class DeletedResponse(Struct, kw_only=True):
    id: str
    object: Literal["response"] = "response"
    deleted: bool = True


class StreamQuery(Struct):
    starting_after: Annotated[int, Meta(ge=-1)] = -1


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


class _Mode(Struct):
    background: bool


@router.add("GET", _PATH, ResponseObject, SSE)
async def get_response(ctx: RequestContext) -> Response | msgspec.Raw:
    """Get a stored response, or with `stream=true` a background response's events."""
    runs, response_id = background_runs(ctx.services), ctx.http.path_params["response_id"]
    record = await runs.current(ctx.caller, response_id)
    if ctx.http.query_params.get("stream", "").lower() != "true":
        return await asyncio.to_thread(upgraded, record.response)
    if not record.events:
        raise invalid("stream", "only a response made with `background` and `stream` has events.")
    after = _query(ctx, StreamQuery, "starting_after").starting_after
    return await runs.stream(ctx, response_id, after + 1)


@router.add("POST", f"{_PATH}/cancel", ResponseObject)
async def cancel_response(ctx: RequestContext) -> msgspec.Raw:
    """Cancel a background response. One that has ended stays as it is."""
    runs, response_id = background_runs(ctx.services), ctx.http.path_params["response_id"]
    await runs.cancel(ctx.caller, response_id)
    record = await runs.current(ctx.caller, response_id)
    if not msgspec.json.decode(record.response, type=_Mode).background:
        raise invalid("response_id", "only a response made with `background` can be cancelled.")
    return record.response


@router.add("DELETE", _PATH)
async def delete_response(ctx: RequestContext) -> DeletedResponse:
    """Delete a stored response."""
    store, response_id = response_store(ctx.services), ctx.http.path_params["response_id"]
    await background_runs(ctx.services).cancel(ctx.caller, response_id)  # or its end would store it
    if not await store.delete(ctx.caller, response_id):
        raise store.missing(response_id)
    return DeletedResponse(id=response_id)


@router.add("GET", f"{_PATH}/input_items")
async def list_input_items(ctx: RequestContext) -> ItemPage:
    """List the items that a stored response answered, a page at a time."""
    query, store = _query(ctx, PageQuery, "limit"), response_store(ctx.services)
    record = await store.require(ctx.caller, ctx.http.path_params["response_id"])
    items = (await asyncio.to_thread(record.input_items))[:: 1 if query.order == "asc" else -1]
    if query.after:
        places = {item.id: place for place, item in enumerate(items)}
        if query.after not in places:
            raise invalid("after", f"{query.after!r:.80} is not an input item of this response.")
        items = items[places[query.after] + 1 :]
    page = items[: query.limit]
    first, last = (page[0].id, page[-1].id) if page else ("", "")
    return ItemPage(data=page, first_id=first, last_id=last, has_more=len(items) > len(page))


def _query(ctx: RequestContext, kind: type[T], number: str) -> T:
    """`number` names the one parameter that is not text."""
    given: dict[str, object] = dict(ctx.http.query_params)
    if (text := str(given.get(number))).removeprefix("-").isdecimal():
        given[number] = int(text[:9])
    return validate(given, kind)

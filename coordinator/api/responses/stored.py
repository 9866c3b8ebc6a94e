"""Reading and deleting stored responses."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from coordinator.api.endpoint import Endpoint
from coordinator.api.errors import invalid, unsupported
from coordinator.api.exchange import Exchange
from coordinator.api.responses.archive import archive_for
from coordinator.api.responses.archive.record import Record
from coordinator.api.responses.items import Item
from coordinator.api.responses.response import ResponseObject
from coordinator.api.validation import validate
from coordinator.errors import ApiError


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


async def get_response(exchange: Exchange) -> msgspec.Raw:
    """Get a stored response."""
    if exchange.http.query_params.get("stream", "").lower() == "true":
        raise unsupported("stream", "streaming a stored response")
    return (await _record(exchange)).response


async def delete_response(exchange: Exchange) -> DeletedResponse:
    """Delete a stored response."""
    archive, response_id = archive_for(exchange.services), exchange.http.path_params["response_id"]
    if not await archive.delete(exchange.caller, response_id):
        raise _not_found(exchange)
    return DeletedResponse(id=response_id)


async def list_input_items(exchange: Exchange) -> ItemPage:
    """List the items that a stored response answered, a page at a time."""
    given: dict[str, object] = dict(exchange.http.query_params)
    if (limit := str(given.get("limit"))).isdecimal():
        given["limit"] = int(limit[:9])
    query = validate(given, PageQuery)
    items = (await _record(exchange)).input[:: 1 if query.order == "asc" else -1]
    if query.after:
        places = {item.id: place for place, item in enumerate(items)}
        if query.after not in places:
            raise invalid("after", f"{query.after!r:.80} is not an input item of this response.")
        items = items[places[query.after] + 1 :]
    page = items[: query.limit]
    first, last = (page[0].id, page[-1].id) if page else ("", "")
    return ItemPage(data=page, first_id=first, last_id=last, has_more=len(items) > len(page))


async def _record(exchange: Exchange) -> Record:
    archive = archive_for(exchange.services)
    record = await archive.get(exchange.caller, exchange.http.path_params["response_id"])
    if record is None:
        raise _not_found(exchange)
    return record


def _not_found(exchange: Exchange) -> ApiError:
    message = archive_for(exchange.services).not_found(exchange.http.path_params["response_id"])
    return ApiError(404, message, field="response_id", code="response_not_found")


_PATH = "/v1/responses/{response_id}"
ENDPOINTS = (
    Endpoint("GET", _PATH, get_response, reply=ResponseObject),
    Endpoint("DELETE", _PATH, delete_response, reply=DeletedResponse),
    Endpoint("GET", f"{_PATH}/input_items", list_input_items, reply=ItemPage),
)

"""All that comes before a response: earlier responses, referenced items and the request's input."""

from contextlib import suppress

from msgspec import Struct

from coordinator.api.context import RequestContext
from coordinator.api.errors import invalid, required
from coordinator.api.limits import MAX_MESSAGES, MAX_STORED_BYTES_READ, ByteBudget
from coordinator.api.responses.inputs import InputItem, read_item
from coordinator.api.responses.items import Ids, Item, response_of
from coordinator.api.responses.storage import response_store
from coordinator.api.responses.storage.record import Record, WebResult
from coordinator.api.wire import encode
from coordinator.errors import ApiError

_CURE = "Send a shorter conversation as `input`."


class History(Struct):
    items: list[Item] = []
    lookups: dict[str, WebResult] = {}  # what each web_search_call gave the model, by its id


async def read_history(
    ctx: RequestContext, previous: str | None, given: list[InputItem], ids: Ids
) -> History:
    stored = _StoredItems(ctx)
    history = await stored.continue_from(previous) if previous else History()
    if (count := len(history.items) + len(given)) > MAX_MESSAGES:
        raise invalid("input", f"expected at most {MAX_MESSAGES} items in all, got {count}.")
    # The latest first: its record tends to hold all that came before.
    for index, each in reversed(list(enumerate(given))):
        if each.kind == "item_reference":
            await stored.find(required(each.id, f"input[{index}].id"))
            if each.id not in stored.items:
                problem = f"no item {each.id!r:.80} is stored for this key. Send the item itself."
                raise invalid(f"input[{index}].id", problem)
        elif each.kind == "web_search_call" and each.id:
            with suppress(ApiError):  # the request can do without what the search found
                await stored.find(each.id)
    await ctx.offload(_add_input, history, given, stored, ids)
    ctx.size += stored.used.spent
    return history


def _add_input(history: History, given: list[InputItem], stored: "_StoredItems", ids: Ids) -> None:
    taken = {item.id for item in history.items}
    for index, each in enumerate(given):
        field = f"input[{index}]"
        if each.kind == "item_reference":
            item = stored.items[each.id or ""]
            stored.used.spend(len(encode(item)), field)
        else:
            # Some clients give all items one id, and pages of them are found by id.
            own = each.id if each.id and each.id not in taken else ids.item(each.kind)
            item = read_item(each, own, field)
        if lookup := stored.lookups.get(item.id):
            stored.used.spend(len(encode(lookup)), field)
            history.lookups[item.id] = lookup
        taken.add(item.id)
        history.items.append(item)


class _StoredItems:
    """The items and search results of the stored responses that have been read so far."""

    def __init__(self, ctx: RequestContext) -> None:
        self.items: dict[str, Item] = {}
        self.lookups: dict[str, WebResult] = {}
        self.used = ByteBudget("the stored items that this request uses", _CURE)
        self._read = ByteBudget("the responses that it refers to", _CURE, MAX_STORED_BYTES_READ)
        self._ctx = ctx
        self._store = response_store(ctx.services)
        self._tried: set[str] = set()

    async def continue_from(self, response_id: str) -> History:
        field = "previous_response_id"
        record = await self._store.get(self._ctx.caller, response_id)
        if record is None:
            message = f"{field}: {self._store.not_found(response_id)}"
            raise ApiError(400, message, field=field, code="previous_response_not_found")
        if record.running:
            problem = "that background response has not finished, or was lost with its coordinator."
            raise invalid(field, f"{problem} Get it to see its status.")
        self.used.spend(record.size, field)
        return History(await self._index(record), record.lookups)

    async def find(self, item_id: str) -> None:
        response_id = response_of(item_id)
        if item_id in self.items or response_id is None or response_id in self._tried:
            return
        self._tried.add(response_id)
        self._read.spend(0, "input")  # once over the limit, read no more
        if record := await self._store.get(self._ctx.caller, response_id):
            self._read.spend(record.size, "input")
            await self._index(record)
            self.lookups |= record.lookups

    async def _index(self, record: Record) -> list[Item]:
        self._ctx.size += record.size
        items = await self._ctx.offload(record.items)
        self.items |= {item.id: item for item in items}
        return items

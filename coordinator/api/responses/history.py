"""All that comes before a response: earlier responses, referenced items and the request's input."""

from contextlib import suppress

from msgspec import Struct

from coordinator.api.errors import invalid, required
from coordinator.api.limits import MAX_MESSAGES
from coordinator.api.responses.inputs import InputItem, read_item
from coordinator.api.responses.items import Ids, Item, response_of
from coordinator.api.responses.storage import ResponseStore
from coordinator.api.responses.storage.record import WebResult
from coordinator.errors import ApiError
from coordinator.security.caller import Caller


class History(Struct):
    items: list[Item] = []
    lookups: dict[str, WebResult] = {}  # what each web_search_call gave the model, by its id


async def read_history(
    store: ResponseStore, caller: Caller, previous: str | None, given: list[InputItem], ids: Ids
) -> History:
    history = History()
    if previous:
        record = await store.get(caller, previous)
        if record is None:
            message = f"previous_response_id: {store.not_found(previous)}"
            raise ApiError(
                400, message, field="previous_response_id", code="previous_response_not_found"
            )
        history = History(record.items(), record.lookups)
    if (count := len(history.items) + len(given)) > MAX_MESSAGES:
        raise invalid("input", f"expected at most {MAX_MESSAGES} items in all, got {count}.")

    stored = _StoredItems(store, caller, history)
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

    taken = {item.id for item in history.items}
    for index, each in enumerate(given):
        if each.kind == "item_reference":
            item = stored.items[each.id or ""]
        else:
            # Some clients give all items one id, and pages of them are found by id.
            own = each.id if each.id and each.id not in taken else ids.item(each.kind)
            item = read_item(each, own, f"input[{index}]")
        if item.id in stored.lookups:
            history.lookups[item.id] = stored.lookups[item.id]
        taken.add(item.id)
        history.items.append(item)
    return history


class _StoredItems:
    """The items and search results of the stored responses that have been read so far."""

    def __init__(self, store: ResponseStore, caller: Caller, history: History) -> None:
        self.items = {item.id: item for item in history.items}
        self.lookups: dict[str, WebResult] = {}
        self._store = store
        self._caller = caller
        self._read: set[str] = set()

    async def find(self, item_id: str) -> None:
        response_id = response_of(item_id)
        if item_id in self.items or response_id is None or response_id in self._read:
            return
        self._read.add(response_id)
        if record := await self._store.get(self._caller, response_id):
            self.items |= {item.id: item for item in record.items()}
            self.lookups |= record.lookups

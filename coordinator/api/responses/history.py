"""All that comes before a response: earlier responses, referenced items and the request's input."""

from msgspec import Struct

from coordinator.api.errors import invalid, required
from coordinator.api.limits import MAX_MESSAGES
from coordinator.api.responses.archive import Archive
from coordinator.api.responses.archive.record import Lookup
from coordinator.api.responses.ids import Ids, response_of
from coordinator.api.responses.inputs import InputItem, read_item
from coordinator.api.responses.items import Item
from coordinator.errors import ApiError
from coordinator.security.caller import Caller


class History(Struct):
    items: list[Item] = []
    lookups: dict[str, Lookup] = {}  # what each web_search_call gave the model, by its id


async def read_history(
    archive: Archive, caller: Caller, previous: str | None, given: list[InputItem], ids: Ids
) -> History:
    history = History()
    if previous:
        record = await archive.get(caller, previous)
        if record is None:
            message = f"previous_response_id: {archive.not_found(previous)}"
            raise ApiError(
                400, message, field="previous_response_id", code="previous_response_not_found"
            )
        history = History(record.items(), record.lookups)
    if (count := len(history.items) + len(given)) > MAX_MESSAGES:
        raise invalid("input", f"expected at most {MAX_MESSAGES} items in all, got {count}.")

    stored = await _stored_items(archive, caller, given, history)
    taken = {item.id for item in history.items}
    for index, each in enumerate(given):
        field = f"input[{index}]"
        if each.kind == "item_reference":
            item = stored.get(required(each.id, f"{field}.id"))
            if item is None:
                problem = f"no item {each.id!r:.80} is stored for this key. Send the item itself."
                raise invalid(f"{field}.id", problem)
        else:
            # Some clients give all items one id, and pages of them are found by id.
            own = each.id if each.id and each.id not in taken else ids.item(each.kind)
            item = read_item(each, own, field)
        taken.add(item.id)
        history.items.append(item)
    return history


async def _stored_items(
    archive: Archive, caller: Caller, given: list[InputItem], history: History
) -> dict[str, Item]:
    """The items that `given` refers to. What its searches found is added to `history`."""
    wanted = {e.id for e in given if e.id and e.kind in ("item_reference", "web_search_call")}
    found = {item.id: item for item in history.items if item.id in wanted}
    tried = set()
    # The latest first: its record tends to hold all that came before.
    for each in reversed(given):
        if each.id is None or each.id not in wanted or each.id in found:
            continue
        if (response_id := response_of(each.id)) is None or response_id in tried:
            continue
        tried.add(response_id)
        record = await archive.get(caller, response_id)
        if record is not None:
            found |= {item.id: item for item in record.items() if item.id in wanted}
            history.lookups |= {key: v for key, v in record.lookups.items() if key in wanted}
    return found

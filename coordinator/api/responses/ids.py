"""An item's id holds its response's, so a reference to an item needs no index."""

import re

from coordinator.api.wire import new_id

_RESPONSE = "resp_"
_ITEM = re.compile(r"[a-z]+_([0-9a-f]{24})[0-9a-f]{6}")
_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "web_search_call": "ws",
}


class Ids:
    def __init__(self) -> None:
        self.response = new_id(_RESPONSE)
        self._count = 0

    def item(self, kind: str) -> str:
        self._count += 1
        stem = self.response.removeprefix(_RESPONSE)
        return f"{_PREFIXES.get(kind, 'item')}_{stem}{self._count:06x}"


def response_of(item_id: str) -> str | None:
    match = _ITEM.fullmatch(item_id)
    return _RESPONSE + match[1] if match else None

"""A call's arguments, read as leniently as models write them."""

import re
from typing import Any

from coordinator.api.parsing import parse_json
from coordinator.browser.results import BrowseError
from coordinator.errors import ApiError

_MAX_TEXT = 4000
_WHOLE_NUMBER = re.compile(r"\s*(-?[0-9]{1,12})(?:\.0*)?\s*")


class Arguments:
    """Unknown fields are ignored. A field has several names where gpt-oss mixes up its tools'."""

    def __init__(self, text: str) -> None:
        try:
            values = parse_json(text.encode(errors="replace")) if text.strip() else {}
        except ApiError:
            values = None
        if not isinstance(values, dict):
            raise BrowseError("The arguments are not a JSON object. Call again with valid JSON.")
        self._values: dict[str, Any] = values

    def get(self, *names: str) -> Any:
        given = (self._values.get(name) for name in names)
        return next((value for value in given if value not in (None, "")), None)

    def text(self, *names: str) -> str:
        value = self.get(*names)
        if type(value) not in (str, int, float) or not (text := str(value).strip()):
            raise BrowseError(f"`{names[0]}` must be a string that is not empty.")
        if len(text) > _MAX_TEXT:
            raise BrowseError(f"`{names[0]}` is over {_MAX_TEXT} characters. Shorten it.")
        return text

    def is_number(self, *names: str) -> bool:
        return bool(_WHOLE_NUMBER.fullmatch(str(self.get(*names))))

    def number(self, *names: str, default: int = -1) -> int:
        if (value := self.get(*names)) is None:
            return default
        if not (found := _WHOLE_NUMBER.fullmatch(str(value))):
            raise BrowseError(f"`{names[0]}` must be a whole number.")
        return int(found[1])

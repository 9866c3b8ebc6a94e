"""Reads a call whose body is JSON. Invalid arguments are passed on as they are written."""

from collections.abc import Collection

from parsers.blocks import Block
from parsers.cursor import END, Reads, shown
from parsers.events import Call
from parsers.json_body import JsonBody
from parsers.jsontext import argument_keys, as_arguments, is_json, named_call, quote, repaired
from parsers.syntax import CallSyntax, JsonObject

FENCE = "```"


class JsonReader:
    """`ends` are the markers that end a body, outside its strings."""

    def __init__(self, syntax: CallSyntax, ends: Collection[str]) -> None:
        self._syntax, self._ends = syntax, ends
        self._closed = syntax.call[-1] in syntax.closers  # if not, the value's last bracket ends it

    def read(self, block: Block, name: str | JsonObject) -> Reads[Call | None]:
        if isinstance(name, str) and (yield from block.take(FENCE)):
            yield from block.take("json")
        yield from block.skip_space()
        body = JsonBody(name, block.deltas)
        complete = yield from self._collect(block, body, one_value=not self._closed)
        if complete and isinstance(name, str) and not is_json(repaired(body.text) or body.text):
            # With no closing marker, invalid arguments reach to the next call or the end.
            yield from self._collect(block, body, one_value=False)
        unit = "}" if complete else (yield from block.peek())
        text = body.text.strip()
        if unit == END and body.in_string:
            # A string that is never closed does not swallow the marker that the output ends with.
            unit = next((closer for closer in self._syntax.closers if text.endswith(closer)), END)
            text = text.removesuffix(unit).rstrip()
        text = text.removesuffix(FENCE).rstrip()
        unclosable = isinstance(name, str) and not self._closed
        if not (unit in self._syntax.closers or (text and body.whole) or unclosable):
            return None
        if fixed := repaired(text):
            text = fixed
            block.repairs += 1
        if isinstance(name, str):
            return Call(name, as_arguments(text))
        # Unbalanced arguments take an array's own bracket with them.
        return named_call(text if self._closed else text.removesuffix("]").rstrip(), name)

    def _collect(self, block: Block, body: JsonBody, *, one_value: bool) -> Reads[bool]:
        """Read to a marker outside a string. True if `one_value` ended it before that."""
        units = block.units
        while True:
            text = block.scan()
            if text and (end := body.feed(text, one_value=one_value)):
                block.position -= len(text) - end
                return True
            if block.position == len(units):
                if block.ended:
                    return False
                yield
            elif len(unit := units[block.position]) > 1:
                if unit in self._ends and not body.in_string:
                    return False
                block.position += 1
                if text := shown([unit]):
                    body.feed(text)


def begins_call(block: Block, keys: JsonObject, offered_only: bool) -> Reads[bool]:
    """Tell a call from a JSON answer early, so that the answer streams and survives a cut."""
    if not (yield from block.take("{")):
        return False
    if not offered_only:
        return (yield from block.skip_space()) == '"'
    heads = [f"{quote(keys.name)}:{quote(name)}" for name in block.tools]
    heads += ['"type":"function"', *(f"{quote(key)}:" for key in argument_keys(keys))]
    heads += [f"{quote(keys.index)}:"] if keys.index else []
    return (yield from block.take_any(heads, spaced=True))

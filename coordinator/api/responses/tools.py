"""Offers each kind of Responses tool as a plain function, and turns calls back into their kind."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from msgspec import UNSET

from coordinator.api.conversation import arguments_object, parsed_arguments
from coordinator.api.errors import required, unsupported
from coordinator.api.responses import items
from coordinator.api.responses.items import Ids, ToolSpec
from coordinator.api.tools import function_tool
from coordinator.errors import ApiError
from tutti_proto.generation_pb2 import Tool, ToolCall

TOOL_SEARCH = "tool_search"

_INPUT_START = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# A JSON string's whole characters: no cut escape, and no half of a surrogate pair.
_CHARACTERS = re.compile(
    r"""(?:[^"\\\x00-\x1f]+ | \\["\\/bfnrt]
        | \\u(?i: d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2} | (?!d[89a-f])[0-9a-f]{4} ))*+""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class ClientTool:
    """A tool that the client runs. `function` is what the model is told of it."""

    kind: str
    name: str
    namespace: str
    function: Tool


def flat_name(namespace: str, name: str) -> str:
    """Not with a dot, which Harmony keeps for its own tools. `functions` is its word for none."""
    return name if namespace in ("", "functions", name) else f"{namespace.rstrip('_')}__{name}"


def names_in(specs: Iterable[ToolSpec]) -> list[str]:
    return [tool.function.name for spec in specs for tool in client_tools(spec, "input")]


def client_tools(spec: ToolSpec, field: str) -> Iterator[ClientTool]:
    if spec.type == "namespace":
        namespace = required(spec.name, f"{field}.name")
        for index, member in enumerate(required(spec.tools, f"{field}.tools")):
            # Only on the first member, since it may be long.
            about = spec.description if index == 0 else None
            yield _client_tool(member, f"{field}.tools[{index}]", namespace, about)
    elif spec.type == TOOL_SEARCH and spec.execution == "client":
        function = function_tool(TOOL_SEARCH, spec.description, spec.parameters, strict=False)
        yield ClientTool(TOOL_SEARCH, TOOL_SEARCH, "", function)
    else:
        yield _client_tool(spec, field)


def _client_tool(
    spec: ToolSpec, field: str, namespace: str = "", about: str | None = None
) -> ClientTool:
    if spec.type not in ("function", "custom"):
        raise cannot_run(spec.type, field)
    name = required(spec.name, f"{field}.name")
    description = "\n\n".join(text for text in (about, spec.description) if text)
    parameters: dict[str, Any] | None = spec.parameters
    strict = spec.strict
    if spec.type == "custom":
        parameters, strict = _text_parameter(spec, field)
    function = function_tool(flat_name(namespace, name), description, parameters, strict)
    function.strict_if_possible = strict is None and bool(parameters)
    return ClientTool(spec.type, name, namespace, function)


def cannot_run(kind: str, field: str) -> ApiError:
    cure = "Remove it, or offer a function tool that your client runs."
    return unsupported(f"{field}.type", f"the hosted tool {kind!r:.60}", cure)


def _text_parameter(spec: ToolSpec, field: str) -> tuple[dict[str, Any], bool]:
    """A custom tool's free text is the one argument of a function. Only a regex is enforced."""
    text = {"type": "string", "description": "The tool's whole input, as plain text."}
    if spec.format and spec.format.type == "grammar":
        grammar = required(spec.format.definition, f"{field}.format.definition")
        if required(spec.format.syntax, f"{field}.format.syntax") == "regex":
            text["pattern"] = f"^(?:{grammar.removeprefix('^').removesuffix('$')})$"
        else:
            text["description"] += f" It must follow this Lark grammar:\n{grammar}"
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return schema | {"additionalProperties": False}, "pattern" in text


def call_item(call: ToolCall, tool: ClientTool | None, ids: Ids) -> items.CallItem:
    """A call to a tool that was never offered is delivered too: the client tells the model so."""
    name, namespace = (tool.name, tool.namespace or UNSET) if tool else (call.name, UNSET)
    if tool and tool.kind == TOOL_SEARCH:
        item_id = ids.item("tool_search_call")
        return items.ToolSearchCall(id=item_id, call_id=call.id, arguments=arguments_object(call))
    if tool and tool.kind == "custom":
        item_id = ids.item("custom_tool_call")
        return items.CustomCall(
            id=item_id, call_id=call.id, name=name, namespace=namespace, input=_free_text(call)
        )
    item_id = ids.item("function_call")
    return items.FunctionCall(
        id=item_id, call_id=call.id, name=name, namespace=namespace, arguments=call.arguments
    )


def _free_text(call: ToolCall) -> str:
    """Told that a tool takes plain text, a model may skip the JSON or rename its one field."""
    value = parsed_arguments(call)
    if isinstance(value, dict):
        value = next(iter(value.values())) if len(value) == 1 else value.get("input")
    return value if isinstance(value, str) else call.arguments


class InputDecoder:
    """Gives the start of a custom tool's free text while its arguments arrive in pieces."""

    def __init__(self) -> None:
        self._pending = ""
        self._in_string = False

    def decode(self, piece: str) -> str:
        """Text in any other form than `{"input": "...` is left for the whole call."""
        self._pending += piece
        if not self._in_string and (start := _INPUT_START.match(self._pending)):
            self._in_string, self._pending = True, self._pending[start.end() :]
        if not (self._in_string and (whole := _CHARACTERS.match(self._pending))):
            return ""
        self._pending = self._pending[whole.end() :]
        return str(json.loads(f'"{whole[0]}"'))

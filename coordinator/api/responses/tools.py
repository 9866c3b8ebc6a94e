"""Offers each kind of Responses tool as a plain function, and turns calls back into their kind."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from msgspec import UNSET
from msgspec.structs import replace

from coordinator.api.conversation import arguments_object, parsed_arguments
from coordinator.api.errors import invalid, required, unsupported
from coordinator.api.responses import items
from coordinator.api.responses.items import Ids, ToolChoice, ToolSpec
from coordinator.api.tools import Schema, ToolMode, function_tool, offer_tools, require_offered
from coordinator.browser import tools as browser
from tutti_proto.generation_pb2 import Request, Tool, ToolCall

TOOL_SEARCH = "tool_search"
_WEB_SEARCH = "web_search"  # also the start of its dated and preview names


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
        cure = "Remove it, or offer a function tool that your client runs."
        raise unsupported(f"{field}.type", f"the hosted tool {spec.type!r:.60}", cure)
    name = required(spec.name, f"{field}.name")
    description = "\n\n".join(text for text in (about, spec.description) if text)
    parameters, strict = spec.parameters, spec.strict
    if spec.type == "custom":
        parameters, strict = _text_parameter(spec, field)
    function = function_tool(flat_name(namespace, name), description, parameters, strict)
    return ClientTool(spec.type, name, namespace, function)


def _text_parameter(spec: ToolSpec, field: str) -> tuple[Schema, bool]:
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


def tool_called(name: str, tools: Sequence[ClientTool]) -> ClientTool | None:
    """Models also write a member of a namespace with a dot, or bare."""
    if exact := [tool for tool in tools if tool.function.name == name]:
        return exact[0]
    alike = [tool for tool in tools if name in (tool.name, f"{tool.namespace}.{tool.name}")]
    return alike[0] if len(alike) == 1 else None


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


class ToolSet:
    """The tools of one request: those that the client runs, and hosted web search."""

    def __init__(
        self, specs: Iterable[ToolSpec], history: Iterable[items.Item], hosted: bool
    ) -> None:
        self.specs: list[ToolSpec] = []  # those in force, which the response repeats
        self.client: list[ClientTool] = []
        self.searches = False
        self.warnings: list[str] = []
        self._hosted = hosted
        for index, spec in enumerate(specs):
            tools = self._read(spec, f"tools[{index}]")
            self.client += tools
            if spec.type == "namespace":
                self.specs.append(replace(spec, description=spec.description or ""))
            elif tools:
                self.specs.append(spec)
        self._add_from(history)

    def _add_from(self, history: Iterable[items.Item]) -> None:
        """Tools that came in the input stay on offer, each in its latest form."""
        added = {
            tool.function.name: tool
            for item in history
            if isinstance(item, items.ToolSearchOutput | items.AdditionalTools)
            for index, spec in enumerate(item.tools)
            for tool in self._read(spec, f"input.tools[{index}]")
        }
        for tool in self.client:
            added.pop(tool.function.name, None)
        self.client += added.values()

    def _read(self, spec: ToolSpec, field: str) -> list[ClientTool]:
        if not spec.type.startswith(_WEB_SEARCH):
            return list(client_tools(spec, field))
        self._add_search(spec, field)
        return []

    def _add_search(self, spec: ToolSpec, field: str) -> None:
        # Codex sends this by default, so it is dropped and not refused.
        if spec.external_web_access is False:
            why = "external_web_access is false, and Tutti has no offline index"
            self.warnings.append(f"{field}: web_search was left out, because {why}.")
            return
        if not self._hosted:
            cure = (
                "Start the coordinator with --hosted-search, or remove the tool "
                '(in Codex, set web_search = "disabled").'
            )
            raise unsupported(f"{field}.type", f"the hosted tool {spec.type!r:.60}", cure)
        if spec.filters and (spec.filters.allowed_domains or spec.filters.blocked_domains):
            raise unsupported(f"{field}.filters", "a filter on domains")
        self.searches = True
        self.specs.append(spec)

    def offer(
        self, request: Request, choice: ToolMode | ToolChoice, parallel: bool | None, web: bool
    ) -> None:
        """`web` is false once the searches are used up."""
        searching = list(browser.TOOLS) if self.searches else []
        tools = [tool.function for tool in self.client] + searching
        mode: ToolMode = "auto"
        forced = None
        if not isinstance(choice, ToolChoice):
            mode = choice
        elif choice.type == "allowed_tools":
            mode = choice.mode or "auto"
            allowed = set()
            for index, each in enumerate(required(choice.tools, "tool_choice.tools")):
                allowed.update(self._chosen(each, f"tool_choice.tools[{index}]", tools))
            tools = [tool for tool in tools if tool.name in allowed]
        else:
            forced, *others = self._chosen(choice, "tool_choice", tools)
            if others and choice.type == "namespace":
                tools = [tool for tool in tools if tool.name in (forced, *others)]
                mode, forced = "required", None
        if searching and not web:
            if others_left := [tool for tool in tools if tool not in searching]:
                tools = others_left
            else:
                mode = "none"  # which keeps the prompt's start, and so its cache
        offer_tools(request, tools, mode, forced, parallel)

    def _chosen(self, choice: ToolChoice, field: str, tools: list[Tool]) -> list[str]:
        """The functions that one choice stands for; never none."""
        if choice.type.startswith(_WEB_SEARCH) and self.searches:
            return [tool.name for tool in browser.TOOLS]
        if choice.type in ("function", "custom"):
            name = required(choice.name, f"{field}.name")
            tool = tool_called(flat_name(choice.namespace or "", name), self.client)
            name = tool.function.name if tool else name
            require_offered(name, tools)
            return [name]
        if choice.type == "namespace":
            members = [t.function.name for t in self.client if t.namespace == choice.name]
        else:
            members = [t.function.name for t in self.client if t.kind == choice.type]
        if not members:
            raise invalid(field, f"no tool on offer matches this {choice.type!r:.60} choice.")
        return members

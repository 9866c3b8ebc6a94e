"""The tools of one request: those that the client runs, and web search, which we may."""

from collections.abc import Iterable

from msgspec.structs import replace

from coordinator import browser
from coordinator.api.errors import invalid, required, unsupported
from coordinator.api.responses.items import AdditionalTools, Item, ToolSearchOutput
from coordinator.api.responses.specs import ToolChoice, ToolSpec
from coordinator.api.responses.tools import ClientTool, client_tools, flat_name, tool_called
from coordinator.api.tools import ToolMode, offer_tools, require_offered
from tutti_proto.generation_pb2 import Request, Tool

_WEB_SEARCH = "web_search"  # also the start of its dated and preview names


class Toolbox:
    def __init__(self, specs: Iterable[ToolSpec], history: Iterable[Item], hosted: bool) -> None:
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

    def _add_from(self, history: Iterable[Item]) -> None:
        """Tools that came in the input stay on offer, each in its latest form."""
        added = {
            tool.function.name: tool
            for item in history
            if isinstance(item, ToolSearchOutput | AdditionalTools)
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
        # Codex sends this unasked, so a refusal would turn away every Codex that is not set up.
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

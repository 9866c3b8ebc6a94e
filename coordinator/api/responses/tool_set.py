"""The tools of one request, and the choice among them."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from coordinator.api.errors import invalid, required, unsupported
from coordinator.api.limits import ByteBudget
from coordinator.api.responses import items
from coordinator.api.responses.items import ToolChoice, ToolSpec
from coordinator.api.responses.tools import (
    TOOL_SEARCH,
    ClientTool,
    cannot_run,
    client_tools,
    flat_name,
)
from coordinator.api.tools import ToolMode, offer_tools, require_offered
from coordinator.browser import tools as browser
from tutti_proto.generation_pb2 import Request

_WEB_SEARCH = "web_search"  # also the start of its dated and preview names
# OpenAI runs these. The model can do without them, so they are refused only when forced.
_LEFT_OUT = ("file_search", "code_interpreter", "image_generation", "mcp", TOOL_SEARCH)


class ToolSet:
    """The tools that the client runs, and hosted web search."""

    def __init__(
        self, specs: Iterable[ToolSpec], history: Iterable[items.Item], hosted: bool
    ) -> None:
        self.specs: list[ToolSpec] = []  # those in force, which the response repeats
        self.client: list[ClientTool] = []
        self.searches = False
        self.left_out: dict[str, str] = {}  # a warning for each type
        self._names = ByteBudget("the namespaces that tools repeat", "Shorten their names.")
        self._hosted = hosted
        for index, spec in enumerate(specs):
            tools = self._read(spec, f"tools[{index}]")
            self.client += tools
            if spec.type == "namespace":
                self.specs.append(replace(spec, description=spec.description or ""))
            elif tools:
                self.specs.append(spec)
        self._add_from(history)
        self._by_name = {tool.function.name: tool for tool in self.client}
        self._by_alias: dict[str, list[ClientTool]] = defaultdict(list)
        self._groups: dict[tuple[str, str | None], list[str]] = defaultdict(list)
        for tool in self.client:
            for group in (("namespace", tool.namespace), (tool.kind, "")):
                self._groups[group].append(tool.function.name)
            for alias in (tool.name, f"{tool.namespace}.{tool.name}"):
                self._by_alias[alias].append(tool)

    def find(self, name: str) -> ClientTool | None:
        """Models also write a member of a namespace with a dot, or bare."""
        alike = self._by_alias.get(name, [])
        return self._by_name.get(name) or (alike[0] if len(alike) == 1 else None)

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
        if spec.type.startswith(_WEB_SEARCH):
            self._add_search(spec, field)
        elif spec.type in _LEFT_OUT and spec.execution != "client":
            self._leave_out(spec.type, field, "Tutti cannot run it")
        else:
            self._names.spend(len((spec.name or "").encode()) * len(spec.tools or ()), field)
            return list(client_tools(spec, field))
        return []

    def _leave_out(self, kind: str, field: str, why: str) -> None:
        self.left_out.setdefault(kind, f"{field}: {kind} was left out, because {why}.")

    def _add_search(self, spec: ToolSpec, field: str) -> None:
        # Codex sends this by default, so it is dropped and not refused.
        if spec.external_web_access is False:
            why = "external_web_access is false, and Tutti has no offline index"
            return self._leave_out(_WEB_SEARCH, field, why)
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
        offered = dict.fromkeys(tool.name for tool in tools)
        mode: ToolMode = "auto"
        forced = None
        if not isinstance(choice, ToolChoice):
            mode = choice
        elif choice.type == "allowed_tools":
            mode = choice.mode or "auto"
            allowed = set()
            for index, each in enumerate(required(choice.tools, "tool_choice.tools")):
                if each.type not in self.left_out:
                    allowed.update(self._chosen(each, f"tool_choice.tools[{index}]", offered))
            tools = [tool for tool in tools if tool.name in allowed]
        else:
            forced, *others = self._chosen(choice, "tool_choice", offered)
            if others and choice.type == "namespace":
                allowed = {forced, *others}
                tools = [tool for tool in tools if tool.name in allowed]
                mode, forced = "required", None
        if searching and not web:
            if others_left := [tool for tool in tools if tool not in searching]:
                tools = others_left
            else:
                mode = "none"  # which keeps the prompt's start, and so its cache
        offer_tools(request, tools, mode, forced, parallel)
        browser.allow_native_calls(request)

    def _chosen(self, choice: ToolChoice, field: str, offered: Collection[str]) -> list[str]:
        """The functions that one choice stands for; never none."""
        if choice.type.startswith(_WEB_SEARCH) and self.searches:
            return [tool.name for tool in browser.TOOLS]
        if choice.type in ("function", "custom"):
            name = required(choice.name, f"{field}.name")
            tool = self.find(flat_name(choice.namespace or "", name))
            name = tool.function.name if tool else name
            require_offered(name, offered)
            return [name]
        if choice.type in _LEFT_OUT and (choice.type, "") not in self._groups:
            raise cannot_run(choice.type, field)
        members = self._groups.get((choice.type, choice.name if choice.type == "namespace" else ""))
        if not members:
            raise invalid(field, f"no tool on offer matches this {choice.type!r:.60} choice.")
        return members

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
from coordinator.errors import ApiError
from tutti_proto.generation_pb2 import Request

_WEB_SEARCH = "web_search"  # also the start of its dated and preview names
# OpenAI runs these, or alone has their schemas. The model can do without them, so they are
# refused only when forced.
_LEFT_OUT = (
    *("file_search", "code_interpreter", "image_generation", "mcp", TOOL_SEARCH),
    *("computer", "computer_use", "computer_use_preview", "shell", "local_shell", "apply_patch"),
    *("programmatic_tool_calling", "clock", "video_read"),
)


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
        self._allowed: set[str] | None = None  # by an `allowed_tools` choice, once it is offered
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

    def allows(self, name: str) -> bool:
        """A model may call a tool that it was not offered, as one from earlier turns."""
        if tool := self.find(name):
            name = tool.function.name
        elif browser.is_browser_call(name):
            name = browser.TOOLS[0].name
        return self._allowed is None or name in self._allowed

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
        if spec.external_web_access is False:
            why = "external_web_access is false, and Tutti has no offline index"
        elif not self._hosted:
            why = "the coordinator was not started with --hosted-search"
        elif spec.filters and (spec.filters.allowed_domains or spec.filters.blocked_domains):
            raise unsupported(f"{field}.filters", "a filter on domains")
        else:
            self.searches = True
            return self.specs.append(spec)
        self._leave_out(_WEB_SEARCH, field, why)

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
            self._allowed = allowed = set()
            for index, each in enumerate(required(choice.tools, "tool_choice.tools")):
                if not self._is_left_out(each):
                    allowed.update(self._chosen(each, f"tool_choice.tools[{index}]", offered))
            tools = [tool for tool in tools if tool.name in allowed]
        else:
            forced, *others = self._chosen(choice, "tool_choice", offered)
            if others and choice.type == "namespace":
                allowed = {forced, *others}
                tools = [tool for tool in tools if tool.name in allowed]
                mode, forced = "required", None
        if mode == "required" and not tools and self.left_out:
            raise _forced(next(iter(self.left_out.values())))
        if searching and not web:
            if others_left := [tool for tool in tools if tool not in searching]:
                tools = others_left
            else:
                mode = "none"  # which keeps the prompt's start, and so its cache
        offer_tools(request, tools, mode, forced, parallel)
        browser.allow_native_calls(request)

    def _is_left_out(self, choice: ToolChoice) -> bool:
        if choice.type.startswith(_WEB_SEARCH):
            return _WEB_SEARCH in self.left_out and not self.searches
        return choice.type in self.left_out and (choice.type, "") not in self._groups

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
        if self._is_left_out(choice):
            raise _forced(self.left_out[_WEB_SEARCH])
        members = self._groups.get((choice.type, choice.name if choice.type == "namespace" else ""))
        if not members:
            raise invalid(field, f"no tool on offer matches this {choice.type!r:.60} choice.")
        return members


def _forced(warning: str) -> ApiError:
    return unsupported("tool_choice", "forcing a tool that is left out", warning)

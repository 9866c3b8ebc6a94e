"""A request's tools, the choice among them, and its response schema."""

from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta

from coordinator.api.errors import invalid
from coordinator.api.limits import MAX_TOOL_NAME, MAX_TOOLS
from coordinator.api.wire import json_text
from tutti_proto.generation_pb2 import (
    TOOL_CHOICE_AUTO,
    TOOL_CHOICE_NONE,
    TOOL_CHOICE_REQUIRED,
    Request,
    Tool,
)

ToolName = Annotated[str, Meta(min_length=1, max_length=MAX_TOOL_NAME)]
ToolMode = Literal["auto", "none", "required"]

ANY_OBJECT = {"type": "object"}

_MODES = {"auto": TOOL_CHOICE_AUTO, "none": TOOL_CHOICE_NONE, "required": TOOL_CHOICE_REQUIRED}


def set_response_schema(
    request: Request,
    schema: Mapping[str, Any],
    strict: bool | None = None,
    description: str | None = None,
) -> None:
    """Unless `strict`, the worker drops the keywords that it cannot enforce, with a warning."""
    request.response_schema = json_text(schema)
    request.lenient_schema = not strict
    request.response_schema_description = description or ""


def function_tool(
    name: str, description: str | None, parameters: Mapping[str, Any] | None, strict: bool | None
) -> Tool:
    return Tool(
        name=name,
        description=description or "",
        parameters=json_text(parameters) if parameters else "",
        strict=bool(strict),
    )


def offer_tools(
    request: Request,
    tools: Sequence[Tool],
    mode: ToolMode = "auto",
    forced: str | None = None,
    parallel: bool | None = None,
) -> None:
    """`forced` names the one tool to call, and implies the mode `required`."""
    if len(tools) > MAX_TOOLS:
        raise invalid("tools", f"expected at most {MAX_TOOLS} tools, got {len(tools)}.")
    names: dict[str, Tool] = {}
    for tool in tools:
        if tool.name in names:
            raise invalid("tools", f"two tools are named {tool.name!r}. Rename or remove one.")
        names[tool.name] = tool
    if forced is not None:
        require_offered(forced, names)
        mode = "required"
    if mode == "required" and not tools:
        raise invalid("tool_choice", "a call is required, but the request offers no tools.")
    request.tools.extend(tools)
    request.tool_choice = _MODES[mode]
    request.tool_name = forced or ""
    request.single_call = parallel is False


def require_offered(name: str, names: Collection[str]) -> None:
    if name not in names:
        offered = ", ".join(names) or "none"
        raise invalid("tool_choice", f"{name!r:.80} is not among the tools ({offered:.500}).")

"""A Messages body, and the request that it means."""

import re
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct

from coordinator.api.anthropic.blocks import Block, InputMessage, plain_messages
from coordinator.api.conversation import normalise
from coordinator.api.errors import required, unsupported
from coordinator.api.reasoning import Effort, ThinkingOptions, set_reasoning
from coordinator.api.sampling import Positive, SamplingOptions, Stops, new_request
from coordinator.api.tools import (
    ToolMode,
    ToolName,
    function_tool,
    offer_tools,
    set_response_schema,
)
from coordinator.api.validation import UnsupportedOptions
from coordinator.api.wire import RawObject
from tutti_proto.cluster_pb2 import ModelInfo
from tutti_proto.generation_pb2 import Request, Tool

_MODES: dict[str, ToolMode] = {"auto": "auto", "none": "none", "any": "required"}
# Anthropic runs these tools, or alone has their schemas. Nearly all of their types end in a date.
_ANTHROPICS = re.compile(r"\w{1,60}_20\d{6}|tool_search_tool_(regex|bm25)|mcp_toolset")
_CURE = "Offer a tool with its own input_schema."


class MessageTool(Struct):
    type: str | None = None
    name: ToolName | None = None
    description: str | None = None
    input_schema: RawObject | None = None
    strict: bool | None = None

    @property
    def hosted(self) -> bool:
        return bool(_ANTHROPICS.fullmatch(self.type or ""))


class MessageToolChoice(Struct):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: RawObject
    strict: bool | None = None


class OutputConfig(Struct):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountRequest(SamplingOptions, kw_only=True):
    messages: Annotated[list[InputMessage], Meta(min_length=1)]
    model: str | None = None
    system: str | list[Block] | None = None
    stop_sequences: Stops | None = None
    tools: list[MessageTool] | None = None
    tool_choice: MessageToolChoice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the older place of `output_config.format`

    unsupported_options: ClassVar[UnsupportedOptions] = {"mcp_servers": (), "container": ()}


class MessageRequest(CountRequest, kw_only=True):
    max_tokens: Positive
    stream: bool | None = None


def message_request(body: CountRequest, model: ModelInfo, max_tokens: int | None = None) -> Request:
    thinking, config = body.thinking, body.output_config or OutputConfig()
    budget = thinking.budget_tokens if thinking else None
    request = new_request(body, max_tokens, body.stop_sequences, budget)
    request.chat.CopyFrom(normalise(plain_messages(body.system, body.messages)))
    set_reasoning(request.chat, model, config.effort, thinking.on if thinking else None)
    if wanted := config.format or body.output_format:
        set_response_schema(request, wanted.schema, wanted.strict)

    offered = body.tools or []
    tools = [_tool(tool, f"tools[{i}]") for i, tool in enumerate(offered) if not tool.hosted]
    choice = body.tool_choice or MessageToolChoice("auto")
    forced = required(choice.name, "tool_choice.name") if choice.type == "tool" else None
    if choice.type in ("any", "tool") and not any(forced in (None, tool.name) for tool in tools):
        for tool in offered:
            if tool.hosted and forced in (None, tool.name):
                raise unsupported("tool_choice", f"a call to Anthropic's tool {tool.type!r}", _CURE)
    parallel = not choice.disable_parallel_tool_use
    offer_tools(request, tools, _MODES.get(choice.type, "required"), forced, parallel)
    return request


def left_out(body: CountRequest) -> list[str]:
    """A warning for each type of tool that the model is not offered."""
    places = {tool.type: index for index, tool in enumerate(body.tools or ()) if tool.hosted}
    return [
        f"tools[{index}]: {kind} was left out, because Tutti cannot run it."
        for kind, index in places.items()
    ]


def _tool(tool: MessageTool, field: str) -> Tool:
    if tool.type not in (None, "custom"):
        raise unsupported(f"{field}.type", f"a tool of the type {tool.type!r:.60}", _CURE)
    name = required(tool.name, f"{field}.name")
    return function_tool(name, tool.description, tool.input_schema, tool.strict)

"""A Chat Completions body, and the request that it means."""

from typing import Any, ClassVar, Literal

from msgspec import Struct

from coordinator.api.conversation import ROLES, join_parts, normalise, not_text, past_call
from coordinator.api.errors import invalid, required, unsupported
from coordinator.api.openai.options import PEER_OPTIONS, CompletionOptions, response_schema
from coordinator.api.reasoning import Effort, ThinkingOptions, set_reasoning
from coordinator.api.sampling import (
    Count,
    Positive,
    TopLogprobs,
    ask_for_logprobs,
    first_set,
    new_request,
)
from coordinator.api.tools import (
    Schema,
    ToolMode,
    ToolName,
    function_tool,
    offer_tools,
    require_offered,
)
from coordinator.api.validation import Lacking
from tutti_proto.cluster_pb2 import ModelInfo
from tutti_proto.generation_pb2 import Message, Request, Tool

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning")


class ContentPart(Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    thinking: "str | list[ContentPart] | None" = None


class PastFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class PastCall(Struct):
    function: PastFunction
    id: str | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[str | ContentPart] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None
    tool_name: str | None = None  # Ollama's name for a result's `name`
    images: Any = None
    audio: Any = None
    function_call: Any = None


class Function(Struct):
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class ChatTool(Struct):
    type: str | None = None
    function: Function | None = None


class AllowedTools(Struct):
    tools: list[ChatTool]
    mode: Literal["auto", "required"] = "auto"


class NamedChoice(Struct):
    type: Literal["function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class ReasoningOptions(Struct):
    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: Count | None = None


class ChatRequest(CompletionOptions, kw_only=True):
    messages: list[ChatMessage]
    max_completion_tokens: Positive | None = None
    tools: list[ChatTool] | None = None
    tool_choice: ToolMode | NamedChoice | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    reasoning_effort: Effort | None = None
    reasoning: ReasoningOptions | None = None
    thinking: bool | ThinkingOptions | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    lacking: ClassVar[Lacking] = {
        **PEER_OPTIONS,
        **dict.fromkeys(("audio", "functions", "web_search_options", "moderation"), ()),
        "documents": (),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
    }


def chat_request(body: ChatRequest, model: ModelInfo) -> Request:
    reasoning = body.reasoning or ReasoningOptions()
    thinking, budget = body.thinking, reasoning.max_tokens
    if isinstance(thinking, ThinkingOptions):
        budget = first_set(budget, thinking.budget_tokens)
        thinking = thinking.on
    request = new_request(body, body.max_completion_tokens or body.max_tokens, body.stop, budget)
    request.chat.CopyFrom(normalise(chat_messages(body.messages)))
    request.response_schema = response_schema(body.response_format)
    ask_for_logprobs(request, body.logprobs, body.top_logprobs)
    _set_tools(request, body)
    effort = body.reasoning_effort or reasoning.effort
    switch = first_set(reasoning.enabled, thinking, body.enable_thinking)
    set_reasoning(request.chat, model, effort, switch, body.chat_template_kwargs)
    return request


def chat_messages(messages: list[ChatMessage]) -> list[Message]:
    return [_message(message, f"messages[{i}]") for i, message in enumerate(messages)]


def chat_tools(tools: list[ChatTool] | None, field: str = "tools") -> list[Tool]:
    found = []
    for index, tool in enumerate(tools or ()):
        if tool.type not in (None, "function"):
            what = f"the tool type {tool.type!r:.60}"
            raise unsupported(f"{field}[{index}].type", what, "Offer function tools only.")
        f = required(tool.function, f"{field}[{index}].function")
        found.append(function_tool(f.name, f.description, f.parameters, f.strict))
    return found


def _message(message: ChatMessage, field: str) -> Message:
    if message.images or message.audio:
        kind = "images" if message.images else "audio"
        raise not_text(f"{field}.{kind}", kind)
    if message.function_call:
        raise unsupported(f"{field}.function_call", "this older form", "Use tool_calls.")
    if message.tool_calls and message.role != "assistant":
        raise invalid(f"{field}.tool_calls", "only an assistant message can make calls.")
    content, thought = _content(message.content, f"{field}.content")
    return Message(
        role=ROLES[message.role],
        content=content or message.refusal or "",
        reasoning=message.reasoning_content or message.reasoning or message.thinking or thought,
        calls=[
            past_call(call.id, call.function.name, call.function.arguments)
            for call in message.tool_calls or ()
        ],
        call_id=message.tool_call_id or "",
        name=message.name or message.tool_name or "",
    )


def _content(content: str | list[str | ContentPart] | None, field: str) -> tuple[str, str]:
    """The text of a message, and the reasoning that some clients put among its parts."""
    if not isinstance(content, list):
        return content or "", ""
    texts: list[str | None] = []
    thoughts: list[str | None] = []
    for index, part in enumerate(content):
        if isinstance(part, str):
            texts.append(part)
        elif part.type in _REASONING_PARTS and isinstance(part.thinking, list):
            thoughts += [inner.text for inner in part.thinking]
        elif part.type in _REASONING_PARTS and not isinstance(part.thinking, list):
            thoughts.append(part.thinking or part.text)
        elif part.type not in _TEXT_PARTS:
            raise not_text(f"{field}[{index}]", part.type)
        else:
            texts.append(required(part.refusal or part.text, f"{field}[{index}].text"))
    return join_parts(texts), join_parts(thoughts)


def _set_tools(request: Request, body: ChatRequest) -> None:
    tools, choice, parallel = chat_tools(body.tools), body.tool_choice, body.parallel_tool_calls
    if not isinstance(choice, NamedChoice):
        offer_tools(request, tools, choice or "auto", parallel=parallel)
    elif choice.type == "function" and choice.function:
        offer_tools(request, tools, forced=choice.function.name, parallel=parallel)
    elif choice.type == "allowed_tools" and choice.allowed_tools:
        listed = chat_tools(choice.allowed_tools.tools, "tool_choice.allowed_tools.tools")
        allowed = {tool.name for tool in listed}
        for name in allowed:
            require_offered(name, tools)
        tools = [tool for tool in tools if tool.name in allowed]
        offer_tools(request, tools, choice.allowed_tools.mode, parallel=parallel)
    else:
        raise invalid(f"tool_choice.{choice.type}", "this field is required.")

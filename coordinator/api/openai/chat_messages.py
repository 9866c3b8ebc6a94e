"""Chat Completions' messages and tools, which Ollama's API shares."""

from typing import Literal

from msgspec import Struct

from coordinator.api.conversation import ROLES, join_parts, not_text, past_call
from coordinator.api.errors import invalid, required, unsupported
from coordinator.api.tools import ToolName, function_tool
from coordinator.api.wire import RawObject, RawValue
from tutti_proto.generation_pb2 import Message, Tool

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning")


class ContentPart(Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    thinking: "str | list[str | ContentPart] | None" = None


class PastFunction(Struct):
    name: str
    arguments: str | RawObject | None = None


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
    images: RawValue = None
    audio: RawValue = None
    function_call: RawValue = None


class Function(Struct):
    name: ToolName
    description: str | None = None
    parameters: RawObject | None = None
    strict: bool | None = None


class ChatTool(Struct):
    type: str | None = None
    function: Function | None = None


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
        elif part.type in _REASONING_PARTS:
            thought = _content(part.thinking, f"{field}[{index}].thinking")[0]
            thoughts.append(thought or part.text)
        elif part.type not in _TEXT_PARTS:
            raise not_text(f"{field}[{index}]", part.type)
        else:
            texts.append(required(part.refusal or part.text, f"{field}[{index}].text"))
    return join_parts(texts), join_parts(thoughts)

"""Chat Completions' messages and tools, which Ollama's API shares."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from coordinator.api.content import (
    Attachment,
    Part,
    content_fields,
    join_parts,
    only_text,
    unreadable_part,
)
from coordinator.api.conversation import ROLES, past_call
from coordinator.api.errors import invalid, required, unsupported
from coordinator.api.limits import MAX_ATTACHMENTS
from coordinator.api.tools import ToolName, function_tool
from coordinator.api.wire import RawObject, RawValue
from tutti_proto.generation_pb2 import Message, Tool

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning")
OllamaImages = Annotated[list[str], Meta(max_length=MAX_ATTACHMENTS)]


class ImageUrl(Struct):
    url: str
    detail: str | None = None


class FileData(Struct):
    file_data: str | None = None
    filename: str | None = None


class ContentPart(Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    thinking: "str | list[str | ContentPart] | None" = None
    image_url: str | ImageUrl | None = None
    file: FileData | None = None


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
    images: OllamaImages | None = None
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


def ollama_images(images: list[str] | None, field: str) -> list[Part]:
    return [Attachment(f"{field}[{i}]", data, is_image=True) for i, data in enumerate(images or ())]


def _message(message: ChatMessage, field: str) -> Message:
    if message.audio:
        raise unreadable_part(f"{field}.audio", "audio")
    if message.function_call:
        raise unsupported(f"{field}.function_call", "this older form", "Use tool_calls.")
    if message.tool_calls and message.role != "assistant":
        raise invalid(f"{field}.tool_calls", "only an assistant message can make calls.")
    parts, thought = _content(message.content, f"{field}.content")
    parts = [*ollama_images(message.images, f"{field}.images"), *parts]
    if message.role == "assistant":
        parts = [only_text(parts)]
    return Message(
        role=ROLES[message.role],
        **content_fields(parts if any(parts) else [message.refusal]),
        reasoning=message.reasoning_content or message.reasoning or message.thinking or thought,
        calls=[
            past_call(call.id, call.function.name, call.function.arguments)
            for call in message.tool_calls or ()
        ],
        call_id=message.tool_call_id or "",
        name=message.name or message.tool_name or "",
    )


def _content(content: str | list[str | ContentPart] | None, field: str) -> tuple[list[Part], str]:
    """The parts of a message, and the reasoning that some clients put among them."""
    if not isinstance(content, list):
        return [content], ""
    parts: list[Part] = []
    thoughts: list[str | None] = []
    for index, part in enumerate(content):
        if isinstance(part, str):
            parts.append(part)
        elif part.type in _REASONING_PARTS:
            thought = only_text(_content(part.thinking, f"{field}[{index}].thinking")[0])
            thoughts.append(thought or part.text)
        else:
            parts += _parts(part, f"{field}[{index}]")
    return parts, join_parts(thoughts)


def _parts(part: ContentPart, field: str) -> list[Part]:
    if part.type in _TEXT_PARTS:
        return [required(part.refusal or part.text, f"{field}.text")]
    if part.type == "image_url":
        given = required(part.image_url, f"{field}.image_url")
        image = given if isinstance(given, ImageUrl) else ImageUrl(given)
        return [Attachment(field, image.url, is_image=True, low_detail=image.detail == "low")]
    if part.type == "file":
        file = required(part.file, f"{field}.file")
        return [file.filename, Attachment(field, file.file_data, is_image=False)]
    raise unreadable_part(field, part.type)

"""Reads a request's `input`, in all of its spellings, into items."""

from typing import cast, get_args

from msgspec import UNSET, Struct

from coordinator.api.content import join_parts, unreadable_part
from coordinator.api.conversation import past_call
from coordinator.api.errors import invalid, required, unsupported
from coordinator.api.responses import items
from coordinator.api.responses.compaction import summary_in
from coordinator.api.responses.items import ToolSpec
from coordinator.api.wire import RawValue

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
_DETAILS = ("low", "high", "original")


class InputPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: str | None = None
    file_data: str | None = None
    file_url: str | None = None
    filename: str | None = None


class InputItem(Struct):
    """The fields of every kind of item, since an unknown kind must be refused by its name."""

    type: str | None = None
    id: str | None = None
    role: str | None = None
    content: str | list[InputPart] | None = None
    phase: items.Phase | None = None
    summary: list[InputPart] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: RawValue = None
    input: str | None = None
    output: str | list[InputPart] | None = None
    action: items.WebAction | None = None
    tools: list[ToolSpec] | None = None
    tool_calls: RawValue = None  # read only to be refused

    @property
    def kind(self) -> str:
        is_reference = self.id and self.role is None and self.content is None
        return self.type or ("item_reference" if is_reference else "message")


def read_item(given: InputItem, item_id: str, field: str) -> items.Item:
    match given.kind:
        case "message":
            return _message(given, item_id, field)
        case "reasoning":
            return items.ReasoningItem(
                id=item_id,
                content=[items.ReasoningText(t) for t in _texts(given.content, f"{field}.content")],
                summary=[items.SummaryText(t) for t in _texts(given.summary, f"{field}.summary")],
            )
        case "function_call" | "custom_tool_call" | "tool_search_call":
            return _call(given, item_id, field)
        case "function_call_output" | "custom_tool_call_output" | "tool_search_output":
            return _result(given, item_id, field)
        case "compaction" | "compaction_summary":
            content = required(given.encrypted_content, f"{field}.encrypted_content")
            summary_in(content, f"{field}.encrypted_content")
            return items.CompactionItem(id=item_id, encrypted_content=content)
        case "compaction_trigger":
            raise invalid(field, "a compaction_trigger must be the last item.")
        case "additional_tools":
            return items.AdditionalTools(id=item_id, tools=given.tools or [])
        case "web_search_call":
            return items.WebSearchCall(id=item_id, action=given.action or items.WebAction("search"))
    raise unsupported(f"{field}.type", f"an item of the type {given.kind!r:.60}")


def _message(given: InputItem, item_id: str, field: str) -> items.MessageItem:
    role = required(given.role, f"{field}.role")
    if role == "tool" or given.tool_calls:
        cure = "Send calls and results as function_call and function_call_output items."
        raise invalid(field, f"this is a Chat Completions message. {cure}")
    if role not in get_args(items.Role):
        known = ", ".join(get_args(items.Role))
        raise invalid(f"{field}.role", f"{role!r:.60} is not one of {known}.")
    if role != "assistant":
        required(given.content, f"{field}.content")
    parts: list[items.InputContent | items.OutputText] = [
        items.OutputText(part.text)
        if role == "assistant" and type(part) is items.InputText
        else part
        for part in _parts(given.content, f"{field}.content")
    ]
    phase = given.phase or UNSET
    return items.MessageItem(id=item_id, role=cast(items.Role, role), content=parts, phase=phase)


def _call(given: InputItem, item_id: str, field: str) -> items.CallItem:
    call_id = required(given.call_id, f"{field}.call_id")
    if given.kind == "tool_search_call":
        return items.ToolSearchCall(id=item_id, call_id=call_id, arguments=given.arguments)
    name, namespace = required(given.name or None, f"{field}.name"), given.namespace or UNSET
    if given.kind == "custom_tool_call":
        return items.CustomCall(
            id=item_id, call_id=call_id, name=name, namespace=namespace, input=given.input or ""
        )
    arguments = past_call(call_id, name, given.arguments).arguments
    return items.FunctionCall(
        id=item_id, call_id=call_id, name=name, namespace=namespace, arguments=arguments
    )


def _result(given: InputItem, item_id: str, field: str) -> items.Item:
    # A result may name its tool instead of its call.
    call_id = given.call_id or "" if given.name else required(given.call_id, f"{field}.call_id")
    if given.kind == "tool_search_output":
        return items.ToolSearchOutput(id=item_id, call_id=call_id, tools=given.tools or [])
    kind = items.FunctionOutput if given.kind == "function_call_output" else items.CustomOutput
    parts = _parts(required(given.output, f"{field}.output"), f"{field}.output")
    texts = [part.text for part in parts if isinstance(part, items.InputText)]
    output = join_parts(texts) if len(texts) == len(parts) else parts
    return kind(id=item_id, call_id=call_id, name=given.name or UNSET, output=output)


def _parts(content: str | list[InputPart] | None, field: str) -> list[items.InputContent]:
    if isinstance(content, str):
        return [items.InputText(content)]
    return [_part(part, f"{field}[{index}]") for index, part in enumerate(content or ())]


def _part(part: InputPart, field: str) -> items.InputContent:
    if part.type == "input_image":
        return items.InputImage(part.image_url, part.detail if part.detail in _DETAILS else "auto")
    if part.type == "input_file":
        return items.InputFile(part.file_data, part.file_url, part.filename)
    return items.InputText(_text(part, field))


def _texts(content: str | list[InputPart] | None, field: str) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [_text(part, f"{field}[{index}]") for index, part in enumerate(content or ())]


def _text(part: InputPart, field: str) -> str:
    if part.type == "refusal":
        return required(part.refusal, f"{field}.refusal")
    if part.type not in _TEXT_PARTS:
        raise unreadable_part(field, part.type)
    return required(part.text, f"{field}.text")

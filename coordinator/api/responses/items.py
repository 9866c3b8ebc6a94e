"""The items that a conversation is made of, as they are sent and as they are stored."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from coordinator.api.logprobs import Logprob
from coordinator.api.responses.specs import ToolSpec

Status = Literal["in_progress", "completed", "incomplete"]
Role = Literal["user", "assistant", "system", "developer"]


class InputText(Struct, tag="input_text"):
    text: str


class Citation(Struct, tag="url_citation"):
    url: str
    title: str
    start_index: int
    end_index: int


class OutputText(Struct, tag="output_text"):
    text: str
    annotations: list[Citation] = []
    logprobs: list[Logprob] = []


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class SummaryText(Struct, tag="summary_text"):
    text: str


class _Item(Struct, kw_only=True):
    id: str
    status: Status = "completed"


class MessageItem(_Item, tag="message", kw_only=True):
    role: Role
    content: list[InputText | OutputText] = []


class ReasoningItem(_Item, tag="reasoning", kw_only=True):
    summary: list[SummaryText] = []
    content: list[ReasoningText] = []


class FunctionCall(_Item, tag="function_call", kw_only=True):
    call_id: str
    name: str
    namespace: str | UnsetType = UNSET
    arguments: str


class CustomCall(_Item, tag="custom_tool_call", kw_only=True):
    call_id: str
    name: str
    namespace: str | UnsetType = UNSET
    input: str


class FunctionOutput(_Item, tag="function_call_output", kw_only=True):
    call_id: str
    name: str | UnsetType = UNSET
    output: str


class CustomOutput(FunctionOutput, tag="custom_tool_call_output", kw_only=True):
    pass


class ToolSearchCall(_Item, tag="tool_search_call", kw_only=True):
    """The model asks the client for tools that it has held back."""

    call_id: str
    execution: Literal["client"] = "client"
    arguments: Any


class ToolSearchOutput(_Item, tag="tool_search_output", kw_only=True):
    call_id: str
    execution: Literal["client"] = "client"
    tools: list[ToolSpec]


class AdditionalTools(_Item, tag="additional_tools", kw_only=True):
    role: Literal["developer"] = "developer"
    tools: list[ToolSpec]


class WebSource(Struct, tag="url"):
    url: str


class WebAction(Struct, omit_defaults=True):
    type: str  # search, open_page or find_in_page
    query: str | None = None
    url: str | None = None
    pattern: str | None = None
    sources: list[WebSource] | None = None


class WebSearchCall(Struct, tag="web_search_call", kw_only=True):
    id: str
    status: Status | Literal["failed"] = "completed"
    action: WebAction


CallItem = FunctionCall | CustomCall | ToolSearchCall
OutputItem = MessageItem | ReasoningItem | CallItem | WebSearchCall
Item = OutputItem | FunctionOutput | CustomOutput | ToolSearchOutput | AdditionalTools

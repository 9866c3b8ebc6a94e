"""A conversation's items and tools, as they are sent and as they are stored."""

import re
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from coordinator.api.limits import MAX_TOOLS
from coordinator.api.tools import ToolMode, ToolName
from coordinator.api.wire import RawObject, RawValue, new_id
from coordinator.api.writer import Logprob

Status = Literal["in_progress", "completed", "incomplete"]
Role = Literal["user", "assistant", "system", "developer"]
Phase = Literal["commentary", "final_answer"]

_RESPONSE = "resp_"
_ITEM = re.compile(r"[a-z]+_([0-9a-f]{24})[0-9a-f]{6}")
_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "web_search_call": "ws",
    "compaction": "cmp",
}


class InputFormat(Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class SearchFilters(Struct, omit_defaults=True):
    allowed_domains: list[str] | None = None
    blocked_domains: list[str] | None = None


class ToolSpec(Struct, omit_defaults=True):
    """The fields of every kind of tool, since an unknown kind must be refused by its name."""

    type: str
    name: ToolName | None = None
    description: str | None = None
    parameters: RawObject | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    tools: "list[ToolSpec] | None" = None
    execution: Literal["server", "client"] | None = None
    external_web_access: bool | None = None
    filters: SearchFilters | None = None


class ToolChoice(Struct, omit_defaults=True):
    """One tool, or with the type `allowed_tools`, several."""

    type: str
    name: str | None = None
    namespace: str | None = None
    mode: ToolMode | None = None
    tools: "Annotated[list[ToolChoice], Meta(max_length=MAX_TOOLS)] | None" = None


class InputText(Struct, tag="input_text"):
    text: str


class InputImage(Struct, tag="input_image"):
    image_url: str | None
    detail: str


class InputFile(Struct, tag="input_file", omit_defaults=True):
    file_data: str | None = None
    file_url: str | None = None
    filename: str | None = None


InputContent = InputText | InputImage | InputFile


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
    content: list[InputContent | OutputText] = []
    phase: Phase | UnsetType = UNSET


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
    output: str | list[InputContent]  # a list only if it holds an image or a file


class CustomOutput(FunctionOutput, tag="custom_tool_call_output", kw_only=True):
    pass


class ToolSearchCall(_Item, tag="tool_search_call", kw_only=True):
    """The model asks the client for tools that it has held back."""

    call_id: str
    execution: Literal["client"] = "client"
    arguments: RawValue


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


class CompactionItem(Struct, tag="compaction", kw_only=True):
    id: str
    encrypted_content: str


CallItem = FunctionCall | CustomCall | ToolSearchCall
OutputItem = MessageItem | ReasoningItem | CallItem | WebSearchCall | CompactionItem
Item = OutputItem | FunctionOutput | CustomOutput | ToolSearchOutput | AdditionalTools


class Ids:
    """An item's id holds its response's, so a reference to an item needs no index."""

    def __init__(self) -> None:
        self.response = new_id(_RESPONSE)
        self._count = 0

    def item(self, kind: str) -> str:
        self._count += 1
        stem = self.response.removeprefix(_RESPONSE)
        return f"{_PREFIXES.get(kind, 'item')}_{stem}{self._count:06x}"


def response_of(item_id: str) -> str | None:
    match = _ITEM.fullmatch(item_id)
    return _RESPONSE + match[1] if match else None

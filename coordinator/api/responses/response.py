"""The response object: the request's settings, the output, and how it ended."""

import time
from typing import Literal

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from coordinator.api.responses.items import OutputItem, Status, ToolChoice, ToolSpec
from coordinator.api.responses.request import EffortOptions, ResponseRequest, TextOptions
from coordinator.api.responses.tool_set import ToolSet
from coordinator.api.tools import ToolMode
from coordinator.api.writer import ServingStats
from coordinator.errors import ApiError
from coordinator.events import Usage

IncompleteReason = Literal["max_output_tokens", "max_messages"]


class InputTokens(Struct):
    cached_tokens: int
    cache_write_tokens: int = 0


class OutputTokens(Struct):
    reasoning_tokens: int


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: InputTokens
    output_tokens: int
    output_tokens_details: OutputTokens
    total_tokens: int


class Incomplete(Struct):
    reason: IncompleteReason


class ResponseFailure(Struct):
    code: str
    message: str


class ResponseObject(Struct, kw_only=True):
    id: str
    object: Literal["response"] = "response"
    created_at: int
    completed_at: int | None = None
    status: Status | Literal["failed"] = "in_progress"
    error: ResponseFailure | None = None
    incomplete_details: Incomplete | None = None
    model: str
    output: list[OutputItem] = []
    usage: ResponseUsage | None = None
    instructions: str | None
    previous_response_id: str | None
    tools: list[ToolSpec]
    tool_choice: ToolMode | ToolChoice
    parallel_tool_calls: bool
    max_tool_calls: int | None
    max_output_tokens: int | None
    reasoning: EffortOptions
    text: TextOptions
    truncation: str
    temperature: float | None
    top_p: float | None
    top_logprobs: int
    background: bool = False
    store: bool
    metadata: dict[str, str]
    warnings: list[str]  # what was asked for and not done
    tutti: ServingStats | UnsetType = UNSET


def new_response(
    response_id: str, model: str, body: ResponseRequest, tools: ToolSet
) -> ResponseObject:
    wanted = body.text_format
    if wanted.type == "json_schema" and not wanted.name:
        wanted = replace(wanted, name="response")
    return ResponseObject(
        id=response_id,
        created_at=int(time.time()),
        model=model,
        instructions=body.instructions,
        previous_response_id=body.previous_response_id,
        tools=tools.specs,
        tool_choice=_choice(body.tool_choice or "auto"),
        parallel_tool_calls=body.parallel_tool_calls is not False,
        max_tool_calls=body.max_tool_calls,
        max_output_tokens=body.max_output_tokens,
        reasoning=EffortOptions(body.effort),
        text=TextOptions(wanted),
        truncation=body.truncation or "disabled",
        temperature=body.temperature,
        top_p=body.top_p,
        top_logprobs=body.top_logprobs or 0,
        store=body.store is not False,
        metadata=body.metadata or {},
        warnings=list(tools.left_out.values()),
    )


def _choice(choice: ToolMode | ToolChoice) -> ToolMode | ToolChoice:
    """In the spellings that OpenAI's types allow in a response."""
    if not isinstance(choice, ToolChoice) or choice.type in ("function", "custom"):
        return choice
    if choice.type == "allowed_tools":
        return replace(choice, mode=choice.mode or "auto")
    if choice.type.startswith("web_search"):
        return ToolChoice("web_search_preview")
    return ToolChoice("allowed_tools", mode="required", tools=[choice])


def usage_of(usage: Usage) -> ResponseUsage:
    return ResponseUsage(
        input_tokens=usage.prompt_tokens,
        input_tokens_details=InputTokens(usage.cached_tokens),
        output_tokens=usage.completion_tokens,
        output_tokens_details=OutputTokens(usage.reasoning_tokens),
        total_tokens=usage.prompt_tokens + usage.completion_tokens,
    )


def failure_of(error: ApiError) -> ResponseFailure:
    """Codex compacts on the first of these codes, gives up on the last, and retries the rest."""
    if error.code == "context_length_exceeded":
        return ResponseFailure(error.code, error.message)
    if error.status == 429:
        return ResponseFailure("rate_limit_exceeded", error.message)
    code = "server_error" if error.status >= 500 else "invalid_prompt"
    return ResponseFailure(code, error.message)

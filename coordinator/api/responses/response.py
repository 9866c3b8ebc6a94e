"""The response object: the request's settings, the output, and how it ended."""

import time
from typing import Any, Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict, replace

from coordinator.api.reasoning import Effort
from coordinator.api.responses.items import OutputItem, Status, ToolChoice
from coordinator.api.responses.request import ResponseRequest
from coordinator.api.responses.tool_set import ToolSet
from coordinator.api.sampling import first_set
from coordinator.api.tools import ToolMode
from coordinator.api.wire import encode
from coordinator.api.writer import ServingStats
from coordinator.errors import ApiError
from coordinator.events import Usage
from tutti_proto.generation_pb2 import Sampling

IncompleteReason = Literal["max_output_tokens", "max_messages"]

# What the Open Responses schema requires of a tool or a text format, by its type, if not given.
_REQUIRED: dict[str, dict[str, object]] = {
    "function": {"description": None, "parameters": None, "strict": None},
    "json_schema": {"name": "response", "description": None, "strict": False},
}
# For a setting that neither the request nor the model names.
_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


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


class ResponseReasoning(Struct):
    effort: Effort | None
    summary: None = None


class ResponseText(Struct):
    format: dict[str, Any]


class ResponseObject(Struct, kw_only=True):
    id: str
    object: Literal["response"] = "response"
    created_at: int
    completed_at: int | None = None
    status: Status | Literal["queued", "failed", "cancelled"] = "in_progress"
    error: ResponseFailure | None = None
    incomplete_details: Incomplete | None = None
    model: str
    output: list[OutputItem] = []
    usage: ResponseUsage | None = None
    instructions: str | None
    previous_response_id: str | None
    tools: list[dict[str, Any]]
    tool_choice: ToolMode | ToolChoice
    parallel_tool_calls: bool
    max_tool_calls: int | None
    max_output_tokens: int | None
    reasoning: ResponseReasoning
    text: ResponseText
    truncation: str
    temperature: float
    top_p: float
    presence_penalty: float
    frequency_penalty: float
    top_logprobs: int
    background: bool
    service_tier: Literal["default"] = "default"
    safety_identifier: str | None
    prompt_cache_key: str | None
    store: bool
    metadata: dict[str, str]
    warnings: list[str]  # what was asked for and not done
    tutti: ServingStats | UnsetType = UNSET


def new_response(
    response_id: str, model: str, body: ResponseRequest, tools: ToolSet, defaults: Sampling
) -> ResponseObject:
    # The protocol's floats have 32 bits, so 0.7 would read 0.699999988.
    known = {f.name: round(value, 6) for f, value in defaults.ListFields() if f.name in _NEUTRAL}
    sampling: dict[str, Any] = {
        name: first_set(getattr(body, name), known.get(name), neutral)
        for name, neutral in _NEUTRAL.items()
    }
    return ResponseObject(
        id=response_id,
        created_at=int(time.time()),
        model=model,
        instructions=body.instructions,
        previous_response_id=body.previous_response_id,
        tools=[_filled(asdict(spec)) for spec in tools.specs],
        tool_choice=_choice(body.tool_choice or "auto"),
        parallel_tool_calls=body.parallel_tool_calls is not False,
        max_tool_calls=body.max_tool_calls,
        max_output_tokens=body.max_output_tokens,
        reasoning=ResponseReasoning(body.effort),
        text=ResponseText(_filled(asdict(body.text_format))),
        truncation=body.truncation or "disabled",
        **sampling,
        top_logprobs=body.top_logprobs or 0,
        background=bool(body.background),
        safety_identifier=body.safety_identifier,
        prompt_cache_key=body.prompt_cache_key,
        store=body.store is not False,
        metadata=body.metadata or {},
        warnings=list(tools.left_out.values()),
    )


def upgraded(stored: msgspec.Raw) -> msgspec.Raw:
    """A response of the first release gains the fields that the schema requires."""
    if "service_tier" in msgspec.json.decode(stored, type=dict[str, msgspec.Raw]):
        return stored
    old = msgspec.json.decode(stored)
    old |= {name: first_set(old.get(name), neutral) for name, neutral in _NEUTRAL.items()}
    old |= {"service_tier": "default", "safety_identifier": None, "prompt_cache_key": None}
    old["tools"] = [_filled(tool) for tool in old["tools"]]
    old["text"]["format"] = _filled(old["text"]["format"])
    old["reasoning"]["summary"] = None
    return msgspec.Raw(encode(old))


def _filled(fields: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in fields.items() if value is not None}
    return _REQUIRED.get(fields["type"], {}) | given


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

"""A Responses body, and the request that it means."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct

from coordinator.api.conversation import normalise
from coordinator.api.errors import required
from coordinator.api.reasoning import Effort, set_reasoning
from coordinator.api.responses.inputs import InputItem
from coordinator.api.responses.items import ToolChoice, ToolSpec
from coordinator.api.sampling import Positive, SamplingOptions, Stops, TopLogprobs, new_request
from coordinator.api.tools import ANY_OBJECT, ToolMode, set_response_schema
from coordinator.api.validation import UnsupportedOptions
from coordinator.api.wire import RawObject
from tutti_proto.cluster_pb2 import ModelInfo
from tutti_proto.generation_pb2 import Message, Request

Metadata = Annotated[dict[str, Annotated[str, Meta(max_length=512)]], Meta(max_length=16)]


class TextFormat(Struct):
    type: Literal["text", "json_object", "json_schema"] = "json_schema"
    name: str | None = None
    description: str | None = None
    schema: RawObject | None = None
    strict: bool | None = None


class TextOptions(Struct):
    format: TextFormat | None = None


class EffortOptions(Struct):
    effort: Effort | None = None


class ResponseRequest(SamplingOptions, kw_only=True):
    model: str | None = None
    input: str | list[InputItem] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[ToolSpec] | None = None
    tool_choice: ToolMode | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    max_tool_calls: Positive | None = None
    max_output_tokens: Positive | None = None
    reasoning: EffortOptions | None = None
    text: TextOptions | None = None
    truncation: Literal["auto", "disabled"] | None = None
    include: list[str] | None = None
    top_logprobs: TopLogprobs | None = None
    store: bool | None = None
    stream: bool | None = None
    background: bool | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: Metadata | None = None
    stop: Stops | None = None
    chat_template_kwargs: RawObject | None = None

    unsupported_options: ClassVar[UnsupportedOptions] = {
        **dict.fromkeys(("conversation", "prompt", "context_management", "moderation"), ()),
        # Chat Completions' names, which would otherwise be ignored as unknown.
        **dict.fromkeys(("messages", "response_format"), ()),
    }

    def input_items(self) -> list[InputItem]:
        given = self.input if self.previous_response_id else required(self.input, "input")
        return [InputItem(role="user", content=given)] if isinstance(given, str) else given or []

    @property
    def effort(self) -> Effort | None:
        return self.reasoning.effort if self.reasoning else None

    @property
    def text_format(self) -> TextFormat:
        return (self.text and self.text.format) or TextFormat("text")


def request_for(
    body: ResponseRequest, model: ModelInfo, messages: list[Message], max_tokens: int | None
) -> Request:
    """All but the tools."""
    request = new_request(body, max_tokens, body.stop)
    request.call_pieces = bool(body.stream)
    request.chat.CopyFrom(normalise(messages, "input"))
    set_reasoning(request.chat, model, body.effort, None, body.chat_template_kwargs)
    if body.top_logprobs or "message.output_text.logprobs" in (body.include or ()):
        request.top_logprobs = body.top_logprobs or 0
    wanted = body.text_format
    if wanted.type == "json_schema":
        schema = required(wanted.schema, "text.format.schema")
        set_response_schema(request, schema, wanted.strict, wanted.description)
    elif wanted.type == "json_object":
        set_response_schema(request, ANY_OBJECT)
    return request

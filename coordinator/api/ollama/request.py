"""Ollama's chat and generate bodies, and the requests that they mean."""

from typing import ClassVar, Literal

from msgspec import Struct

from coordinator.api.content import content_fields
from coordinator.api.conversation import normalise
from coordinator.api.errors import unsupported
from coordinator.api.openai.chat_messages import (
    ChatMessage,
    ChatTool,
    OllamaImages,
    chat_messages,
    chat_tools,
    ollama_images,
)
from coordinator.api.reasoning import Effort, set_reasoning
from coordinator.api.sampling import (
    SamplingOptions,
    Stops,
    TopLogprobs,
    ask_for_logprobs,
    new_request,
)
from coordinator.api.tools import ANY_OBJECT, offer_tools, set_response_schema
from coordinator.api.validation import UnsupportedOptions
from coordinator.api.wire import RawObject
from tutti_proto.cluster_pb2 import ModelInfo
from tutti_proto.generation_pb2 import ROLE_SYSTEM, ROLE_USER, Message, Request


class OllamaOptions(SamplingOptions, kw_only=True):
    num_predict: int | None = None
    stop: Stops | None = None


class OllamaRequest(Struct, kw_only=True):
    model: str | None = None
    stream: bool | None = None
    format: Literal["", "json"] | RawObject | None = None
    options: OllamaOptions | None = None
    think: bool | Effort | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    keep_alive: float | str | None = None

    unsupported_options: ClassVar[UnsupportedOptions] = {
        "options.mirostat": (0,),
        "options.typical_p": (1,),
        "options.tfs_z": (1,),
    }


class OllamaChatRequest(OllamaRequest, kw_only=True):
    messages: list[ChatMessage] | None = None
    tools: list[ChatTool] | None = None


class GenerateRequest(OllamaRequest, kw_only=True):
    prompt: str | None = None
    system: str | None = None
    images: OllamaImages | None = None
    raw: bool | None = None

    unsupported_options: ClassVar[UnsupportedOptions] = {
        **OllamaRequest.unsupported_options,
        **dict.fromkeys(("suffix", "template", "context"), ()),
        **dict.fromkeys(("width", "height", "steps"), (0,)),
    }


def chat_request(body: OllamaChatRequest, model: ModelInfo) -> Request:
    request = _conversation(body, model, chat_messages(body.messages or []))
    offer_tools(request, chat_tools(body.tools))
    return request


def generate_request(body: GenerateRequest, model: ModelInfo) -> Request:
    if body.raw:
        if body.images:
            raise unsupported("images", "an image in a raw prompt", "Remove `raw`.")
        request = _request(body)
        request.raw.text = body.prompt or ""
        return request
    system = [Message(role=ROLE_SYSTEM, content=body.system)] if body.system else []
    content = content_fields([*ollama_images(body.images, "images"), body.prompt])
    return _conversation(body, model, [*system, Message(role=ROLE_USER, **content)])


def _conversation(body: OllamaRequest, model: ModelInfo, messages: list[Message]) -> Request:
    request = _request(body)
    request.chat.CopyFrom(normalise(messages))
    if isinstance(body.think, str):
        set_reasoning(request.chat, model, effort=body.think)
    else:
        set_reasoning(request.chat, model, thinking=body.think)
    return request


def _request(body: OllamaRequest) -> Request:
    options = body.options or OllamaOptions()
    limit = max(options.num_predict or 0, 0) or None  # -1 and -2 mean no limit
    request = new_request(options, limit, options.stop)
    if body.format:
        set_response_schema(request, body.format if isinstance(body.format, dict) else ANY_OBJECT)
    ask_for_logprobs(request, body.logprobs, body.top_logprobs)
    return request

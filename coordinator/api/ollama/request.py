"""Ollama's chat and generate bodies, and the requests that they mean."""

from typing import ClassVar, Literal

from coordinator.api.content import content_fields
from coordinator.api.conversation import ROLES, normalise
from coordinator.api.errors import invalid, unsupported
from coordinator.api.ollama.body import OllamaBody
from coordinator.api.ollama.keep_alive import KeepAlive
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
    TokenId,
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
    # Ollama takes any number. One past its range counts as the nearest.
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repeat_last_n: int | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    num_predict: int | None = None
    stop: Stops | None = None


class PastMessage(ChatMessage):
    role: str  # type: ignore[assignment]  # in any letter case


class OllamaRequest(OllamaBody, kw_only=True):
    stream: bool | None = None
    format: Literal["", "json"] | RawObject | None = None
    options: OllamaOptions | None = None
    think: bool | Effort | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    keep_alive: KeepAlive | None = None
    truncate: bool | None = None

    unsupported_options: ClassVar[UnsupportedOptions] = {
        "options.mirostat": (0,),
        "options.tfs_z": (1,),
    }


class OllamaChatRequest(OllamaRequest, kw_only=True):
    messages: list[PastMessage] | None = None
    tools: list[ChatTool] | None = None


class GenerateRequest(OllamaRequest, kw_only=True):
    prompt: str | None = None
    system: str | None = None
    images: OllamaImages | None = None
    raw: bool | None = None
    suffix: str | None = None
    context: list[TokenId] | None = None

    unsupported_options: ClassVar[UnsupportedOptions] = {
        **OllamaRequest.unsupported_options,
        "template": (),
        **dict.fromkeys(("width", "height", "steps"), (0,)),
    }


def chat_request(body: OllamaChatRequest, model: ModelInfo) -> Request:
    messages = body.messages or []
    for index, message in enumerate(messages):
        role = message.role.strip().lower()
        if role not in ROLES:
            problem = f"{message.role!r:.80} is not one of {', '.join(ROLES)}."
            raise invalid(f"messages[{index}].role", problem)
        message.role = role
    request = _conversation(body, model, chat_messages([*messages]))
    offer_tools(request, chat_tools(body.tools))
    return request


def generate_request(body: GenerateRequest, model: ModelInfo) -> Request:
    if body.raw or body.suffix:
        request = _raw_request(body)
    else:
        system = [Message(role=ROLE_SYSTEM, content=body.system)] if body.system else []
        content = content_fields([*ollama_images(body.images, "images"), body.prompt])
        request = _conversation(body, model, [*system, Message(role=ROLE_USER, **content)])
        request.chat.context.extend(body.context or ())
    request.return_tokens = not (body.raw or body.suffix or body.images)
    return request


def _raw_request(body: GenerateRequest) -> Request:
    """As in Ollama, a raw prompt is sent as it is, even if there is a suffix."""
    kind = "raw" if body.raw else "suffix"
    for field, value in (("images", body.images), ("context", body.context)):
        if value:
            raise unsupported(field, f"this field with `{kind}`", "Remove one of them.")
    request = _request(body)
    request.raw.text = body.prompt or ""
    if not body.raw:
        request.raw.infill.suffix = body.suffix or ""
    return request


def _conversation(body: OllamaRequest, model: ModelInfo, messages: list[Message]) -> Request:
    request = _request(body)
    request.chat.CopyFrom(normalise(messages))
    request.chat.truncate = body.truncate is not False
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

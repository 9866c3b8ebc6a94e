"""Ollama's /api/chat and /api/generate."""

import re

from starlette.responses import Response

from coordinator.api.endpoint import Endpoint
from coordinator.api.errors import unsupported
from coordinator.api.exchange import Exchange
from coordinator.api.ollama.models import untagged
from coordinator.api.ollama.reply import Line, LineWriter
from coordinator.api.ollama.request import (
    GenerateRequest,
    OllamaChatRequest,
    OllamaRequest,
    chat_request,
    generate_request,
)
from coordinator.api.wire import NDJSON
from tutti_proto.cluster_pb2 import ModelInfo
from tutti_proto.generation_pb2 import RawPrompt, Request

_FIELD_NAMES = {"response_format": "format", "reasoning_effort": "think", "stop": "options.stop"}


async def ollama_chat(exchange: Exchange, body: OllamaChatRequest) -> Response | Line:
    """Answer a conversation, in Ollama's dialect. Without messages, load the model."""
    model = exchange.model(untagged(exchange, body.model))
    writer = LineWriter(body.model or model.name, chat=True)
    if not body.messages:
        return await _load(exchange, body, model, writer)
    return exchange.generate(model, [chat_request(body, model)], writer, body.stream is not False)


async def ollama_generate(exchange: Exchange, body: GenerateRequest) -> Response | Line:
    """Answer one prompt, in Ollama's dialect. Without a prompt, load the model."""
    model = exchange.model(untagged(exchange, body.model))
    writer = LineWriter(body.model or model.name, chat=False)
    if not body.prompt:
        return await _load(exchange, body, model, writer)
    request = generate_request(body, model)
    return exchange.generate(model, [request], writer, body.stream is not False)


async def _load(
    exchange: Exchange, body: OllamaRequest, model: ModelInfo, writer: LineWriter
) -> Line:
    if re.fullmatch(r"0(\.0)?[a-z]*", str(body.keep_alive)):
        cure = "Unload a model from the dashboard."
        raise unsupported("keep_alive", "unloading by request", cure)
    # Any request loads its model, and this is the cheapest.
    await exchange.render(model, Request(raw=RawPrompt(text=".")))
    return writer.loaded()


ENDPOINTS = (
    Endpoint("POST", "/api/chat", ollama_chat, OllamaChatRequest, Line, NDJSON, _FIELD_NAMES),
    Endpoint(
        "POST",
        "/api/generate",
        ollama_generate,
        GenerateRequest,
        Line,
        NDJSON,
        _FIELD_NAMES | {"messages": "prompt"},
    ),
)

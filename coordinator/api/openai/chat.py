"""Chat Completions, and the prompt that a chat request renders to."""

from msgspec import Struct
from starlette.responses import Response

from coordinator.api.endpoint import Endpoint
from coordinator.api.exchange import Exchange
from coordinator.api.openai.chat_reply import ChatCompletion, ChatWriter
from coordinator.api.openai.chat_request import ChatRequest, chat_request
from coordinator.api.sampling import fan_out
from coordinator.api.wire import SSE


class RenderedPrompt(Struct):
    prompt: str


async def create_chat_completion(exchange: Exchange, body: ChatRequest) -> Response:
    """Answer a conversation."""
    model = exchange.model(body.model)
    requests = fan_out(chat_request(body, model), body.n or 1)
    writer = ChatWriter(body, model.name, exchange.services.settings.reasoning_field)
    return exchange.generate(model, requests, writer, body.stream)


async def apply_template(exchange: Exchange, body: ChatRequest) -> RenderedPrompt:
    """Show the prompt that a Chat Completions request gives the model."""
    model = exchange.model(body.model)
    rendered = await exchange.render(model, chat_request(body, model))
    return RenderedPrompt(rendered.text)


ENDPOINTS = (
    Endpoint(
        "POST", "/v1/chat/completions", create_chat_completion, ChatRequest, ChatCompletion, SSE
    ),
    Endpoint("POST", "/apply-template", apply_template, ChatRequest, RenderedPrompt),
)

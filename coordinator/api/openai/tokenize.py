"""Tokenizing, as llama-server's and vLLM's clients ask for it."""

from typing import ClassVar

from msgspec import Struct

from coordinator.api.endpoint import Endpoint
from coordinator.api.errors import invalid
from coordinator.api.exchange import Exchange
from coordinator.api.openai.chat_messages import ChatMessage
from coordinator.api.openai.chat_request import ChatRequest, chat_request
from coordinator.api.sampling import first_set
from coordinator.api.validation import Lacking
from tutti_proto.generation_pb2 import RawPrompt, Request


class TokenizeRequest(ChatRequest, kw_only=True):
    """Give `content` (no BOS by default), `prompt` (with it) or a chat request's `messages`."""

    content: str | None = None
    prompt: str | None = None
    messages: list[ChatMessage] = []  # noqa: RUF012  (msgspec copies an empty default)
    add_special: bool | None = None
    add_special_tokens: bool | None = None

    lacking: ClassVar[Lacking] = {
        **ChatRequest.lacking,
        "with_pieces": (False,),
        "return_token_strs": (False,),
        "parse_special": (True,),
    }


class Tokens(Struct):
    tokens: list[int]
    count: int
    max_model_len: int


async def tokenize(exchange: Exchange, body: TokenizeRequest) -> Tokens:
    """Give the token ids of a text or a conversation."""
    model = exchange.model(body.model)
    text = body.prompt if body.content is None else body.content
    if text is not None:
        special = first_set(body.add_special, body.add_special_tokens, body.content is None)
        request = Request(raw=RawPrompt(text=text, bare=not special))
    elif body.messages:
        request = chat_request(body, model)
    else:
        raise invalid("content", "one of content, prompt and messages is required.")
    tokens = list((await exchange.render(model, request)).tokens)
    return Tokens(tokens, len(tokens), model.context)


ENDPOINTS = (Endpoint("POST", "/tokenize", tokenize, TokenizeRequest, Tokens),)

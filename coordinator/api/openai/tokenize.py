"""Tokenizing and rendering, as llama-server's and vLLM's clients ask for them."""

from typing import ClassVar

from msgspec import Struct

from coordinator.api.context import RequestContext
from coordinator.api.endpoint import APIRouter
from coordinator.api.errors import invalid
from coordinator.api.openai.chat_messages import ChatMessage
from coordinator.api.openai.chat_request import ChatRequest, chat_request
from coordinator.api.sampling import first_set
from coordinator.api.validation import UnsupportedOptions
from tutti_proto.generation_pb2 import RawPrompt, Request

router = APIRouter()


class TokenizeRequest(ChatRequest, kw_only=True):
    """Give `content` (no BOS by default), `prompt` (with it) or a chat request's `messages`."""

    content: str | None = None
    prompt: str | None = None
    messages: list[ChatMessage] = []  # noqa: RUF012  (msgspec copies an empty default)
    add_special: bool | None = None
    add_special_tokens: bool | None = None

    unsupported_options: ClassVar[UnsupportedOptions] = {
        **ChatRequest.unsupported_options,
        "with_pieces": (False,),
        "return_token_strs": (False,),
        "parse_special": (True,),
    }


class Tokens(Struct):
    tokens: list[int]
    count: int
    max_model_len: int


class RenderedPrompt(Struct):
    prompt: str


@router.add("POST", "/apply-template")
async def apply_template(ctx: RequestContext, body: ChatRequest) -> RenderedPrompt:
    """Show the prompt that a Chat Completions request gives the model."""
    model = ctx.model(body.model)
    rendered = await ctx.render(model, await ctx.translate(model, chat_request, body, model))
    return RenderedPrompt(rendered.text)


@router.add("POST", "/tokenize")
async def tokenize(ctx: RequestContext, body: TokenizeRequest) -> Tokens:
    """Give the token ids of a text or a conversation."""
    model = ctx.model(body.model)
    text = body.prompt if body.content is None else body.content
    if text is not None:
        special = first_set(body.add_special, body.add_special_tokens, body.content is None)
        request = Request(raw=RawPrompt(text=text, bare=not special))
    elif body.messages:
        request = await ctx.translate(model, chat_request, body, model)
    else:
        raise invalid("content", "one of content, prompt and messages is required.")
    tokens = list((await ctx.render(model, request)).tokens)
    return Tokens(tokens, len(tokens), model.context)

"""Tokenizing and rendering, as llama-server's and vLLM's clients ask for them."""

from collections.abc import Sequence
from typing import ClassVar

from msgspec import Struct

from coordinator.api.context import RequestContext
from coordinator.api.endpoint import APIRouter
from coordinator.api.errors import invalid, unsupported
from coordinator.api.llama_server.models import served_model
from coordinator.api.llama_server.prompts import Mixed, mixed_prompt
from coordinator.api.openai.chat_messages import ChatMessage
from coordinator.api.openai.chat_request import ChatRequest, chat_request
from coordinator.api.openai.options import prepare
from coordinator.api.responses import InputTokenCount
from coordinator.api.sampling import TokenId, first_set
from coordinator.api.validation import UnsupportedOptions
from tutti_proto.cluster_pb2 import ModelInfo
from tutti_proto.generation_pb2 import RawPrompt, Rendered, Request

router = APIRouter()


class TokenizeRequest(ChatRequest, kw_only=True):
    """Give `content` (no BOS by default), `prompt` (with it) or a chat request's `messages`."""

    content: Mixed | None = None
    prompt: str | None = None
    messages: list[ChatMessage] = []  # noqa: RUF012  (msgspec copies an empty default)
    add_special: bool | None = None
    add_special_tokens: bool | None = None
    parse_special: bool | None = None
    with_pieces: bool | None = None

    unsupported_options: ClassVar[UnsupportedOptions] = {
        **ChatRequest.unsupported_options,
        "return_token_strs": (False,),
    }


class Piece(Struct):
    id: int
    piece: str | list[int]  # bytes, if they are not whole characters


class Tokens(Struct):
    tokens: list[int | Piece]
    count: int
    max_model_len: int


class DetokenizeRequest(Struct):
    tokens: list[TokenId] | None = None
    model: str | None = None


class Detokenized(Struct):
    content: str


class RenderedPrompt(Struct):
    prompt: str


@router.add("POST", "/apply-template")
async def apply_template(ctx: RequestContext, body: ChatRequest) -> RenderedPrompt:
    """Show the prompt that a Chat Completions request gives the model."""
    return RenderedPrompt((await _render_chat(ctx, served_model(ctx, body.model), body)).text)


@router.add(
    "POST", "/v1/chat/completions/input_tokens", aliases=("/chat/completions/input_tokens",)
)
async def count_chat_tokens(ctx: RequestContext, body: ChatRequest) -> InputTokenCount:
    """Count the tokens of a Chat Completions request's prompt."""
    rendered = await _render_chat(ctx, ctx.model(body.model), body)
    return InputTokenCount(input_tokens=len(rendered.tokens))


@router.add("POST", "/tokenize")
async def tokenize(ctx: RequestContext, body: TokenizeRequest) -> Tokens:
    """Give the token ids of a text or a conversation."""
    model = _tokenizing_model(ctx, body.model)
    given = body.prompt if body.content is None else body.content
    if given is not None:
        raw = await ctx.offload(mixed_prompt, given, "content")
        raw.bare = not first_set(body.add_special, body.add_special_tokens, body.content is None)
        raw.plain = body.parse_special is False
        rendered = await ctx.render(model, Request(raw=raw))
    elif body.messages:
        rendered = await _render_chat(ctx, model, body)
        if body.with_pieces:
            rendered = await _spell(ctx, model, rendered.tokens)
    else:
        raise invalid("content", "one of content, prompt and messages is required.")
    tokens: list[int | Piece]
    tokens = await ctx.offload(_pieces, rendered) if body.with_pieces else list(rendered.tokens)
    return Tokens(tokens, len(tokens), model.context)


@router.add("POST", "/detokenize", prompt="tokens")
async def detokenize(ctx: RequestContext, body: DetokenizeRequest) -> Detokenized:
    """Give the text of token ids."""
    model = _tokenizing_model(ctx, body.model)
    return Detokenized((await _spell(ctx, model, body.tokens or ())).text)


def _tokenizing_model(ctx: RequestContext, name: str | None) -> ModelInfo:
    """Any kind of model has tokens, so one that is loaded alone is meant."""
    if len(loaded := ctx.services.cluster.loaded()) == 1:
        return served_model(ctx, name, lambda model: model.name in loaded)
    return served_model(ctx, name)


async def _render_chat(ctx: RequestContext, model: ModelInfo, body: ChatRequest) -> Rendered:
    await prepare(ctx, model, body)
    return await ctx.render(model, await ctx.translate(model, chat_request, body, model))


async def _spell(ctx: RequestContext, model: ModelInfo, tokens: Sequence[int]) -> Rendered:
    return await ctx.render(model, Request(raw=RawPrompt(tokens=tokens, bare=True)))


def _pieces(rendered: Rendered) -> list[int | Piece]:
    if len(rendered.pieces) != len(rendered.tokens):
        raise unsupported("with_pieces", "this option on an older node", "Upgrade the node.")
    return list(map(_piece, rendered.tokens, rendered.pieces))


def _piece(token: int, piece: bytes) -> Piece:
    try:
        return Piece(token, piece.decode())
    except UnicodeDecodeError:
        return Piece(token, list(piece))

"""Ollama's /api/embed, and the older /api/embeddings."""

import time

from msgspec import Struct

from coordinator.api.context import RequestContext
from coordinator.api.endpoint import APIRouter
from coordinator.api.inputs import Inputs, json_vectors, raw_prompts
from coordinator.api.limits import MAX_EMBEDDING_INPUTS
from coordinator.api.ollama.body import OllamaBody
from coordinator.api.ollama.keep_alive import KeepAlive, granted, load_or_unload
from coordinator.api.sampling import Count
from tutti_proto.generation_pb2 import Embed, Embeddings

router = APIRouter()


class EmbedRequest(OllamaBody):
    input: Inputs | None = None
    truncate: bool | None = None
    dimensions: Count | None = None
    keep_alive: KeepAlive | None = None


class EmbedReply(Struct):
    model: str
    embeddings: list[list[float]]
    prompt_eval_count: int
    total_duration: int
    load_duration: int = 0


class SingleEmbedRequest(OllamaBody):
    prompt: str | None = None
    keep_alive: KeepAlive | None = None


class SingleEmbedReply(Struct):
    embedding: list[float]


@router.add("POST", "/api/embed")
async def ollama_embed(ctx: RequestContext, body: EmbedRequest) -> EmbedReply:
    """Give a unit vector for each input. One over the context is cut, unless told otherwise."""
    began = time.monotonic_ns()
    model = ctx.model(body.model)
    result = Embeddings()
    if body.input:
        inputs = await ctx.offload(raw_prompts, body.input, "input", MAX_EMBEDDING_INPUTS)
        embed = Embed(inputs=inputs, truncate=body.truncate is not False)
        result = await ctx.embed(model, embed, granted(ctx, body.keep_alive))
    else:
        await load_or_unload(ctx, model, body.keep_alive)
    vectors = await ctx.offload(json_vectors, result, body.dimensions or None)
    elapsed = time.monotonic_ns() - began
    return EmbedReply(body.model or model.name, vectors, result.prompt_tokens, elapsed)


@router.add("POST", "/api/embeddings")
async def ollama_embed_one(ctx: RequestContext, body: SingleEmbedRequest) -> SingleEmbedReply:
    """Give a unit vector for one prompt."""
    reply = await ollama_embed(
        ctx, EmbedRequest(body.model, body.prompt, keep_alive=body.keep_alive)
    )
    return SingleEmbedReply(reply.embeddings[0] if reply.embeddings else [])

"""Embeddings in llama-server's own shape."""

from typing import ClassVar

from msgspec import Struct

from coordinator.api.context import RequestContext
from coordinator.api.endpoint import APIRouter
from coordinator.api.errors import required
from coordinator.api.inputs import json_vectors
from coordinator.api.limits import MAX_EMBEDDING_INPUTS
from coordinator.api.llama_server.models import served_model
from coordinator.api.llama_server.prompts import Prompts, read_prompts
from coordinator.api.openai.embeddings import EmbeddingRequest, refuse_empty
from coordinator.api.sampling import Positive, first_set
from coordinator.api.validation import UnsupportedOptions
from tutti_proto.generation_pb2 import Embed

router = APIRouter()


class NativeEmbeddingRequest(Struct):
    content: Prompts | None = None
    input: Prompts | None = None
    model: str | None = None
    dimensions: Positive | None = None

    unsupported_options: ClassVar[UnsupportedOptions] = EmbeddingRequest.unsupported_options


class NativeEmbedding(Struct):
    index: int
    embedding: list[list[float]]  # one row, since the tokens are always pooled


@router.add("POST", "/embedding", aliases=("/embeddings",))
async def embed_content(ctx: RequestContext, body: NativeEmbeddingRequest) -> list[NativeEmbedding]:
    """Give a unit vector for each input, in llama-server's shape."""
    model = served_model(ctx, body.model, lambda each: each.embedding_size)
    field = "content" if body.input is None else "input"
    ctx.field_names = dict.fromkeys(("messages", "prompt", "input"), field)
    given: Prompts = required(first_set(body.input, body.content), field)
    inputs = await ctx.offload(read_prompts, given, field, MAX_EMBEDDING_INPUTS)
    refuse_empty(inputs, field)
    result = await ctx.embed(model, Embed(inputs=inputs))
    vectors = await ctx.offload(json_vectors, result, body.dimensions)
    return [NativeEmbedding(index, [vector]) for index, vector in enumerate(vectors)]

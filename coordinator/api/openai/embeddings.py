"""Embeddings."""

from typing import ClassVar, Literal

from msgspec import Struct

from coordinator.api.context import RequestContext
from coordinator.api.endpoint import APIRouter
from coordinator.api.errors import invalid
from coordinator.api.inputs import Inputs, json_vectors, raw_prompts
from coordinator.api.limits import MAX_EMBEDDING_INPUTS
from coordinator.api.sampling import Positive
from coordinator.api.validation import UnsupportedOptions
from tutti_proto.generation_pb2 import Embed, RawPrompt

router = APIRouter(messages="input", prompt="input")


class EmbeddingRequest(Struct):
    input: Inputs
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Positive | None = None

    unsupported_options: ClassVar[UnsupportedOptions] = {"embd_normalize": (2,)}


class Embedding(Struct, tag_field="object", tag="embedding"):
    index: int
    embedding: list[float] | str


class EmbeddingUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(Struct, tag_field="object", tag="list"):
    model: str
    data: list[Embedding]
    usage: EmbeddingUsage


@router.add("POST", "/v1/embeddings")
async def create_embeddings(ctx: RequestContext, body: EmbeddingRequest) -> EmbeddingList:
    """Give a unit vector for each input."""
    model = ctx.model(body.model)
    inputs = await ctx.offload(raw_prompts, body.input, "input", MAX_EMBEDDING_INPUTS)
    refuse_empty(inputs, "input")
    result = await ctx.embed(model, Embed(inputs=inputs))
    vectors = await ctx.offload(
        json_vectors, result, body.dimensions, body.encoding_format == "base64"
    )
    data = [Embedding(index, vector) for index, vector in enumerate(vectors)]
    usage = EmbeddingUsage(result.prompt_tokens, result.prompt_tokens)
    return EmbeddingList(model.name, data, usage)


def refuse_empty(inputs: list[RawPrompt], field: str) -> None:
    if not all(each.text or each.tokens or each.parts for each in inputs):
        raise invalid(field, "an empty string has no embedding. Leave it out.")

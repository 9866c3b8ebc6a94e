"""Raw prompts and embedding inputs, and the vectors that come back."""

import base64
import math
from array import array
from collections.abc import Iterable
from typing import Any

import msgspec

from coordinator.api.context import RequestContext
from coordinator.api.errors import invalid
from coordinator.api.sampling import TokenId
from coordinator.api.wire import encode
from tutti_proto.cluster_pb2 import ModelInfo
from tutti_proto.generation_pb2 import Embeddings, RawPrompt, Request

# A text, a list of token ids, or a list of either.
Inputs = str | list[str | TokenId | list[TokenId]]


def raw_prompts(inputs: Inputs, field: str, most: int) -> list[RawPrompt]:
    if isinstance(inputs, str):
        return [RawPrompt(text=inputs)]
    tokens = [item for item in inputs if isinstance(item, int)]
    if tokens and len(tokens) == len(inputs):
        return [RawPrompt(tokens=tokens)]
    if not 0 < len(inputs) <= most:
        raise invalid(field, f"expected 1 to {most} items, got {len(inputs)}.")
    prompts = []
    for index, item in enumerate(inputs):
        if isinstance(item, int) or item == []:
            raise invalid(f"{field}[{index}]", "expected a string or a non-empty list of tokens.")
        prompts.append(RawPrompt(text=item) if isinstance(item, str) else RawPrompt(tokens=item))
    return prompts


async def prompt_texts(
    ctx: RequestContext, model: ModelInfo, prompts: Iterable[RawPrompt]
) -> list[str]:
    """Each prompt as text. A worker spells out those that were given in tokens."""
    return [
        (await ctx.render(model, Request(raw=prompt))).text
        if prompt.tokens or prompt.parts
        else prompt.text
        for prompt in prompts
    ]


def json_vectors(result: Embeddings, dimensions: int | None, as_base64: bool = False) -> list[Any]:
    """Each is encoded by itself, since one call for them all would hold the GIL too long."""
    vectors = (_vector(packed, dimensions) for packed in result.vectors)
    if as_base64:
        return [base64.b64encode(values).decode() for values in vectors]
    return [msgspec.Raw(encode(values.tolist())) for values in vectors]


def _vector(packed: bytes, dimensions: int | None) -> "array[float]":
    """A worker's unit vector, cut to its first `dimensions` values and scaled back to length 1."""
    values = array("f", packed)
    if dimensions is None or dimensions == len(values):
        return values
    if dimensions > len(values):
        raise invalid("dimensions", f"this model's vectors have only {len(values)}.")
    length = math.hypot(*values[:dimensions]) or 1.0
    return array("f", [value / length for value in values[:dimensions]])

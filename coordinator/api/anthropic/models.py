"""Models as Anthropic's clients know them. They ask at the same path as OpenAI's."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from coordinator.api.wire import timestamp
from tutti_proto.cluster_pb2 import ModelInfo


class AnthropicModel(Struct, tag="model"):
    id: str
    display_name: str
    created_at: str
    max_input_tokens: int
    max_tokens: int
    lifecycle: Literal["active"] = "active"


class AnthropicModels(Struct):
    data: list[AnthropicModel]
    first_id: str | None
    last_id: str | None
    has_more: bool = False


def anthropic_model(model: ModelInfo) -> AnthropicModel:
    created = timestamp(model.modified)
    return AnthropicModel(model.name, model.name, created, model.context, model.context)


def anthropic_models(models: Sequence[ModelInfo]) -> AnthropicModels:
    first, last = (models[0].name, models[-1].name) if models else (None, None)
    return AnthropicModels([anthropic_model(model) for model in models], first, last)

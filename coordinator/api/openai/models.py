"""The models that the cluster serves, with their resolved capabilities."""

from typing import Literal

from msgspec import Struct

from coordinator.api.endpoint import Endpoint
from coordinator.api.exchange import Exchange
from coordinator.api.wire import timestamp
from tutti_proto.cluster_pb2 import ModelInfo


class Capabilities(Struct):
    reasoning: bool
    reasoning_toggleable: bool
    reasoning_efforts: list[str]
    default_reasoning_effort: str | None
    tools: bool
    builtin_tools: list[str]
    embedding_size: int | None


class Model(Struct, kw_only=True):
    """Anthropic's clients ask at the same path, so this has their fields too."""

    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "tutti"
    loaded: bool
    context_length: int
    max_model_len: int  # the same, where clients written for vLLM look
    capabilities: Capabilities
    type: Literal["model"] = "model"
    display_name: str
    created_at: str
    lifecycle: Literal["active"] = "active"


class ModelList(Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[Model]
    has_more: bool = False


async def list_models(exchange: Exchange) -> ModelList:
    """List the models that are loaded or can be loaded on request."""
    cluster = exchange.services.cluster
    loaded = cluster.loaded()
    models = [_describe(model, loaded) for model in cluster.models()]
    # Many clients take the first.
    return ModelList(data=sorted(models, key=lambda model: not model.loaded))


async def get_model(exchange: Exchange) -> Model:
    """Describe one model, by its name or an alias."""
    cluster = exchange.services.cluster
    return _describe(cluster.resolve(exchange.http.path_params["model"]), cluster.loaded())


def _describe(model: ModelInfo, loaded: set[str]) -> Model:
    return Model(
        id=model.name,
        created=model.modified,
        loaded=model.name in loaded,
        context_length=model.context,
        max_model_len=model.context,
        capabilities=Capabilities(
            reasoning=model.reasons,
            reasoning_toggleable=model.toggleable,
            reasoning_efforts=list(model.efforts),
            default_reasoning_effort=model.default_effort or None,
            tools=model.calls_tools,
            builtin_tools=list(model.builtin_tools),
            embedding_size=model.embedding_size or None,
        ),
        display_name=model.name,
        created_at=timestamp(model.modified),
    )


ENDPOINTS = (
    Endpoint("GET", "/v1/models", list_models, reply=ModelList),
    Endpoint("GET", "/v1/models/{model:path}", get_model, reply=Model),
)

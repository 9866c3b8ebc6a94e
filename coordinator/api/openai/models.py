"""The models that the cluster serves, with their resolved capabilities."""

from typing import Literal

from msgspec import Struct

from coordinator.api.anthropic.models import (
    AnthropicModels,
    anthropic_model,
    anthropic_models,
)
from coordinator.api.endpoint import Endpoint
from coordinator.api.exchange import Exchange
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
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "tutti"
    loaded: bool
    context_length: int
    max_model_len: int  # the same, where clients written for vLLM look
    capabilities: Capabilities


class ModelList(Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[Model]


async def list_models(exchange: Exchange) -> ModelList | AnthropicModels:
    """List the models that are loaded or can be loaded on request."""
    cluster = exchange.services.cluster
    loaded = cluster.loaded()
    # Many clients take the first.
    models = sorted(cluster.models(), key=lambda model: model.name not in loaded)
    if _from_anthropic_client(exchange):
        return anthropic_models(models)
    return ModelList(data=[_describe(model, loaded) for model in models])


async def get_model(exchange: Exchange) -> Struct:
    """Describe one model, by its name or an alias."""
    if not (name := exchange.http.path_params["model"]):
        return await list_models(exchange)
    model = exchange.present_model(name)
    if _from_anthropic_client(exchange):
        return anthropic_model(model)
    return _describe(model, exchange.services.cluster.loaded())


def _from_anthropic_client(exchange: Exchange) -> bool:
    return "anthropic-version" in exchange.http.headers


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
    )


ENDPOINTS = (
    Endpoint("GET", "/v1/models", list_models, reply=ModelList),
    Endpoint("GET", "/v1/models/{model:path}", get_model, reply=Model),
)

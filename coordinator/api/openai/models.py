"""The served models. Anthropic's clients ask at the same path as OpenAI's."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from coordinator.api.context import RequestContext
from coordinator.api.endpoint import APIRouter
from coordinator.api.wire import timestamp
from tutti_proto.cluster_pb2 import ModelInfo

router = APIRouter()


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


class Capabilities(Struct):
    reasoning: bool
    reasoning_toggleable: bool
    reasoning_efforts: list[str]
    default_reasoning_effort: str | None
    tools: bool
    builtin_tools: list[str]
    vision: bool
    embedding_size: int | None
    reranking: bool


class ModelMeta(Struct):
    """Where clients written for llama-server look. Both lengths are the context as served."""

    n_ctx: int
    n_ctx_train: int
    size: int


class OpenAIModel(Struct, kw_only=True):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "tutti"
    loaded: bool
    context_length: int
    max_model_len: int  # the same, where clients written for vLLM look
    capabilities: Capabilities
    meta: ModelMeta


class ModelList(Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[OpenAIModel]


@router.add("GET", "/v1/models", ModelList)
async def list_models(ctx: RequestContext) -> ModelList | AnthropicModels:
    """List the models that are loaded or can be loaded on request."""
    loaded = ctx.services.cluster.loaded()
    # Many clients take the first.
    models = sorted(ctx.models(), key=lambda model: model.name not in loaded)
    if _from_anthropic_client(ctx):
        return anthropic_models(models)
    return ModelList(data=[_describe(model, loaded) for model in models])


@router.add("GET", "/v1/models/{model:path}", OpenAIModel)
async def get_model(ctx: RequestContext) -> Struct:
    """Describe one model, by its name or an alias."""
    if not (name := ctx.http.path_params["model"]):
        return await list_models(ctx)
    model = ctx.known_model(name)
    if _from_anthropic_client(ctx):
        return anthropic_model(model)
    return _describe(model, ctx.services.cluster.loaded())


def _from_anthropic_client(ctx: RequestContext) -> bool:
    return "anthropic-version" in ctx.http.headers


def _describe(model: ModelInfo, loaded: set[str]) -> OpenAIModel:
    return OpenAIModel(
        id=model.name,
        created=model.modified,
        loaded=model.name in loaded,
        context_length=model.context,
        max_model_len=model.context,
        meta=ModelMeta(model.context, model.context, model.size_bytes),
        capabilities=Capabilities(
            reasoning=model.reasons,
            reasoning_toggleable=model.toggleable,
            reasoning_efforts=list(model.efforts),
            default_reasoning_effort=model.default_effort or None,
            tools=model.calls_tools,
            builtin_tools=list(model.builtin_tools),
            vision=model.vision,
            embedding_size=model.embedding_size or None,
            reranking=model.reranks,
        ),
    )

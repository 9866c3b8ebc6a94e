"""The model that a request means, and what llama-server's clients ask about it and the server."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from msgspec import Struct

from coordinator.api.context import RequestContext
from coordinator.api.endpoint import APIRouter
from coordinator.cluster.members import Worker
from coordinator.errors import ApiError
from tutti_proto.cluster_pb2 import ModelDefaults, ModelInfo
from tutti_proto.generation_pb2 import Request

router = APIRouter()

RANDOM_SEED = 2**32 - 1


def generates(model: ModelInfo) -> bool:
    return not (model.embedding_size or model.reranks)


def served_model(
    ctx: RequestContext, name: str | None, suits: Callable[[ModelInfo], object] = generates
) -> ModelInfo:
    """llama-server has one model, so its clients send any name or none.

    They get the only model that `suits` the route, or the only such one that is loaded.
    """
    known, loaded = ctx.models(), ctx.services.cluster.loaded()
    suitable = [model for model in known if suits(model)] or known
    candidates = [model for model in suitable if model.name in loaded] or suitable
    only = candidates[0] if len(candidates) == 1 else None
    if only and not name:
        return only
    try:
        return ctx.model(name)
    except ApiError as error:
        if not only or error.code != "model_not_found":
            raise
    ctx.warnings.append(f"model: {name!r:.80} does not exist, so {only.name!r} answered.")
    return only


def defaults_of(ctx: RequestContext, model: ModelInfo) -> ModelDefaults:
    """Empty unless the model is loaded."""
    hellos = (worker.hello for worker in _workers(ctx, model))
    return next((hello.defaults for hello in hellos if hello.HasField("defaults")), ModelDefaults())


def _workers(ctx: RequestContext, model: ModelInfo) -> list[Worker]:
    pool = ctx.services.cluster.registry.pools.get(model.name)
    return list(pool.workers.values()) if pool else []


def generation_settings(request: Request, defaults: ModelDefaults) -> dict[str, Any]:
    """The settings in force, by llama-server's names."""
    sampling = {
        field.name.replace("repetition", "repeat"): value
        for source in (defaults.sampling, request.sampling)
        for field, value in source.ListFields()
        if field.name != "logit_bias"
    }
    limit = next((s.max_tokens for s in (request, defaults) if s.HasField("max_tokens")), -1)
    return {
        **{"seed": RANDOM_SEED, "typical_p": 1.0, "repeat_last_n": -1} | sampling,
        "n_predict": limit,
        "max_tokens": limit,
        "stop": list(request.stop or defaults.stop),
        "ignore_eos": request.ignore_eos,
        "n_probs": request.top_logprobs,
        "grammar": request.grammar,
    }


class DefaultSettings(Struct):
    n_ctx: int
    params: dict[str, Any]


class Modalities(Struct):
    vision: bool
    audio: bool = False
    video: bool = False


class TemplateCapabilities(Struct):
    supports_tools: bool
    supports_tool_calls: bool
    supports_reasoning_effort: bool
    reasoning_effort_levels: list[str]


class Props(Struct, kw_only=True):
    """The template, its markers and the sampling defaults are known once the model is loaded."""

    default_generation_settings: DefaultSettings
    total_slots: int
    model_alias: str
    model_path: str  # the name again: a node's paths are not for clients
    model_ftype: str
    modalities: Modalities
    chat_template: str
    chat_template_caps: TemplateCapabilities
    bos_token: str
    eos_token: str
    build_info: str = f"tutti-{version('tutti-runner')}"
    is_sleeping: bool
    endpoint_slots: bool = False
    endpoint_props: bool = False


@router.add("GET", "/props")
async def get_props(ctx: RequestContext) -> Props:
    """Describe the model that `?model=` names, or else the first that is loaded."""
    loaded = ctx.services.cluster.loaded()
    models = sorted(ctx.models(), key=lambda each: (each.name not in loaded, not generates(each)))
    if not models:
        raise ApiError(503, "No node has joined with a model yet.", code="no_worker")
    model = served_model(ctx, ctx.http.query_params.get("model") or models[0].name)
    defaults, tools = defaults_of(ctx, model), model.calls_tools
    return Props(
        default_generation_settings=DefaultSettings(
            model.context, generation_settings(Request(), defaults)
        ),
        total_slots=sum(worker.slots for worker in _workers(ctx, model)),
        model_alias=model.name,
        model_path=model.name,
        model_ftype=model.quantization,
        modalities=Modalities(model.vision),
        chat_template=defaults.template,
        chat_template_caps=TemplateCapabilities(
            tools, tools, bool(model.efforts), list(model.efforts)
        ),
        bos_token=defaults.bos,
        eos_token=defaults.eos,
        is_sleeping=model.name not in loaded,
    )


@router.add("GET", "/v1/health")
async def get_health(_: RequestContext) -> dict[str, str]:
    """Answer 200 while the process lives."""
    return {"status": "ok"}


@router.add("GET", "/lora-adapters")
async def list_lora_adapters(_: RequestContext) -> list[Any]:
    """List the adapters, of which there are none."""
    return []

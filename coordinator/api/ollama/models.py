"""Ollama's model lists and descriptions."""

import hashlib
from contextlib import suppress
from importlib.metadata import version

from msgspec import Struct
from msgspec.structs import asdict

from coordinator.api.context import RequestContext
from coordinator.api.endpoint import APIRouter
from coordinator.api.llama_server.models import defaults_of, generates
from coordinator.api.ollama.body import OllamaBody
from coordinator.api.wire import json_text, timestamp
from coordinator.cluster.registry import LATEST, Registry
from coordinator.errors import ApiError
from tutti_proto.cluster_pb2 import ModelDefaults, ModelInfo

router = APIRouter()

# Clients compare this with Ollama's releases to decide whether to use tools and thinking.
_OLLAMA_VERSION = "0.15.0"
_NEVER = "2999-01-01T00:00:00Z"


class Details(Struct, kw_only=True):
    family: str
    families: list[str]
    quantization_level: str
    format: str = ""  # one name may stand for both GGUF and safetensors weights
    parameter_size: str = ""
    parent_model: str = ""


class Tag(Struct):
    name: str
    model: str
    modified_at: str
    size: int
    digest: str
    details: Details
    context_length: int
    capabilities: list[str]


class LoadedTag(Tag):
    expires_at: str
    size_vram: int


class Tags(Struct):
    models: list[Tag]


class LoadedTags(Struct):
    models: list[LoadedTag]


class ModelRequest(OllamaBody):
    name: str | None = None  # the older name of `model`


class ShowReply(Struct):
    modified_at: str
    details: Details
    model_info: dict[str, str | int]
    capabilities: list[str]
    template: str
    system: str
    parameters: str
    modelfile: str = ""


class Version(Struct):
    version: str
    tutti: str


@router.add("GET", "/api/tags")
async def ollama_tags(ctx: RequestContext) -> Tags:
    """List the models that are loaded or can be loaded on request, and their aliases."""
    registry = ctx.services.cluster.registry
    tags = [_tag(registry, model.name, model) for model in ctx.models()]
    aliases = {}
    for alias, _ in registry.aliases:
        if not (set(alias) & set("*?[") or registry.known(alias)):
            with suppress(ApiError):  # its model is absent, or not for this caller
                tag = _tag(registry, alias, ctx.known_model(alias))
                aliases[tag.name] = tag
    return Tags(tags + list(aliases.values()))


@router.add("GET", "/api/ps")
async def ollama_ps(ctx: RequestContext) -> LoadedTags:
    """List the loaded models, with the memory that each takes on all nodes together."""
    registry = ctx.services.cluster.registry
    loaded = registry.loaded()
    return LoadedTags([_loaded_tag(registry, m) for m in ctx.models() if m.name in loaded])


@router.add("POST", "/api/show")
async def ollama_show(ctx: RequestContext, body: ModelRequest) -> ShowReply:
    """Describe one model. Its template and defaults are known while it is loaded."""
    model = ctx.known_model(body.model or body.name)
    architecture = model.architecture or "unknown"
    info: dict[str, str | int] = {
        "general.architecture": architecture,
        "general.basename": model.name,
        f"{architecture}.context_length": model.context,
    }
    if model.embedding_size:
        info[f"{architecture}.embedding_length"] = model.embedding_size
    defaults = defaults_of(ctx, model)
    return ShowReply(
        modified_at=timestamp(model.modified),
        details=_details(model),
        model_info=info,
        capabilities=_capabilities(model),
        template=defaults.template,
        system=defaults.system,
        parameters=_parameters(defaults),
    )


@router.add("GET", "/api/version")
async def ollama_version(_: RequestContext) -> Version:
    """Give the Ollama release that clients may assume, and Tutti's own."""
    return Version(_OLLAMA_VERSION, version("tutti-runner"))


def _tag(registry: Registry, name: str, model: ModelInfo) -> Tag:
    if ":" not in name.rpartition("/")[2] and not registry.known(name + LATEST):
        name += LATEST
    return Tag(
        name=name,
        model=name,
        modified_at=timestamp(model.modified),
        size=model.size_bytes,
        digest=digest(model.name),
        details=_details(model),
        context_length=model.context,
        capabilities=_capabilities(model),
    )


def _loaded_tag(registry: Registry, model: ModelInfo) -> LoadedTag:
    workers = registry.pool(model.name).workers
    ends = [offer.expires for node, offer in registry.offers(model.name) if node.name in workers]
    tag = _tag(registry, model.name, model)
    tag.size = sum(worker.hello.memory_bytes or model.size_bytes for worker in workers.values())
    return LoadedTag(
        **asdict(tag),
        expires_at=timestamp(max(ends)) if ends and min(ends) > 0 else _NEVER,
        size_vram=sum(worker.hello.gpu_bytes for worker in workers.values()),
    )


def digest(name: str) -> str:
    """Of the name, since it may stand for other weights on each engine."""
    return hashlib.sha256(name.encode()).hexdigest()


def _capabilities(model: ModelInfo) -> list[str]:
    has = {
        "completion": generates(model),
        "embedding": model.embedding_size,
        "insert": model.infills,
        "vision": model.vision,
        "tools": model.calls_tools,
        "thinking": model.reasons,
    }
    return [name for name, present in has.items() if present]


def _parameters(defaults: ModelDefaults) -> str:
    """A line for each, as after PARAMETER in a Modelfile."""
    names = ("temperature", "top_k", "top_p", "min_p")
    sampling = defaults.sampling
    lines = [
        f"{field.name} {value:g}" for field, value in sampling.ListFields() if field.name in names
    ]
    if defaults.HasField("max_tokens"):
        lines.append(f"num_predict {defaults.max_tokens}")
    return "\n".join(lines + [f"stop {json_text(text)}" for text in defaults.stop])


def _details(model: ModelInfo) -> Details:
    family = model.architecture
    return Details(family=family, families=[family], quantization_level=model.quantization)

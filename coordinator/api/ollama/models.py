"""Ollama's model lists and descriptions."""

import hashlib
from importlib.metadata import version

from msgspec import Struct

from coordinator.api.context import RequestContext
from coordinator.api.endpoint import APIRouter
from coordinator.api.wire import timestamp
from tutti_proto.cluster_pb2 import ModelInfo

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


class Tag(Struct, omit_defaults=True):
    name: str
    model: str
    modified_at: str
    size: int
    digest: str
    details: Details
    context_length: int
    expires_at: str | None = None


class Tags(Struct):
    models: list[Tag]


class ShowRequest(Struct):
    model: str | None = None
    name: str | None = None  # the older name of `model`


class ShowReply(Struct):
    modified_at: str
    details: Details
    model_info: dict[str, str | int]
    capabilities: list[str]
    template: str = ""
    parameters: str = ""
    modelfile: str = ""


class Version(Struct):
    version: str
    tutti: str


def untagged(ctx: RequestContext, name: str | None) -> str | None:
    """Ollama's clients add `:latest` to a name without a tag."""
    if not name or any(model.name == name for model in ctx.services.cluster.models()):
        return name
    return name.removesuffix(":latest") or name


@router.add("GET", "/api/tags")
async def ollama_tags(ctx: RequestContext) -> Tags:
    """List the models that are loaded or can be loaded on request."""
    return Tags([_tag(model) for model in ctx.services.cluster.models()])


@router.add("GET", "/api/ps")
async def ollama_ps(ctx: RequestContext) -> Tags:
    """List the loaded models. None expires by time."""
    cluster = ctx.services.cluster
    loaded = cluster.loaded()
    return Tags([_tag(model, _NEVER) for model in cluster.models() if model.name in loaded])


@router.add("POST", "/api/show")
async def ollama_show(ctx: RequestContext, body: ShowRequest) -> ShowReply:
    """Describe one model."""
    model = ctx.known_model(untagged(ctx, body.model or body.name))
    architecture = model.architecture or "unknown"
    info: dict[str, str | int] = {
        "general.architecture": architecture,
        "general.basename": model.name,
        f"{architecture}.context_length": model.context,
    }
    if model.embedding_size:
        info[f"{architecture}.embedding_length"] = model.embedding_size
    has = {
        "completion": not model.embedding_size,
        "embedding": model.embedding_size,
        "vision": model.vision,
        "tools": model.calls_tools,
        "thinking": model.reasons,
    }
    capabilities = [name for name, present in has.items() if present]
    return ShowReply(timestamp(model.modified), _details(model), info, capabilities)


@router.add("GET", "/api/version")
async def ollama_version(_: RequestContext) -> Version:
    """Give the Ollama release that clients may assume, and Tutti's own."""
    return Version(_OLLAMA_VERSION, version("tutti-runner"))


def _tag(model: ModelInfo, expires_at: str | None = None) -> Tag:
    return Tag(
        name=model.name,
        model=model.name,
        modified_at=timestamp(model.modified),
        size=model.size_bytes,
        digest=hashlib.sha256(model.name.encode()).hexdigest(),
        details=_details(model),
        context_length=model.context,
        expires_at=expires_at,
    )


def _details(model: ModelInfo) -> Details:
    family = model.architecture
    return Details(family=family, families=[family], quantization_level=model.quantization)

"""Ollama's /api/pull: a node's download, as lines of progress."""

from collections.abc import AsyncIterator

from msgspec import Struct
from starlette.responses import Response, StreamingResponse

from coordinator.api.context import RequestContext
from coordinator.api.endpoint import APIRouter
from coordinator.api.errors import OllamaError, required
from coordinator.api.limits import MAX_MODEL_NAME
from coordinator.api.ollama.models import ModelRequest, digest
from coordinator.api.wire import NDJSON, one_line
from coordinator.cluster.commands import pull_model
from coordinator.errors import ApiError
from tutti_proto.cluster_pb2 import Offer

router = APIRouter()


class Progress(Struct, omit_defaults=True):
    status: str
    digest: str | None = None
    total: int | None = None
    completed: int | None = None


_SUCCESS = Progress("success")


class PullRequest(ModelRequest):
    stream: bool | None = None


@router.add("POST", "/api/pull", Progress, NDJSON)
async def ollama_pull(ctx: RequestContext, body: PullRequest) -> Response | Progress:
    """Succeed at once if a node has the model. Otherwise, for an admin, download a card's."""
    name = required(body.model or body.name or None, "model")[:MAX_MODEL_NAME]
    registry = ctx.services.cluster.registry
    model = registry.target(name)
    ctx.caller.check_model(model)
    if registry.find(model) is None:
        ctx.caller.check_admin(f"No node has {model!r:.260}, and downloading a model")
    # An alias may hide a card of that name, which only an admin's pull fetches.
    progress = _progress(pull_model(registry, name if ctx.caller.admin else model))
    if body.stream is not False:
        return StreamingResponse(_lines(progress), media_type=NDJSON)
    async for _ in progress:
        pass
    return _SUCCESS


async def _progress(offers: AsyncIterator[Offer]) -> AsyncIterator[Progress]:
    yield Progress("pulling manifest")
    async for offer in offers:
        if total := offer.pull_total_bytes:
            sha = digest(offer.model.name)  # Ollama's command draws a bar for each digest
            yield Progress(f"pulling {sha[:12]}", f"sha256:{sha}", total, offer.pulled_bytes)
        elif offer.load_stage:
            yield Progress(offer.load_stage)
    yield _SUCCESS


async def _lines(progress: AsyncIterator[Progress]) -> AsyncIterator[bytes]:
    try:
        async for line in progress:
            yield one_line(line) + b"\n"
    except ApiError as error:
        yield one_line(OllamaError(error.message)) + b"\n"

"""The page's files, and the one route that only it needs."""

from typing import Annotated

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from coordinator.api.body import read_json
from coordinator.dashboard.files import file_routes
from coordinator.errors import ApiError
from tutti_proto.ipc import JobError
from tutti_proto.ipc.pool import Pool

_RENDER_SECONDS = 20.0


class Markdown(Struct):
    text: Annotated[str, Meta(max_length=1_000_000)]


def routes() -> list[Route]:
    # Two, so that one text that is slow to highlight does not hold up every other page.
    renderers = Pool("coordinator.dashboard.markdown.render", 2)

    async def render(request: Request) -> Response:
        text = (await read_json(request, Markdown)).text
        try:
            tree = await renderers.call_async("render", text, gives=bytes, seconds=_RENDER_SECONDS)
        except (JobError, TimeoutError):
            raise ApiError(422, "This text cannot be formatted. Show it as it is.") from None
        return Response(tree, media_type="application/json")

    return [Route("/api/dashboard/markdown", render, methods=["POST"]), *file_routes()]

"""The page's files, read once from the installed package, and the routes that only it needs."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from coordinator.api.body import read_json
from coordinator.api.endpoint import Endpoint
from coordinator.dashboard.chat import ChatBody, chat
from coordinator.errors import ApiError
from coordinator.services import Services
from tutti_proto.ipc import JobError
from tutti_proto.ipc.pool import Pool

_RENDER_SECONDS = 20.0
_FOLDER = Path(__file__).with_name("static")
# Not from the system's tables: a browser refuses a module whose type they get wrong.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_ALIASES = {"index.html": "/", "icon.svg": "/favicon.ico"}
# Trusted Types with no policy: no string can become markup, even through a bug in our script.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # after an upgrade, old and new modules must not mix
}


@dataclass(frozen=True)
class _File:
    content: bytes
    media_type: str

    async def serve(self, request: Request) -> Response:
        tag = f'"{hashlib.sha256(self.content).hexdigest()[:20]}"'
        headers = _HEADERS | {"ETag": tag}
        if tag in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        return Response(self.content, headers=headers, media_type=self.media_type)


class _MarkdownBody(Struct):
    text: Annotated[str, Meta(max_length=1_000_000)]


def routes(services: Services) -> list[Route]:
    # Two, so that one text that is slow to highlight does not hold up every other page.
    renderers = Pool("coordinator.dashboard.markdown.render", 2)

    async def render(request: Request) -> Response:
        text = (await read_json(request, _MarkdownBody)).text
        try:
            tree = await renderers.call_async("render", text, gives=bytes, seconds=_RENDER_SECONDS)
        except (JobError, TimeoutError):
            raise ApiError(422, "This text cannot be formatted. Show it as it is.") from None
        return Response(tree, media_type="application/json")

    routes = [
        Route("/api/dashboard/markdown", render, methods=["POST"]),
        Endpoint("POST", "/api/dashboard/chat", chat, ChatBody).route(services),
    ]
    for path in _FOLDER.rglob("*"):
        if path.suffix in _TYPES:
            name = path.relative_to(_FOLDER).as_posix()
            file = _File(path.read_bytes(), _TYPES[path.suffix])
            routes.append(Route(_ALIASES.get(name, f"/static/{name}"), file.serve))
    return routes

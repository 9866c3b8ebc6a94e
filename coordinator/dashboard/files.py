"""The page's own files, read once from the installed package."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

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
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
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


def file_routes() -> list[Route]:
    routes = []
    for path in _FOLDER.rglob("*"):
        if path.suffix in _TYPES:
            name = path.relative_to(_FOLDER).as_posix()
            file = _File(path.read_bytes(), _TYPES[path.suffix])
            routes.append(Route(_ALIASES.get(name, f"/static/{name}"), file.serve))
    return routes

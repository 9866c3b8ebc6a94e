"""Keeps a web page from driving the cluster, directly or by rebinding its own DNS name."""

import ipaddress
import re
import socket
from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from coordinator.errors import ApiError
from coordinator.security.caller import LOCAL, Caller
from coordinator.settings import Settings
from tutti_proto.joining import is_loopback, split_address

# No one can register these, so no one can rebind them. The last is how a container calls its host.
_RESERVED = ("localhost", "*.localhost", "host.docker.internal")
# Pages on the user's own machine, desktop apps and editors' web views, as Ollama allows them.
_LOCAL_APP = re.compile(
    r"https?://(([\w-]+\.)*localhost|127(\.\d{1,3}){3}|0\.0\.0\.0|\[::1\])(:\d{1,5})?"
    r"|(app|file|tauri|vscode-webview|vscode-file)://[!-~]*",
    re.ASCII | re.IGNORECASE,
)


class OriginPolicy:
    """The dashboard and `--cors` origins may call every route, and local apps `inference_paths`."""

    def __init__(self, settings: Settings, inference_paths: Iterable[str] = ()) -> None:
        self._named = [pattern.lower() for pattern in settings.allowed_hosts]
        names = [*_RESERVED, settings.host, settings.advertise or "", *self._named]
        if not is_loopback(settings.host):
            machine = socket.gethostname()
            short = machine.partition(".")[0]
            names += [machine, short, f"{short}.local"]
        self._names = [name.lower() for name in names if name]
        self._origins = settings.cors_origins
        self._inference_paths = [compile_path(path)[0] for path in inference_paths]

    def admit(self, scope: Scope) -> bool:
        """Raises ApiError, or says whether a local app sent it. Its caller is `as_local_app`."""
        headers = Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        if host and not self._is_ours(_name_and_port(host)[0]):
            raise ApiError(
                403,
                f"This server does not answer to the name {host[:100]!r}. If it should, start it "
                "with --allow-host NAME.",
                code="host_not_allowed",
            )
        if origin is None or self._is_listed(origin):
            return False
        if self._is_own_page(origin, host, headers.get("sec-fetch-site")):
            return False
        if self._is_inference(origin, scope["path"]):
            return True
        what = "use this server only for inference"
        raise ApiError(
            403,
            f"Pages from {origin[:100]!r} may "
            f"{what if _LOCAL_APP.fullmatch(origin) else 'not call this server'}. To allow them, "
            "start it with --cors ORIGIN or, if that is its own proxy, --allow-host NAME.",
            code="origin_not_allowed",
        )

    def with_cors(self, app: ASGIApp) -> ASGIApp:
        """Answer preflights and send CORS headers, where another origin may call the route."""
        cors = CORSMiddleware(
            app,
            self._origins,
            allow_origin_regex=".*",
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["x-tutti-node", "x-request-id", "retry-after"],
        )

        async def choose(scope: Scope, receive: Receive, send: Send) -> None:
            origin = Headers(scope=scope).get("origin")
            shared = origin and (
                self._is_listed(origin) or self._is_inference(origin, scope["path"])
            )
            await (cors if shared else app)(scope, receive, send)

        return choose

    def _is_listed(self, origin: str) -> bool:
        return origin in self._origins or "*" in self._origins

    def _is_inference(self, origin: str, path: str) -> bool:
        is_app = _LOCAL_APP.fullmatch(origin) is not None
        return is_app and any(pattern.match(path) for pattern in self._inference_paths)

    def _is_own_page(self, origin: str, host: str, fetch_site: str | None) -> bool:
        scheme, _, address = origin.lower().partition("://")
        if scheme not in ("http", "https"):
            return False
        if address == host.lower():
            return True
        # A proxy may have changed Host. Browsers send Sec-Fetch-Site only to HTTPS and loopback.
        (name, port), (host_name, host_port) = _name_and_port(address), _name_and_port(host)
        if fetch_site is not None:
            return fetch_site == "same-origin" and self._is_ours(name)
        patterns = [pattern for pattern in self._named if name and fnmatchcase(name, pattern)]
        if name == host_name:
            return bool(patterns) and not (port and host_port)
        # Two names that match one wildcard are neighbours, not a proxy and its upstream.
        return any(not fnmatchcase(host_name, pattern) for pattern in patterns)

    def _is_ours(self, name: str) -> bool:
        named = name != "" and any(fnmatchcase(name, pattern) for pattern in self._names)
        return named or _is_address(name)


def as_local_app(caller: Caller) -> Caller:
    """It manages nothing and, where there are no keys, cannot read what other clients stored."""
    return replace(caller, admin=False, id="local-app" if caller.id == LOCAL.id else caller.id)


def _name_and_port(address: str) -> tuple[str, int | None]:
    """The name is empty if this is no address."""
    try:
        name, port = split_address(address, default_port=1)
    except ValueError:
        return "", None
    return name.lower().removesuffix("."), port if address.endswith(f":{port}") else None


def _is_address(name: str) -> bool:
    """Only a name can be rebound, so a literal address is always safe."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True

"""How commands reach a running coordinator."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx

from coordinator.flags import option
from coordinator.options import home_option
from coordinator.security.secrets import read_secrets
from runner.errors import RunnerError
from tutti_proto.joining import is_loopback


class Client:
    def __init__(self, url: str, key: str | None, *, verify: bool = True) -> None:
        self.url = url
        self.key = key
        self._http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(10, read=None),
            verify=verify,
            trust_env=not is_loopback(urlsplit(url).hostname or ""),
        )

    def get(self, path: str) -> Any:
        with self._exchange("GET", path, None) as response:
            return json.loads(response.read())

    def post(self, path: str, body: object) -> Any:
        with self._exchange("POST", path, body) as response:
            return json.loads(response.read())

    def stream(self, path: str, body: object) -> Iterator[Any]:
        with self._exchange("POST", path, body) as response:
            pending = b""
            # Not iter_lines: it also splits at U+2028, which JSON may hold unescaped.
            for data in response.iter_bytes():
                *lines, pending = (pending + data).split(b"\n")
                for line in lines:
                    if line.startswith(b"data: {"):
                        chunk = json.loads(line[6:])
                        if "error" in chunk:
                            raise RunnerError(_message_in(chunk))
                        yield chunk

    @contextmanager
    def _exchange(self, method: str, path: str, body: object) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, json=body) as response:
                if response.is_error:
                    raise RunnerError(_message_in(json.loads(response.read())))
                yield response
        except httpx.TransportError as error:
            raise RunnerError(
                f"no answer from {self.url} ({error}): start `runner`, or give its --url"
            ) from None
        except (ValueError, KeyError):
            raise RunnerError(f"{self.url} does not answer as Tutti does: check --url") from None


def _message_in(body: Any) -> str:
    error = body["error"]
    return str(error["message"] if isinstance(error, dict) else error)


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command --url and --key, and a Client as its first argument."""

    @option("--url", default="http://127.0.0.1:8000", help="The coordinator.")
    @option("--key", help="An API key.  [default: this machine's own, for a local coordinator]")
    @home_option
    @wraps(command)
    def connected(url: str, key: str | None, home: Path, **flags: Any) -> None:
        url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        try:
            host = httpx.URL(url).host
        except httpx.InvalidURL as error:
            raise RunnerError(f"--url is not a URL: {error}") from None
        if key and not (key.isascii() and key.isprintable()):
            raise RunnerError("--key holds characters that no key has: copy it again")
        if not key and is_loopback(host) and (secrets := read_secrets(home)):
            key = secrets.admin_key
        command(Client(url, key), **flags)

    return connected

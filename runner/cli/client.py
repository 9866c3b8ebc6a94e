"""The HTTP and SSE client of every command."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

import click
import httpx

from coordinator.flags import option
from coordinator.options import home_option
from coordinator.security.secrets import read_secrets
from runner.errors import RunnerError
from tutti_proto.joining import is_loopback

_KEY_ERRORS = ("invalid_api_key", "admin_key_required")


class Client:
    """Every failure is a RunnerError. `timeout` is the longest silence, in seconds."""

    api, start_hint = "Tutti", "start `runner`"

    def __init__(
        self,
        url: str,
        key: str | None,
        *,
        headers: Mapping[str, str] = {},
        timeout: float | None = None,
        verify: bool = True,
    ) -> None:
        if key and not (key.isascii() and key.isprintable()):
            raise RunnerError("--key holds characters that no key has: copy it again")
        self.url, self.key = url, key
        authorization = {"Authorization": f"Bearer {key.strip()}"} if key else {}
        self._http = httpx.Client(
            base_url=url,
            # A compressor would hold tokens back.
            headers={"Accept-Encoding": "identity", **authorization, **headers},
            timeout=httpx.Timeout(timeout, connect=10),
            limits=httpx.Limits(max_connections=None, keepalive_expiry=1),
            verify=verify,
            trust_env=not is_loopback(httpx.URL(url).host),
        )

    def __str__(self) -> str:
        return str(httpx.URL(self.url).copy_with(userinfo=b""))

    def close(self) -> None:
        self._http.close()

    def get(self, path: str) -> Any:
        return self.request("GET", path)

    def request(self, method: str, path: str, body: object = None) -> Any:
        with self._exchange(method, path, body) as response:
            return json.loads(response.read())

    def stream(self, path: str, body: object) -> Iterator[Any]:
        with self._exchange("POST", path, body) as response:
            decoder = SseDecoder()
            for data in response.iter_bytes():
                yield from filter(None, decoder.decode(data))

    @contextmanager
    def _exchange(self, method: str, path: str, body: object) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, json=body) as response:
                if response.is_redirect:
                    target = response.headers.get("location")
                    raise RunnerError(f"{self} gave a redirect to {target}: give that as --url")
                if response.is_error:
                    raise RunnerError(self._refusal(response.status_code, response.read()))
                yield response
        except httpx.ReadTimeout:
            raise RunnerError(f"{self} fell silent: raise --timeout if it is only slow") from None
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            cure = f"{self.start_hint}, or check --url"
            raise RunnerError(f"no answer from {self} ({error}): {cure}") from None
        except httpx.RequestError as error:
            raise RunnerError(f"{self} broke off ({error}): see the server's log") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise RunnerError(f"{self} does not answer as {self.api} does: check --url") from None

    def _refusal(self, status: int, body: bytes) -> str:
        error = json.loads(body)["error"]
        wants_key = isinstance(error, dict) and error.get("code") in _KEY_ERRORS
        return error_message(error) + (" This command takes it as --key." if wants_key else "")


class SseDecoder:
    """Not httpx's `iter_lines`, which also splits at U+2028, as JSON may hold unescaped."""

    def __init__(self) -> None:
        self._pending = b""

    def decode(self, data: bytes) -> Iterator[Any]:
        """The JSON of each event that `data` completes, and None for `[DONE]`."""
        *lines, self._pending = (self._pending + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (text := line[5:].strip()):
                event = None if text == b"[DONE]" else json.loads(text)
                if event and event.get("error"):
                    raise RunnerError(f"the reply failed midway: {error_message(event)}")
                yield event


def error_message(body: Any) -> str:
    """Wherever its server puts it."""
    while isinstance(body, dict) and (
        inner := body.get("error") or body.get("message") or body.get("detail")
    ):
        body = inner
    return " ".join(str(body).split())


def chats(entry: Any) -> bool:
    """Whether a model of /v1/models writes replies. Other servers list no capabilities."""
    capabilities = entry.get("capabilities") or {}
    return not (capabilities.get("embedding_size") or capabilities.get("reranking"))


def parse_url(text: str, suffix: str) -> httpx.URL:
    """Takes a bare host too, and drops a `suffix` that was pasted with it."""
    text = text.strip().rstrip("/").removesuffix(suffix)
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
    except httpx.InvalidURL as error:
        raise RunnerError(f"--url is not a URL: {error}") from None
    if url.scheme not in ("http", "https") or not url.host or url.query or (url.port or 0) > 65535:
        raise RunnerError("--url must look like http://HOST:PORT")
    return url


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command --url and --key, and a Client as its first argument."""

    @option("--url", default="http://127.0.0.1:8000", help="The coordinator.")
    @option("--key", help="An API key.  [default: this machine's own, for a local coordinator]")
    @home_option
    @wraps(command)
    def connected(url: str, key: str | None, home: Path, **flags: Any) -> None:
        base = parse_url(url, "/v1")
        # A URL that nobody gave is this machine's own, whatever address its settings name.
        source = click.get_current_context().get_parameter_source("url")
        is_own = is_loopback(base.host) or source is click.core.ParameterSource.DEFAULT
        if not key and is_own and (secrets := read_secrets(home)):
            key = secrets.admin_key
        command(Client(str(base), key), **flags)

    return connected

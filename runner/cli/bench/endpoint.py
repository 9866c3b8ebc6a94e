"""Any server of OpenAI's Chat Completions, as a thing to time."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from runner.cli.bench.reply import Reply, complaint
from runner.errors import RunnerError
from tutti_proto.joining import is_loopback

Messages = list[dict[str, str]]

_CURES = {
    401: "give a valid --key",
    403: "give a --key that may use this model",
    404: "check --url and --model",
    429: "lower --concurrency and --agents, or raise the server's limit",
}


class Endpoint:
    """`fields` go into every request, where a null takes one of ours out."""

    def __init__(
        self,
        url: str,
        model: str = "",
        key: str | None = None,
        fields: dict[str, Any] | None = None,
        patience: float = 600,
    ) -> None:
        self.url = _base_url(url)
        self.model = model
        self._fields = fields or {}
        self._limit_field = "max_tokens"
        if key and not (key.isascii() and key.isprintable()):
            raise RunnerError("--key holds characters that no key has: copy it again")
        authorization = {"Authorization": f"Bearer {key.strip()}"} if key else {}
        self._http = httpx.Client(
            base_url=self.url,
            # A compressor would hold tokens back.
            headers={"Accept-Encoding": "identity", **authorization},
            timeout=httpx.Timeout(patience, connect=10),
            limits=httpx.Limits(max_connections=None, keepalive_expiry=1),
            trust_env=not is_loopback(self.url.host),
        )

    def __str__(self) -> str:
        return str(self.url.copy_with(userinfo=b""))

    def close(self) -> None:
        self._http.close()

    def chat_models(self) -> list[str]:
        with self._exchange("GET", "models", None) as response:
            response.read()
            return [
                str(entry["id"])
                for entry in response.json()["data"]
                if not (entry.get("capabilities") or {}).get("embedding_size")
            ]

    def warm_up(self) -> None:
        """Have the model loaded, and learn which name the server gives the limit on tokens."""
        hello = [{"role": "user", "content": "Hello"}]
        try:
            self.chat(hello, 8)
        except RunnerError as error:
            if "max_completion_tokens" not in str(error):
                raise
            self._limit_field = "max_completion_tokens"
            self.chat(hello, 8)

    def chat(
        self,
        messages: Messages,
        max_tokens: int,
        temperature: float = 0.0,
        until: Callable[[bytes], bool] | None = None,
    ) -> Reply:
        """`until` sees the bytes as they come, and hangs up by returning true."""
        body = {
            "model": self.model,
            "messages": messages,
            self._limit_field: max_tokens,
            "temperature": temperature,
            "top_p": 0.9 if temperature else 1.0,
            "stream": True,
            "stream_options": {"include_usage": True},
        } | self._fields
        body = {name: value for name, value in body.items() if value is not None}
        received, hung_up, sent = [], False, time.perf_counter()
        with self._exchange("POST", "chat/completions", body) as response:
            # Parsed afterwards, so as to take little CPU from a server on this machine.
            for data in response.iter_bytes():
                received.append((time.perf_counter(), data))
                if until and (hung_up := until(data)):
                    break
            reply = Reply(sent, time.perf_counter())
            reply.read(received)
        if not (reply.finished or hung_up):
            raise RunnerError(f"{self} did not stream a reply to its end: see the server's log")
        if not (reply.tokens or hung_up):
            raise RunnerError(
                f"{self} reports no usage, and chunks are not tokens: it must honour "
                "stream_options.include_usage"
            )
        return reply

    @contextmanager
    def _exchange(self, method: str, path: str, body: object) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, json=body) as response:
                if not response.is_success:
                    raise RunnerError(f"{self} answered {_refusal(response)}")
                yield response
        except httpx.ReadTimeout:
            raise RunnerError(f"{self} fell silent: raise --timeout if it is only slow") from None
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise RunnerError(
                f"no answer from {self} ({error}): start the server, or check --url"
            ) from None
        except httpx.RequestError as error:
            raise RunnerError(f"{self} broke off ({error}): see the server's log") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise RunnerError(f"{self} does not answer as OpenAI's API does: check --url") from None


def _base_url(text: str) -> httpx.URL:
    """Takes a host, the base URL that an SDK is given, or the whole path."""
    text = text.strip().rstrip("/").removesuffix("/chat/completions")
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
    except httpx.InvalidURL as error:
        raise RunnerError(f"--url is not a URL: {error}") from None
    if url.scheme not in ("http", "https") or not url.host or url.query or (url.port or 0) > 65535:
        raise RunnerError("--url must look like http://HOST:PORT/v1")
    return url.copy_with(path="/v1") if url.path == "/" else url


def _refusal(response: httpx.Response) -> str:
    if response.is_redirect:
        return f"with a redirect to {response.headers.get('location')}: give that as --url"
    response.read()
    try:
        reason = complaint(response.json())
    except ValueError:
        reason = complaint(response.text)
    cure = _CURES.get(response.status_code)
    return f"{response.status_code} ({reason})" + (f": {cure}" if cure else "")

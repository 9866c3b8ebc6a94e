"""Times the replies of any server of OpenAI's Chat Completions."""

import json
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from runner.cli.client import Client, SseDecoder, chats, error_message, parse_url
from runner.errors import RunnerError

Messages = list[dict[str, Any]]

_CURES = {
    401: "give a valid --key",
    403: "give a --key that may use this model",
    404: "check --url and --model",
    429: "lower --concurrency and --agents, or raise the server's limit",
}


@dataclass
class TimedReply:
    """Its times are those of `time.perf_counter`."""

    sent: float
    ended: float
    arrivals: list[float] = field(default_factory=list)  # of each piece of text
    content: str = ""
    finished: bool = False
    tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0

    @property
    def seconds(self) -> float:
        return self.ended - self.sent

    @property
    def first_token(self) -> float:
        """A reply whose few tokens were all markers has only its end to go by."""
        return (self.arrivals[0] if self.arrivals else self.ended) - self.sent

    def read(self, received: Iterable[tuple[float, bytes]]) -> None:
        decoder = SseDecoder()
        for moment, data in received:
            for chunk in decoder.decode(data):
                self.finished |= chunk is None
                self._add(moment, chunk or {})

    def _add(self, moment: float, chunk: Any) -> None:
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            self.content += delta.get("content") or ""
            if any(map(delta.get, ("content", "reasoning_content", "reasoning", "tool_calls"))):
                self.arrivals.append(moment)
            self.finished |= bool(choice.get("finish_reason"))
        if usage := chunk.get("usage"):
            self.tokens = int(usage.get("completion_tokens") or 0)
            self.prompt_tokens = int(usage.get("prompt_tokens") or 0)
            details = usage.get("prompt_tokens_details") or {}
            self.cached_tokens = int(details.get("cached_tokens") or 0)


class BenchClient(Client):
    """`fields` go into every request, where a null takes one of ours out."""

    api, start_hint = "OpenAI's API", "start the server"

    def __init__(
        self,
        url: str,
        model: str = "",
        key: str | None = None,
        fields: dict[str, Any] | None = None,
        timeout: float = 600,
    ) -> None:
        base = parse_url(url, "/chat/completions")
        base = base.copy_with(path="/v1") if base.path == "/" else base
        super().__init__(str(base), key, timeout=timeout)
        self.model = model
        self._fields = fields or {}
        self._limit_field = "max_tokens"

    def chat_models(self) -> list[str]:
        with self._exchange("GET", "models", None) as response:
            return [
                str(entry["id"]) for entry in json.loads(response.read())["data"] if chats(entry)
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
    ) -> TimedReply:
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
            reply = TimedReply(sent, time.perf_counter())
            reply.read(received)
        if not (reply.finished or hung_up):
            raise RunnerError(f"{self} did not stream a reply to its end: see the server's log")
        if not (reply.tokens or hung_up):
            raise RunnerError(
                f"{self} reports no usage, and chunks are not tokens: it must honour "
                "stream_options.include_usage"
            )
        return reply

    def _refusal(self, status: int, body: bytes) -> str:
        reason: Any = body.decode(errors="replace")
        with suppress(ValueError):
            reason = json.loads(reason)
        cure = f": {_CURES[status]}" if status in _CURES else ""
        return f"{self} answered {status} ({error_message(reason):.300}){cure}"

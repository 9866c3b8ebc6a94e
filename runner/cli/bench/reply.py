"""A streamed reply, read from its bytes and the times at which they came."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from runner.errors import RunnerError


@dataclass
class Reply:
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
        for moment, data in _events(received):
            if data == b"[DONE]":
                self.finished = True
            else:
                self._add(moment, json.loads(data))

    def _add(self, moment: float, chunk: Any) -> None:
        if chunk.get("error"):
            raise RunnerError(f"the reply failed midway: {complaint(chunk)}")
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


def complaint(body: Any) -> str:
    """The message of an error, wherever its server puts it."""
    while isinstance(body, dict) and (
        inner := body.get("error") or body.get("message") or body.get("detail")
    ):
        body = inner
    return " ".join(str(body).split())[:300]


def _events(received: Iterable[tuple[float, bytes]]) -> Iterator[tuple[float, bytes]]:
    pending = b""
    for moment, data in received:
        *lines, pending = (pending + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (event := line[5:].strip()):
                yield moment, event

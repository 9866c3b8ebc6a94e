"""`n_indent` and `t_max_predict_ms`, by which an editor ends a completion at a line's end."""

import math
import time
from collections.abc import AsyncIterator

from coordinator.cluster.generation import GenerationStream
from coordinator.events import Event, Finished, Moved, Output, Started
from tutti_proto.generation_pb2 import FINISH_REASON_LENGTH


class LineLimits:
    """An EventStream that ends before a line indented under `indent`, or a line after `seconds`."""

    def __init__(self, events: GenerationStream, indent: int, seconds: float) -> None:
        self._events = events
        self._least_indent = indent
        self._seconds = seconds if seconds > 0 else math.inf
        self._indent: int | None = None  # of a new line, until it has other text
        self.cancel = events.cancel

    async def __aiter__(self) -> AsyncIterator[Event]:
        nodes, first = [], None
        async for event in self._events:
            if isinstance(event, Started | Moved):
                nodes.append(event.node)
            if not isinstance(event, Output):
                yield event
                continue
            first = first or time.monotonic()
            elapsed = time.monotonic() - first
            end = self._end(event.content, late=elapsed > self._seconds)
            if end is None:
                yield event
                continue
            self.cancel()
            yield Output(content=event.content[:end], logprobs=event.logprobs)
            waited = first - self._events.arrived
            yield Finished(FINISH_REASON_LENGTH, self._events.usage, "", waited, elapsed, nodes)
            return

    def _end(self, text: str, late: bool) -> int | None:
        for at, character in enumerate(text):
            if self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None and self._indent < self._least_indent:
                return at
            elif character == "\n" and late:
                return at + 1
            else:
                self._indent = 0 if character == "\n" else None
        return None

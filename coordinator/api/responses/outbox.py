"""A response's stream events, numbered, waiting to be sent."""

from collections.abc import Sequence

from msgspec.structs import replace

from coordinator.api.delivery import MAX_CHUNK_TEXT, split_text
from coordinator.api.errors import openai_error
from coordinator.api.responses.response import ResponseObject, failure_of
from coordinator.api.wire import SSE, one_line, sse_event
from coordinator.errors import ApiError
from coordinator.events import Event

_DELTA = (
    b'event: response.%b.delta\ndata: {"type":"response.%b.delta","sequence_number":%%d,'
    b'"item_id":"%b","output_index":%d,"content_index":0,"delta":%%b,"logprobs":%%b}\n\n'
)


class Outbox:
    """The dialect's Writer. A response is built as it is read, to be stored before it ends."""

    media_type = SSE

    def __init__(self, response: ResponseObject, stream: bool) -> None:
        self._response = response
        self._stream = stream
        self._sequence = 0
        self._pending = b""
        self._delta = b""

    def put(self, kind: str, **fields: object) -> None:
        if self._stream:
            event = {"type": kind, "sequence_number": self._sequence, **fields}
            self._pending += sse_event(kind, event)
            self._sequence += 1

    def report_progress(self) -> None:
        """Both the opening and the keep-alive: Codex's idle timer takes no notice of comments."""
        opening = replace(self._response, output=[])
        if not self._sequence:
            self.put("response.created", response=opening)
        self.put("response.in_progress", response=opening)

    def begin_deltas(self, kind: str, item_id: str, index: int) -> None:
        self._delta = _DELTA % (kind.encode(), kind.encode(), item_id.encode(), index)

    def put_delta(self, text: str, logprobs: Sequence[object] = ()) -> None:
        # This runs for every token.
        if not self._stream:
            return
        if len(text) > MAX_CHUNK_TEXT:
            *earlier, text = split_text(text)
            for part in earlier:
                self.put_delta(part)
        written = one_line(logprobs) if logprobs else b"[]"
        self._pending += self._delta % (self._sequence, one_line(text), written)
        self._sequence += 1

    def write(self, event: Event, choice: int) -> bytes:
        pending, self._pending = self._pending, b""
        return pending

    def fail(self, error: ApiError) -> bytes:
        """OpenAI's libraries raise only on the first event, and Codex reads only the second."""
        detail = openai_error(error).error
        self.put("error", code=error.code, message=error.message, param=error.field, error=detail)
        failed = replace(self._response, status="failed", error=failure_of(error))
        self.put("response.failed", response=failed)
        return self._pending

    def whole(self, replies: Sequence[Sequence[Event]]) -> ResponseObject:
        return self._response

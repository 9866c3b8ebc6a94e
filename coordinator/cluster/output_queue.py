"""Events on their way from a worker's stream to one HTTP writer."""

import asyncio
from collections import deque

from coordinator.errors import ApiError
from coordinator.events import CallDelta, Event, Output

MAX_UNREAD_BYTES = 1 << 20
_JOINED_BYTES = 16 << 10  # some clients refuse a stream's line beyond 128 KiB
_WAKES_PER_TURN = 16


class FlushScheduler:
    """Wakes a few writers in each turn of the event loop, first tokens first.

    If all woke at once, workers' streams would go unread meanwhile and new requests would wait.
    A backlog gathers in the output queues instead, where it is joined and so costs fewer writes.
    """

    def __init__(self) -> None:
        self._due: deque[OutputQueue] = deque()

    def add(self, queue: "OutputQueue") -> None:
        if not self._due:
            asyncio.get_running_loop().call_soon(self._run)
        self._due.append(queue)

    def _run(self) -> None:
        due = self._due
        for _ in range(min(len(due), _WAKES_PER_TURN)):
            due.popleft().flush()
        if due:
            asyncio.get_running_loop().call_soon(self._run)


class OutputQueue:
    def __init__(self, flusher: FlushScheduler) -> None:
        self.idle_seconds = 0.0
        self._flusher = flusher
        self._due = False  # the flusher has it
        self._loop = asyncio.get_running_loop()
        self._events: deque[Event] = deque()
        self._waiter: asyncio.Future[Event] | None = None
        self._open: Output | CallDelta | None = None  # the last event, if more may join it
        self._open_bytes = 0
        self._unread_bytes = 0
        self._has_output = False
        self._closed = False
        self._error: ApiError | None = None

    @property
    def empty(self) -> bool:
        return not self._events

    def get(self) -> asyncio.Future[Event]:
        """A future, not a coroutine, which would add a frame to every token's wake-up."""
        waiter = self._waiter = self._loop.create_future()
        if self._events or self._closed:
            self._wake()
        return waiter

    def put(self, event: Event) -> None:
        self._events.append(event)
        self._open = None
        self._wake()

    def put_output(self, output: Output | CallDelta, size: int) -> None:
        """Raises ApiError if the reader is too far behind."""
        if (
            self._open is not None
            and self._open_bytes < _JOINED_BYTES
            and _join(self._open, output)
        ):
            self._open_bytes += size
        else:
            self._events.append(output)
            self._open = output
            self._open_bytes = size
        behind = self._unread_bytes
        self._unread_bytes += size
        if behind > MAX_UNREAD_BYTES:
            raise ApiError(
                408,
                f"The reply was stopped because more than {MAX_UNREAD_BYTES >> 20} MiB of it "
                "went unread. Read the stream as it arrives.",
                code="slow_reader",
            )
        if not self._has_output:
            self._has_output = True
            self._wake()
        elif self._waiter is not None and not self._due:
            self._due = True
            self._flusher.add(self)

    def flush(self) -> None:
        self._due = False
        self._wake()

    def close(self, error: ApiError | None = None) -> None:
        """After the events that it holds, the reader gets `error` or a plain end."""
        self._closed = True
        self._error = error
        self._wake()

    def discard(self) -> None:
        self._events.clear()
        self._open = None

    def _wake(self) -> None:
        waiter, events = self._waiter, self._events
        if waiter is None or waiter.done():
            return
        if events:
            self._waiter, self.idle_seconds = None, 0.0
            waiter.set_result(events.popleft())
            if events:  # events are counted as equal in size, which saves measuring each
                self._unread_bytes -= self._unread_bytes // (len(events) + 1)
            else:
                self._open, self._unread_bytes = None, 0
        elif self._closed:
            error, self._error = self._error, None
            waiter.set_exception(error or StopAsyncIteration)


def _join(last: Output | CallDelta, new: Output | CallDelta) -> bool:
    if isinstance(last, CallDelta) and isinstance(new, CallDelta):
        last.arguments += new.arguments
        return True
    if isinstance(last, CallDelta) or isinstance(new, CallDelta):
        return False
    if last.calls or (last.content and new.reasoning):
        return False
    last.reasoning += new.reasoning
    last.content += new.content
    last.calls = new.calls
    if new.logprobs:
        last.logprobs = [*last.logprobs, *new.logprobs]
    return True

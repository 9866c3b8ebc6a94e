"""The browse loop, which the Responses API and the dashboard share."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass

from coordinator.browser.browser import browser_for
from coordinator.browser.results import CallResult, Visit
from coordinator.browser.room import ContextRoom
from coordinator.events import CUT_SHORT, Event, EventStream, Finished, Idle, Output
from coordinator.settings import Settings
from tutti_proto.generation_pb2 import ToolCall

MAX_ROUNDS = 10
MAX_CALLS = 30


@dataclass
class CallStarted:
    call: ToolCall


@dataclass
class CallEnded:
    call: ToolCall
    result: CallResult
    cut: bool = False  # to fit the context


@dataclass
class RoundEnded:
    ran: int
    refused: list[ToolCall]  # over the limit, or from a reply that was cut short


BrowseEvent = Event | CallStarted | CallEnded | RoundEnded


class BrowseLoop:
    """Generates, runs the reply's browser calls, and generates again, until a reply has none."""

    def __init__(
        self,
        settings: Settings,
        visits: Iterable[Visit],
        max_calls: int | None,
        room: ContextRoom | None = None,
    ) -> None:
        self.exhausted = False  # the next round is the last, and should not allow browser calls
        self._settings = settings
        self._visits = list(visits)
        self._calls_left = MAX_CALLS if max_calls is None else min(max_calls, MAX_CALLS)
        self._rounds = 0
        self._room = room
        self._running: EventStream | asyncio.Task[CallEnded] | None = None
        self.cancelled = False

    def cancel(self) -> None:
        self.cancelled = True
        if self._running is not None:
            self._running.cancel()

    async def run(
        self, generate: Callable[[], EventStream], is_ours: Callable[[ToolCall], bool]
    ) -> AsyncIterator[BrowseEvent]:
        """`generate` starts a reply to the conversation so far, which the caller keeps.

        Its events are passed on unchanged. If it raises, `run` may be called again to go on.
        """
        while not self.cancelled:
            calls: list[ToolCall] = []
            event = None
            self._running = reply = generate()
            async for event in reply:
                if type(event) is Output and event.calls:
                    calls += filter(is_ours, event.calls)
                yield event
            if not isinstance(event, Finished):
                return
            last = self.exhausted or event.reason in CUT_SHORT
            admitted = [] if last else calls[: self._calls_left]
            if self._room:
                self._room.begin_round(event.usage)
            full = False
            for index, call in enumerate(admitted):
                yield CallStarted(call)
                if self.cancelled:
                    return
                self._running = task = asyncio.create_task(self._call(call, len(admitted) - index))
                while not (await asyncio.wait([task], timeout=self._settings.keep_alive))[0]:
                    yield Idle()
                if self.cancelled:
                    return
                ended = task.result()
                self._visits += [ended.result.visit] if ended.result.visit else []
                full |= ended.cut
                yield ended
            self._rounds += 1
            self._calls_left -= len(admitted)
            self.exhausted = full or self._rounds >= MAX_ROUNDS or not self._calls_left
            yield RoundEnded(len(admitted), calls[len(admitted) :])
            if last or not calls:
                return

    async def _call(self, call: ToolCall, calls_left: int) -> CallEnded:
        whole = await browser_for(self._settings).run(call.name, call.arguments, self._visits)
        result = await self._room.fit(whole, calls_left) if self._room else whole
        return CallEnded(call, result, cut=result is not whole)

"""Generates one response, in several rounds with hosted search, and stores it."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from dataclasses import astuple

from coordinator import browser
from coordinator.api.context import RequestContext
from coordinator.api.responses.items import CallItem, WebSearchCall
from coordinator.api.responses.prepared import PreparedRequest
from coordinator.api.responses.response import Incomplete, IncompleteReason, new_response, usage_of
from coordinator.api.responses.search import Searches, pending
from coordinator.api.responses.storage import response_store
from coordinator.api.responses.tools import call_item, tool_called
from coordinator.api.responses.writer import ResponseWriter
from coordinator.api.streaming import EventStream
from coordinator.api.writer import CUT_SHORT, serving_stats
from coordinator.errors import ApiError
from coordinator.events import Event, Finished, Idle, Moved, Output, Started, Usage
from tutti_proto.generation_pb2 import ToolCall

_TRUNCATED = "truncation: the oldest turns were left out, to fit the model's context."


class ResponseGenerator:
    """An EventStream. Each event that it yields flushes what `writer` has buffered."""

    def __init__(self, ctx: RequestContext, prepared: PreparedRequest) -> None:
        self._ctx = ctx
        self._prepared = prepared
        self._settings = ctx.services.settings
        self._response = new_response(
            prepared.ids.response, prepared.model.name, prepared.body, prepared.tools
        )
        self._searches = Searches(
            self._settings, prepared.history.lookups, prepared.body.max_tool_calls
        )
        stream = bool(prepared.body.stream)
        self.writer = ResponseWriter(self._response, stream, prepared.ids, self._searches.cite)
        self._nodes: list[str] = []
        self._web_calls: list[ToolCall] = []
        self._finished: Finished | None = None  # all rounds so far, summed
        self._running: EventStream | asyncio.Task[WebSearchCall] | None = None
        self._cancelled = False

    def cancel(self) -> None:
        self._cancelled = True
        if self._running is not None:
            self._running.cancel()

    async def __aiter__(self) -> AsyncIterator[Event]:
        while not self._cancelled:
            event = None
            try:
                async for event in self._submit():
                    if self._handle(event):
                        yield event
            except ApiError as error:
                if error.code == "context_length_exceeded" and self._shorten():
                    continue
                raise
            if not isinstance(event, Finished):
                return
            wanted, self._web_calls = self._web_calls, []
            admitted = [] if event.reason in CUT_SHORT else self._searches.admit(wanted)
            for call in admitted:
                async for progress in self._search(call):
                    yield progress
            if finished := await self._finish(len(wanted), len(admitted)):
                yield finished
                return

    def _submit(self) -> EventStream:
        spent = self._finished.usage.completion_tokens if self._finished else 0
        request = self._prepared.request(self._response.output, spent, self._searches.allowed)
        self._running = reply = self._ctx.submit(self._prepared.model, request)
        return reply

    def _add(self, output: Output) -> None:
        reasoning, content, tools = output.reasoning, output.content, self._prepared.tools
        if reasoning:
            self.writer.add_reasoning(reasoning)
        if content or output.logprobs:
            self.writer.add_content(content, output.logprobs)
        for call in output.calls:
            tool = tool_called(call.name, tools.client)
            if tool is None and tools.searches and browser.is_browser_call(call.name):
                self._web_calls.append(call)
            else:
                self.writer.add_call(call_item(call, tool, self._prepared.ids))

    def _handle(self, event: Event) -> bool:
        """Returns whether there is now something to send."""
        if type(event) is Output:
            self._add(event)
            return True
        if isinstance(event, Finished):
            self.writer.close_item("incomplete" if event.reason in CUT_SHORT else "completed")
            self._finished = _summed(self._finished, event)
            return False
        report = isinstance(event, Idle) or not self._nodes
        if isinstance(event, Moved) or (
            isinstance(event, Started) and self._nodes[-1:] != [event.node]
        ):
            self._nodes.append(event.node)
        if report:
            self.writer.report_progress()
        return report

    def _shorten(self) -> bool:
        shortened = self._prepared.shorten(self._response.output)
        if shortened and _TRUNCATED not in self._response.warnings:
            self._response.warnings.append(_TRUNCATED)
        return shortened

    async def _search(self, call: ToolCall) -> AsyncIterator[Event]:
        item = pending(call, self._prepared.ids.item("web_search_call"))
        self.writer.begin_search(item)
        yield Output()
        if self._cancelled:
            return
        self._running = task = asyncio.create_task(self._searches.run(call, item.id))
        while not (await asyncio.wait([task], timeout=self._settings.keep_alive))[0]:
            self.writer.report_progress()
            yield Idle()
        if not task.cancelled():
            self.writer.end_search(task.result())
            yield Output()

    async def _finish(self, wanted: int, searched: int) -> Finished | None:
        """End the response, unless the model is still to read what it has searched for."""
        response, finished = self._response, self._finished
        if self._cancelled or finished is None:
            return None
        if searched < wanted:
            response.warnings.append(
                f"web_search: {wanted - searched} call(s) were over the limit."
            )
        has_client_call = any(isinstance(item, CallItem) for item in response.output)
        tokens_left = finished.usage.completion_tokens < (response.max_output_tokens or math.inf)
        reason: IncompleteReason | None = None
        if finished.reason in CUT_SHORT:
            reason = "max_output_tokens"
        elif wanted and not has_client_call:
            if searched and tokens_left:
                return None
            reason = "max_output_tokens" if searched else "max_messages"
        response.status = "incomplete" if reason else "completed"
        response.incomplete_details = Incomplete(reason) if reason else None
        response.completed_at = None if reason else int(time.time())
        response.usage, response.tutti = (
            usage_of(finished.usage),
            serving_stats(self._nodes, finished),
        )
        if response.store:
            await self._store()
        self.writer.emit(f"response.{response.status}", response=response)
        return finished

    async def _store(self) -> None:
        """If storing fails, the client still gets its answer."""
        store, history = response_store(self._ctx.services), self._prepared.history
        try:
            await store.put(self._ctx.caller, self._response, history.items, history.lookups)
        except ApiError as error:
            self._response.store = False
            self._response.warnings.append(f"store: {error.message}")


def _summed(earlier: Finished | None, last: Finished) -> Finished:
    if earlier is None:
        return last
    usage = Usage(*map(sum, zip(astuple(earlier.usage), astuple(last.usage), strict=True)))
    seconds = earlier.decode_seconds + last.decode_seconds
    return Finished(last.reason, usage, last.stop_string, earlier.first_token_seconds, seconds)

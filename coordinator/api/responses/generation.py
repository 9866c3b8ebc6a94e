"""Generates one response, in several rounds with hosted search, and stores it."""

import math
import time
from collections.abc import AsyncIterator, Callable

from coordinator.api.context import RequestContext
from coordinator.api.llama_server.models import defaults_of
from coordinator.api.responses.compaction import compaction_item, retained
from coordinator.api.responses.items import CallItem, CustomCall, ToolSearchCall
from coordinator.api.responses.prepared import PreparedRequest
from coordinator.api.responses.response import (
    Incomplete,
    IncompleteReason,
    ResponseObject,
    new_response,
    usage_of,
)
from coordinator.api.responses.search import WebResults, pending_item
from coordinator.api.responses.storage import response_store
from coordinator.api.responses.summary import Summarizer, summed
from coordinator.api.responses.tools import InputDecoder, call_item
from coordinator.api.responses.writer import ResponseWriter
from coordinator.api.wire import encode
from coordinator.api.writer import stats_of
from coordinator.browser.loop import BrowseEvent, BrowseLoop, CallEnded, CallStarted, RoundEnded
from coordinator.browser.room import ContextRoom
from coordinator.browser.tools import is_browser_call
from coordinator.errors import ApiError
from coordinator.events import (
    CUT_SHORT,
    CallDelta,
    Event,
    EventStream,
    Finished,
    Idle,
    Output,
    Started,
)
from tutti_proto.generation_pb2 import TASK_RENDER, RawPrompt, Request, ToolCall

_TRUNCATED = "truncation: the oldest turns were left out, to fit the model's context."


class ResponseGenerator:
    """An EventStream. Each event that it yields flushes what `writer` has buffered."""

    def __init__(
        self,
        ctx: RequestContext,
        prepared: PreparedRequest,
        whole: Callable[[ResponseObject], object] | None = None,
    ) -> None:
        """`whole` makes another body than the response."""
        self._ctx = ctx
        self._prepared = prepared
        self._response = new_response(
            prepared.ids.response,
            prepared.model.name,
            prepared.body,
            prepared.tools,
            defaults_of(ctx, prepared.model).sampling,
        )
        self._web = WebResults(prepared.history.lookups)
        context = prepared.model.context
        room = ContextRoom(context, self._count_tokens) if context else None
        self._loop = BrowseLoop(
            ctx.services.settings, self._web.visits(), prepared.body.max_tool_calls or None, room
        )
        self.cancel = self._loop.cancel
        stream = bool(prepared.body.stream)
        self.writer = ResponseWriter(self._response, stream, prepared.ids, self._web.cite, whole)
        self._request = Request()  # the next round's
        self._started = False
        self._reported_at = 0.0
        self._call_id = ""  # of the call whose deltas are arriving
        self._decode: Callable[[str], str] | None = None
        self._search_id = ""
        self._finished: Finished | None = None  # all rounds so far, summed

    async def __aiter__(self) -> AsyncIterator[Event]:
        while True:
            if not self._request.HasField("chat"):
                await self._prepare_round()
            try:
                async for event in self._loop.run(self._submit, self._is_search):
                    if type(event) is Output:
                        self._add(event)
                        yield event
                    elif not isinstance(event, RoundEnded):
                        if self._handle(event):
                            yield event if isinstance(event, Started | Idle) else Output()
                    elif finished := await self._finish(event.ran + len(event.refused), event.ran):
                        yield finished
                        return
                    else:
                        await self._prepare_round()
                return
            except ApiError as error:
                if not (error.code == "context_length_exceeded" and self._shorten()):
                    raise

    async def queue(self) -> bytes:
        """Check and store a background response before it runs, and return it as JSON."""
        await self._prepare_round()
        self._response.status = "queued"
        self.writer.report_queued()
        await self.store(self.writer.events)
        queued = await self._ctx.offload(encode, self._response)
        self._response.status = "in_progress"
        return queued

    async def store(self, events: int) -> None:
        response, history = self._response, self._prepared.history
        await response_store(self._ctx.services).put(
            self._ctx.caller,
            response,
            history.items,
            history.lookups,
            events if response.background else 0,
        )

    async def _prepare_round(self) -> None:
        used = self._finished.usage.completion_tokens if self._finished else 0
        prepared = self._prepared
        self._request = await self._ctx.translate(
            prepared.model, prepared.request, self._response.output, used, not self._loop.exhausted
        )

    def _submit(self) -> EventStream:
        request, self._request = self._request, Request()  # not kept for as long as the reply runs
        if self._prepared.compacts:
            return Summarizer(self._ctx, self._prepared.model, request)
        return self._ctx.submit(self._prepared.model, request)

    async def _count_tokens(self, text: str) -> int:
        """Not by `ctx.render`, which ends with the client's connection."""
        model = self._prepared.model.name
        request = Request(model=model, task=TASK_RENDER, raw=RawPrompt(text=text))
        update = await self._ctx.services.cluster.ask(request, self._ctx.caller)
        return len(update.rendered.tokens)

    def _is_search(self, call: ToolCall) -> bool:
        tools = self._prepared.tools
        hosted = tools.searches and is_browser_call(call.name)
        return hosted and tools.find(call.name) is None and tools.allows(call.name)

    def _add(self, output: Output) -> None:
        if self._prepared.compacts:
            return self._add_summary(output.content)
        if output.reasoning:
            self.writer.add_reasoning(output.reasoning)
        if output.content or output.logprobs:
            self.writer.add_content(output.content, output.logprobs)
        for call in output.calls:
            if not self._prepared.tools.allows(call.name):
                self._warn(f"tool_choice: a call to {call.name!r:.80} was dropped, as not allowed.")
            elif not self._is_search(call):
                tool = self._prepared.tools.find(call.name)
                self.writer.add_call(call_item(call, tool, self._prepared.ids))

    def _add_summary(self, summary: str) -> None:
        prepared, history = self._prepared, self._prepared.history
        self.writer.add_compaction(compaction_item(prepared.ids.item("compaction"), summary))
        history.items, history.lookups = retained(history.items, prepared.model.context), {}

    def _add_delta(self, delta: CallDelta) -> None:
        if delta.id != self._call_id:
            self._call_id, self._decode = delta.id, self._begin_call(delta)
        if self._decode:
            self.writer.add_call_text(self._decode(delta.arguments))
        elif time.monotonic() - self._reported_at >= self._ctx.services.settings.keep_alive:
            self._report_progress()

    def _begin_call(self, delta: CallDelta) -> Callable[[str], str] | None:
        """Returns what turns arguments into the item's text. Searches have no deltas."""
        call, tool = ToolCall(id=delta.id, name=delta.name), self._prepared.tools.find(delta.name)
        item = call_item(call, tool, self._prepared.ids)
        dropped = not self._prepared.tools.allows(call.name)
        if dropped or self._is_search(call) or isinstance(item, ToolSearchCall):
            return None
        self.writer.begin_call(item)
        return InputDecoder().decode if isinstance(item, CustomCall) else str

    def _report_progress(self) -> None:
        # A background response's events are kept, so its readers send their own keep-alives.
        if self._response.background and (self._reported_at or not self._started):
            return
        self._reported_at = time.monotonic()
        self.writer.report_progress()

    def _handle(self, event: BrowseEvent) -> bool:
        """Returns whether there is now something to send."""
        if isinstance(event, Finished):
            self.writer.close_item("incomplete" if event.reason in CUT_SHORT else "completed")
            self._finished = summed(self._finished, event)
            self._warn(*self._ctx.warnings, *event.warnings)
            return False
        if isinstance(event, CallDelta):
            self._add_delta(event)
        elif isinstance(event, CallStarted):
            self._search_id = self._prepared.ids.item("web_search_call")
            self.writer.begin_search(pending_item(event.call, self._search_id))
        elif isinstance(event, CallEnded):
            self.writer.end_search(self._web.add(event.call, event.result, self._search_id))
        elif isinstance(event, Idle) or not self._started:
            self._started = self._started or isinstance(event, Started)
            self._report_progress()
        return True

    def _shorten(self) -> bool:
        shortened = self._prepared.shorten()
        if shortened:
            self._warn(_TRUNCATED)
        return shortened

    def _warn(self, *warnings: str) -> None:
        self._response.warnings[:] = dict.fromkeys([*self._response.warnings, *warnings])

    async def _finish(self, wanted: int, searched: int) -> Finished | None:
        """End the response, unless the model is still to read what it has searched for."""
        response, finished = self._response, self._finished
        if self._loop.cancelled or finished is None:
            return None
        if searched < wanted:
            self._warn(f"web_search: {wanted - searched} call(s) were over the limit.")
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
        response.usage, response.tutti = usage_of(finished.usage), stats_of(finished)
        response.tutti.warnings = response.warnings
        if response.store:
            try:
                await self.store(self.writer.events + 1 if self._prepared.body.stream else 0)
            except ApiError as error:  # the client still gets its answer
                response.store = False
                self._warn(f"store: {error.message}")
        self.writer.emit(f"response.{response.status}", response=response)
        return finished

"""Makes one response: a reply, or with hosted search several, stored before its last event."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from dataclasses import astuple

from coordinator import browser
from coordinator.api.account import account
from coordinator.api.delivery import Source
from coordinator.api.exchange import Exchange
from coordinator.api.responses.archive import archive_for
from coordinator.api.responses.draft import Draft
from coordinator.api.responses.items import CallItem, WebSearchCall
from coordinator.api.responses.outbox import Outbox
from coordinator.api.responses.plan import Plan
from coordinator.api.responses.response import Incomplete, IncompleteReason, new_response, usage_of
from coordinator.api.responses.search import Searches, pending
from coordinator.api.responses.tools import call_item, tool_called
from coordinator.errors import ApiError
from coordinator.events import Event, Finished, Idle, Moved, Output, Started, Usage
from tutti_proto.generation_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_REPETITION, ToolCall

_CUT_SHORT = (FINISH_REASON_LENGTH, FINISH_REASON_REPETITION)
_TRUNCATED = "truncation: the oldest turns were left out, to fit the model's context."


class Turn:
    """A Source. Whatever event it yields, Delivery sends what has gathered in the outbox."""

    def __init__(self, exchange: Exchange, plan: Plan) -> None:
        self._exchange = exchange
        self._plan = plan
        self._settings = exchange.services.settings
        self._response = new_response(plan.ids.response, plan.model.name, plan.body, plan.toolbox)
        self.outbox = Outbox(self._response, bool(plan.body.stream))
        self._searches = Searches(self._settings, plan.history.lookups, plan.body.max_tool_calls)
        self._draft = Draft(self._response.output, plan.ids, self.outbox, self._searches.cite)
        self._nodes: list[str] = []
        self._web_calls: list[ToolCall] = []
        self._finished: Finished | None = None  # all rounds so far, summed
        self._running: Source | asyncio.Task[WebSearchCall] | None = None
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
                    if self._take(event):
                        yield event
            except ApiError as error:
                if error.code == "context_length_exceeded" and self._shorten():
                    continue
                raise
            if not isinstance(event, Finished):
                return
            wanted, self._web_calls = self._web_calls, []
            admitted = [] if event.reason in _CUT_SHORT else self._searches.admit(wanted)
            for call in admitted:
                async for progress in self._search(call):
                    yield progress
            if finished := await self._conclude(len(wanted), len(admitted)):
                yield finished
                return

    def _submit(self) -> Source:
        spent = self._finished.usage.completion_tokens if self._finished else 0
        request = self._plan.request(self._response.output, spent, self._searches.allowed)
        self._running = reply = self._exchange.submit(self._plan.model, request)
        return reply

    def _add(self, output: Output) -> None:
        reasoning, content, toolbox = output.reasoning, output.content, self._plan.toolbox
        if reasoning:
            self._draft.add_reasoning(reasoning)
        if content or output.logprobs:
            self._draft.add_content(content, output.logprobs)
        for call in output.calls:
            tool = tool_called(call.name, toolbox.client)
            if tool is None and toolbox.searches and browser.is_browser_call(call.name):
                self._web_calls.append(call)
            else:
                self._draft.add_call(call_item(call, tool, self._plan.ids))

    def _take(self, event: Event) -> bool:
        """Returns whether the event has given the client any news."""
        if type(event) is Output:
            self._add(event)
            return True
        if isinstance(event, Finished):
            self._draft.close_text("incomplete" if event.reason in _CUT_SHORT else "completed")
            self._finished = _summed(self._finished, event)
            return False
        is_news = isinstance(event, Idle) or not self._nodes
        if isinstance(event, Moved) or (
            isinstance(event, Started) and self._nodes[-1:] != [event.node]
        ):
            self._nodes.append(event.node)
        if is_news:
            self.outbox.report_progress()
        return is_news

    def _shorten(self) -> bool:
        shortened = self._plan.shorten(self._response.output)
        if shortened and _TRUNCATED not in self._response.warnings:
            self._response.warnings.append(_TRUNCATED)
        return shortened

    async def _search(self, call: ToolCall) -> AsyncIterator[Event]:
        item = pending(call, self._plan.ids.item("web_search_call"))
        self._draft.begin_search(item)
        yield Output()
        if self._cancelled:
            return
        self._running = task = asyncio.create_task(self._searches.run(call, item.id))
        while not (await asyncio.wait([task], timeout=self._settings.keep_alive))[0]:
            self.outbox.report_progress()
            yield Idle()
        if not task.cancelled():
            self._draft.end_search(task.result())
            yield Output()

    async def _conclude(self, wanted: int, searched: int) -> Finished | None:
        """End the response, unless the model is still to read what it has searched for."""
        response, finished = self._response, self._finished
        if self._cancelled or finished is None:
            return None
        if searched < wanted:
            response.warnings.append(
                f"web_search: {wanted - searched} call(s) were over the limit."
            )
        clients_turn = any(isinstance(item, CallItem) for item in response.output)
        tokens_left = finished.usage.completion_tokens < (response.max_output_tokens or math.inf)
        reason: IncompleteReason | None = None
        if finished.reason in _CUT_SHORT:
            reason = "max_output_tokens"
        elif wanted and not clients_turn:
            if searched and tokens_left:
                return None
            reason = "max_output_tokens" if searched else "max_messages"
        response.status = "incomplete" if reason else "completed"
        response.incomplete_details = Incomplete(reason) if reason else None
        response.completed_at = None if reason else int(time.time())
        response.usage, response.tutti = usage_of(finished.usage), account(self._nodes, finished)
        if response.store:
            await self._store()
        self.outbox.put(f"response.{response.status}", response=response)
        return finished

    async def _store(self) -> None:
        """A store that fails must not cost the client its answer."""
        archive, history = archive_for(self._exchange.services), self._plan.history
        try:
            await archive.put(self._exchange.caller, self._response, history.items, history.lookups)
        except ApiError as error:
            self._response.store = False
            self._response.warnings.append(f"store: {error.message}")


def _summed(earlier: Finished | None, last: Finished) -> Finished:
    if earlier is None:
        return last
    usage = Usage(*map(sum, zip(astuple(earlier.usage), astuple(last.usage), strict=True)))
    seconds = earlier.decode_seconds + last.decode_seconds
    return Finished(last.reason, usage, last.stop_string, earlier.first_token_seconds, seconds)

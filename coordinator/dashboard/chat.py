"""The page's chat: a Chat Completions body in, and every round of the browse loop out."""

from collections.abc import AsyncIterator, Sequence
from typing import Any

from starlette.responses import Response

from coordinator.api.context import RequestContext
from coordinator.api.openai.chat_request import ChatRequest, chat_request
from coordinator.api.wire import SSE, sse_data
from coordinator.api.writer import stats_of
from coordinator.browser import loop
from coordinator.browser.results import CallResult, Visit
from coordinator.browser.room import ContextRoom
from coordinator.browser.tools import TOOLS, allow_native_calls
from coordinator.errors import ApiError
from coordinator.events import Event, EventStream, Finished, Idle, Moved, Output, Started
from tutti_proto import generation_pb2 as pb
from tutti_proto.cluster_pb2 import ModelInfo

_NOT_RUN = '{"error":"Tools are off. Answer without them."}'


class ChatBody(ChatRequest, kw_only=True):
    browse: bool = False
    visits: Sequence[Visit] = ()


async def chat(ctx: RequestContext, body: ChatBody) -> Response:
    model = ctx.model(body.model)
    reply = _DashboardReply(ctx, body, model, await ctx.translate(model, chat_request, body, model))
    return ctx.respond([reply], reply, stream=True)


class _DashboardReply:
    """An EventStream, and the Writer of what `static/chat/turn.js` reads."""

    media_type = SSE

    def __init__(
        self, ctx: RequestContext, body: ChatBody, model: ModelInfo, request: pb.Request
    ) -> None:
        self._ctx = ctx
        self._model = model
        self._request = request
        tools = [tool for tool in TOOLS if body.browse and tool.name in self._model.builtin_tools]
        self._request.tools.extend(tools)
        allow_native_calls(self._request)
        room = ContextRoom(model.context, self._count_tokens) if model.context else None
        # A call that was not asked for, as an older node allows, is told once that tools are off.
        self._loop = loop.BrowseLoop(ctx.services.settings, body.visits, None if tools else 0, room)
        self.cancel = self._loop.cancel
        self._round: list[Output] = []
        self._results: dict[str, CallResult] = {}
        self._chunk: dict[str, Any] = {}

    async def _count_tokens(self, text: str) -> int:
        request = pb.Request(raw=pb.RawPrompt(text=text))
        return len((await self._ctx.render(self._model, request)).tokens)

    def _generate(self) -> EventStream:
        if self._loop.exhausted:
            self._request.tool_choice = pb.TOOL_CHOICE_NONE
        return self._ctx.submit(self._model, self._request)

    async def __aiter__(self) -> AsyncIterator[Event]:
        finished = None
        async for event in self._loop.run(self._generate, lambda _: True):
            finished = event if isinstance(event, Finished) else finished
            self._chunk = self._handle(event)
            yield Idle()
        if finished and not self._loop.cancelled:
            yield finished

    def _handle(self, event: loop.BrowseEvent) -> dict[str, Any]:
        match event:
            case Started():
                last = self._loop.exhausted and bool(self._request.tools)
                return {"node": event.node, "out_of_rounds": last}
            case Moved():
                return {"moved_to": event.node}
            case Output():
                self._round.append(event)
                calls = [
                    {"id": c.id, "name": c.name, "arguments": c.arguments} for c in event.calls
                ]
                return {"reasoning": event.reasoning, "content": event.content, "calls": calls}
            case Finished():
                reason = pb.FinishReason.Name(event.reason).removeprefix("FINISH_REASON_").lower()
                event.warnings = [*self._ctx.warnings, *event.warnings]
                return {"finish": reason, "account": stats_of(event)}
            case loop.CallEnded():
                self._results[event.call.id] = event.result
                return {"results": {event.call.id: event.result}, "cut": event.cut}
            case loop.RoundEnded():
                not_run = CallResult(text=_NOT_RUN, action="", failed=True)
                refused = {call.id: not_run for call in event.refused}
                self._add_round(self._results | refused)
                return {"results": refused}
        return {}

    def _add_round(self, results: dict[str, CallResult]) -> None:
        outputs, self._round = self._round, []
        calls = [call for output in outputs for call in output.calls]
        messages = self._request.chat.messages
        messages.add(
            role=pb.ROLE_ASSISTANT,
            reasoning="".join(output.reasoning for output in outputs),
            content="".join(output.content for output in outputs),
            calls=calls,
        )
        for call in calls:
            text = results[call.id].text
            messages.add(role=pb.ROLE_TOOL, call_id=call.id, name=call.name, content=text)

    def write(self, event: Event, choice: int) -> bytes:
        return b"data: [DONE]\n\n" if isinstance(event, Finished) else sse_data(self._chunk)

    def fail(self, error: ApiError) -> bytes:
        return sse_data({"error": {"message": error.message}})

    def whole(self, replies: Sequence[Sequence[Event]]) -> object:
        raise AssertionError("the page always streams")

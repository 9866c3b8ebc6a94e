"""One generated reply: workers' updates go in, and one unbroken stream of events comes out."""

import time
from array import array
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from typing import Any

from coordinator.cluster.output_queue import FlushScheduler, OutputQueue
from coordinator.cluster.reasoning import ReasoningCache, new_call_id
from coordinator.cluster.request_state import ClusterRequest, copy_of
from coordinator.cluster.transcript import Transcript, mismatch
from coordinator.errors import ApiError
from coordinator.events import Event, Finished, Idle, Moved, Output, Started, Usage
from coordinator.metrics import Metrics
from coordinator.security.caller import Caller
from tutti_proto.generation_pb2 import Accepted, FinishReason, Request, ToolCall, Update


@dataclass(frozen=True)
class SharedState:
    """What all replies share."""

    flusher: FlushScheduler
    reasoning: ReasoningCache
    metrics: Metrics
    keep_alive: float


class GenerationStream(ClusterRequest):
    """An async iterator of events, which raises ApiError on a refusal or a failure."""

    def __init__(self, request: Request, caller: Caller, node: str, shared: SharedState) -> None:
        super().__init__(request, caller, node)
        self.usage = Usage()
        self._shared = shared
        self._queue = OutputQueue(shared.flusher)
        self._transcript = Transcript()
        self._accepted: bytes | None = None  # serialized, as a message would pin its whole report
        self._accepted_on: list[str] = []
        self._max_tokens = 0
        self._tokens = array("I")
        self._awaiting_token = True  # from the present worker
        self._first_token_at: float | None = None
        self._remembered = 0  # bytes of reasoning stored under earlier calls

    def __aiter__(self) -> "GenerationStream":
        return self

    def __anext__(self) -> Awaitable[Event]:
        return self._queue.get()

    def cancel(self) -> None:
        super().cancel()
        self._queue.discard()

    def receive(self, update: Update) -> None:
        # This runs for every token of every reply.
        if self._awaiting_token:
            self._receive_first(update)
        self._tokens.extend(update.tokens)
        reasoning, content = update.reasoning, update.content
        calls: Sequence[ToolCall] = update.calls
        if self._transcript.replaying:
            reasoning, content, calls = self._transcript.skip_replayed(reasoning, content, calls)
        output = Output(reasoning, content)
        size = len(reasoning) + len(content)
        if reasoning:
            self._transcript.reasoning += reasoning.encode()
        if content:
            self._transcript.content += content.encode()
        if calls:
            output.calls = [self._with_id(call) for call in calls]
            size += sum(call.ByteSize() for call in output.calls)
        if update.logprobs:
            # A copy, which lets go of the other replies' updates in the same report.
            copy = Update(logprobs=update.logprobs)
            output.logprobs = list(copy.logprobs)
            size += copy.ByteSize() + 1
        if size:
            self._queue.put_output(output, size)

    def _receive_first(self, update: Update) -> None:
        if update.HasField("accepted"):
            self._accept(update.accepted)
        if update.tokens:
            self._awaiting_token = False
            self.retries_without_progress = 0
            if self._first_token_at is None:
                self._first_token_at = time.monotonic()
                waited = self._first_token_at - self.arrived
                self._shared.metrics.first_token.labels(self.model).observe(waited)

    def _accept(self, accepted: Accepted) -> None:
        assert self.worker is not None
        self._accepted_on.append(self.worker.node)
        if self._accepted is not None:
            self._queue.put(Moved(self.worker.node))
            return
        self._accepted = accepted.SerializeToString()
        self._max_tokens = accepted.max_tokens
        # From here on the prompt travels as tokens. Only a copy gives its text's memory back.
        self.request.ClearField("input")
        self.request = copy_of(self.request)
        self.usage.prompt_tokens = len(accepted.prompt)
        self.vocabulary = self.worker.model.vocabulary_hash
        self._queue.put(Started(self.worker.node, self.usage.prompt_tokens))

    def _with_id(self, call: ToolCall) -> ToolCall:
        call = ToolCall(id=new_call_id(), name=call.name, arguments=call.arguments)
        self._transcript.calls.append(call)
        reasoning = bytes(self._transcript.reasoning[self._remembered :])
        self._remembered += len(reasoning)
        self._shared.reasoning.remember(self.caller, self.model, call.id, reasoning)
        return call

    def interrupt(self) -> None:
        self._awaiting_token = True
        if self._accepted is not None:
            self._transcript.rewind()
            self.prefixes.tokens = self.usage.prompt_tokens + len(self._tokens)
            self.min_context = max(self.min_context, self.prefixes.tokens + 1)
            self.request.ClearField("input")
            self.request.resume.accepted.ParseFromString(self._accepted)
            self.request.resume.generated.extend(self._tokens)

    def context_wanted(self) -> int:
        if self._accepted is None:
            return super().context_wanted()
        return self.usage.prompt_tokens + self._max_tokens

    def complete(self, update: Update) -> str:
        if self._transcript.replaying:
            raise mismatch()
        self._count_tokens()
        finish, usage, now = update.finish, self.usage, time.monotonic()
        usage.completion_tokens = finish.completion_tokens
        usage.reasoning_tokens = finish.reasoning_tokens
        # A worker that resumed the reply may have had generated tokens in its cache, too.
        usage.cached_tokens = min(finish.cached_tokens, usage.prompt_tokens)
        first = now if self._first_token_at is None else self._first_token_at
        seconds = (first - self.arrived, now - first)
        event = Finished(finish.reason, usage, finish.stop_string, *seconds, self._accepted_on)
        self._shared.metrics.count_reply(self.model, event, finish)
        if self._remembered:  # the call's result may be sent at once, to another coordinator
            self._shared.reasoning.when_shared(lambda: self._deliver_last(event))
        else:
            self._deliver_last(event)
        return FinishReason.Name(finish.reason).removeprefix("FINISH_REASON_").lower()

    def _deliver_last(self, event: Finished) -> None:
        self._queue.put(event)
        self._queue.close()

    def abort(self, error: ApiError | None) -> None:
        self._queue.close(error)
        self._count_tokens()

    def tick(self, seconds: float) -> None:
        self._count_tokens()
        self._queue.idle_seconds += seconds
        if self._queue.idle_seconds >= self._shared.keep_alive and self._queue.empty:
            self._queue.put(Idle())

    def _count_tokens(self) -> None:
        if new := len(self._tokens) - self.usage.completion_tokens:
            self.usage.completion_tokens += new
            self._shared.metrics.generated_tokens.labels(self.model).inc(new)

    @property
    def phase(self) -> str:
        if self._awaiting_token:
            return "moving" if self._tokens else super().phase
        if self._transcript.content or self._transcript.calls:
            return "answering"
        return "reasoning" if self._transcript.reasoning else "generating"

    def describe(self) -> dict[str, Any]:
        first = self._first_token_at
        return super().describe() | {
            "prompt_tokens": self.usage.prompt_tokens,
            "cached_tokens": self.usage.cached_tokens,
            "completion_tokens": self.usage.completion_tokens,
            "first_token_seconds": None if first is None else round(first - self.arrived, 3),
            "moves": max(len(self.nodes) - 1, 0),
        }

"""One generated reply: workers' updates go in, and one unbroken stream of events comes out."""

import time
from array import array
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from coordinator.cluster.output_queue import FlushScheduler, OutputQueue
from coordinator.cluster.reasoning import ReasoningCache
from coordinator.cluster.request_state import ClusterRequest, copy_of
from coordinator.cluster.transcript import Transcript, mismatch, unreadable_call
from coordinator.errors import ApiError
from coordinator.events import (
    CACHE_SOURCES,
    CUT_SHORT,
    Event,
    Finished,
    Idle,
    Moved,
    Output,
    PromptLogprobs,
    Started,
    Usage,
)
from coordinator.metrics import Metrics
from coordinator.security.caller import Caller
from tutti_proto.generation_pb2 import (
    FAILURE_KIND_TOO_LONG,
    Accepted,
    FinishReason,
    Request,
    TokenLogprob,
    ToolCall,
    Update,
)
from tutti_proto.revisions import REVISION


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
        self._chat = b""
        self._accepted_on: list[str] = []
        self._warnings: Sequence[str] = ()
        self._truncated = False
        self._scored = self._rescored = 0  # prompt tokens: passed on, and from the present worker
        self._max_tokens = 0
        self.token_ids = array("I")
        self._highest = (0, -1)  # the highest id in the prompt and in so many generated tokens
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
        if update.HasField("waiting"):
            self.waiting = update.waiting
        self.token_ids.extend(update.tokens)
        reasoning, content = update.reasoning, update.content
        calls: Sequence[ToolCall] = update.calls
        if self._transcript.replaying:
            reasoning, content, calls = self._transcript.skip_replayed(reasoning, content, calls)
        if self._transcript.open_call and (reasoning or content):
            self._transcript.open_call.read_as_text = True
            reasoning = content = ""
        output = Output(reasoning, content)
        size = len(reasoning) + len(content)
        if reasoning:
            self._transcript.reasoning += reasoning.encode()
        if content:
            self._transcript.content += content.encode()
        if calls:
            output.calls = [self._add_call(call) for call in calls]
            size += sum(call.ByteSize() for call in output.calls)
        if update.logprobs:
            # A copy, which lets go of the other replies' updates in the same report.
            copy = Update(logprobs=update.logprobs)
            output.logprobs = list(copy.logprobs)
            size += copy.ByteSize() + 1
        if size:
            self._queue.put_output(output, size)
        if update.HasField("call_piece") and (new := self._transcript.add_piece(update.call_piece)):
            self._queue.put_output(new, len(new.arguments))

    def _receive_first(self, update: Update) -> None:
        if update.HasField("accepted"):
            self._accept(update.accepted)
        if update.prompt_logprobs:
            self._add_prompt_logprobs(update.prompt_logprobs)
        if update.failure.kind == FAILURE_KIND_TOO_LONG:
            assert self.worker is not None
            self.untruncated = self.request.chat.truncate and self.worker.revision < REVISION
        if update.tokens:
            self._awaiting_token = self.waiting = False
            self.retries_without_progress = 0
            if self._first_token_at is None:
                self._first_token_at = time.monotonic()
                waited = self._first_token_at - self.arrived
                self._shared.metrics.first_token.labels(self.model).observe(waited)

    def _accept(self, accepted: Accepted) -> None:
        assert self.worker is not None
        self._accepted_on.append(self.worker.node)
        self.vocabulary = self.worker.model.vocabulary_hash
        if self._accepted is not None:
            self._queue.put(Moved(self.worker.node))
            return
        self._accepted = accepted.SerializeToString()
        self._max_tokens, self._warnings = accepted.max_tokens, list(accepted.warnings)
        self._truncated, self.untruncated = accepted.truncated, False
        self.request.stop.extend(accepted.stop)  # the card's, which older workers know nothing of
        # From here on the prompt travels as tokens, unless this worker has read images in it.
        self.has_images &= self.worker.model.vision
        self._chat = self.request.chat.SerializeToString() if self.has_images else b""
        if self._chat and (accepted.cut or accepted.system):
            self.newer_options.append("truncate or a card's system prompt")
        self.request.ClearField("input")
        self.request = copy_of(self.request)  # only a copy gives the input's memory back
        self.usage.prompt_tokens = len(accepted.prompt)
        self._queue.put(Started(self.worker.node, self.usage.prompt_tokens))

    def _add_prompt_logprobs(self, logprobs: Sequence[TokenLogprob]) -> None:
        """A worker that takes over begins again at the first token."""
        new = Update(prompt_logprobs=logprobs[self._scored - self._rescored :]).prompt_logprobs
        self._rescored += len(logprobs)
        if new:
            self._scored += len(new)
            self._queue.put(PromptLogprobs(list(new)))

    def _add_call(self, call: ToolCall) -> ToolCall:
        rest, call = self._transcript.add_call(call)
        if rest:
            self._queue.put_output(rest, 0)  # the whole call, which comes next, is counted
        reasoning = bytes(self._transcript.reasoning[self._remembered :])
        self._remembered += len(reasoning)
        self._shared.reasoning.remember(self.caller, self.model, call.id, reasoning)
        return call

    def interrupt(self) -> None:
        self._awaiting_token = True
        if self._accepted is not None:
            self._transcript.rewind()
            self._rescored = 0
            if self._scored == self.usage.prompt_tokens:
                self.request.prompt_logprobs = False
            self.prefixes.tokens = self.usage.prompt_tokens + len(self.token_ids)
            self.min_context = max(self.min_context, self.prefixes.tokens + 1)
            self.request.ClearField("input")
            self.request.resume.accepted.ParseFromString(self._accepted)
            self.request.resume.generated.extend(self.token_ids)
            if self._chat:
                self.request.resume.chat.ParseFromString(self._chat)

    def context_wanted(self) -> int:
        if self._accepted is None:
            return super().context_wanted()
        return self.usage.prompt_tokens + self._max_tokens

    def highest_token(self) -> int:
        highest, counted = self._highest
        if counted < 0:
            accepted = Accepted.FromString(self._accepted or b"")
            highest, counted = max([0, *accepted.prompt, *accepted.sampling.logit_bias]), 0
        self._highest = (max([highest, *self.token_ids[counted:]]), len(self.token_ids))
        return self._highest[0]

    def complete(self, update: Update) -> str:
        if self._transcript.replaying:
            raise mismatch()
        if self._transcript.open_call and update.finish.reason not in CUT_SHORT:
            raise unreadable_call()
        self._count_tokens()
        finish, usage, now = update.finish, self.usage, time.monotonic()
        usage.completion_tokens = finish.completion_tokens
        usage.reasoning_tokens = finish.reasoning_tokens
        # A worker that resumed the reply may have had generated tokens in its cache, too.
        usage.cached_tokens = min(finish.cached_tokens, usage.prompt_tokens)
        usage.cache_sources = _by_source(usage.cached_tokens, finish.cache_sources)
        first = now if self._first_token_at is None else self._first_token_at
        seconds = (first - self.arrived, now - first)
        event = Finished(finish.reason, usage, finish.stop_string, *seconds)
        event.nodes, event.warnings = self._accepted_on, self._warnings
        event.truncated = self._truncated
        event.draft_tokens = finish.draft_tokens
        event.accepted_draft_tokens = finish.accepted_draft_tokens
        if self.request.return_tokens:
            event.prompt_ids = list(Accepted.FromString(self._accepted or b"").prompt)
            event.reply_ids = self.token_ids.tolist()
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
        self._chat = b""
        self._count_tokens()

    def tick(self, seconds: float) -> None:
        self._count_tokens()
        self._queue.idle_seconds += seconds
        if self._queue.idle_seconds >= self._shared.keep_alive and self._queue.empty:
            self._queue.put(Idle())

    def _count_tokens(self) -> None:
        if new := len(self.token_ids) - self.usage.completion_tokens:
            self.usage.completion_tokens += new
            self._shared.metrics.generated_tokens.labels(self.model).inc(new)

    @property
    def phase(self) -> str:
        if self._awaiting_token:
            return "moving" if self.token_ids else super().phase
        if self.waits_on_worker:  # preempted
            return "queued"
        if self._transcript.content or self._transcript.calls or self._transcript.open_call:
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


def _by_source(cached: int, reported: Mapping[str, int]) -> dict[str, int]:
    """Counts that add up to `cached`. An older worker has only its device, and reports none."""
    counts = dict.fromkeys(CACHE_SOURCES, 0)
    for source in CACHE_SOURCES:
        counts[source] = min(reported.get(source, 0), cached)
        cached -= counts[source]
    counts["device"] += cached
    return counts

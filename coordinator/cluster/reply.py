"""One generated reply: workers' updates go in, and one unbroken stream of events comes out."""

import time
from array import array
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from coordinator.cluster.mailbox import Mailbox, Pacer
from coordinator.cluster.reasoning import ReasoningMemory, new_call_id
from coordinator.cluster.ticket import Ticket, copy_of
from coordinator.cluster.transcript import Replay, Transcript, mismatch
from coordinator.errors import ApiError
from coordinator.events import Event, Finished, Idle, Moved, Output, Started, Usage
from coordinator.metrics import Metrics
from coordinator.security.caller import Caller
from tutti_proto.generation_pb2 import Accepted, FinishReason, Request, ToolCall, Update


@dataclass(frozen=True)
class Relay:
    """What all replies share."""

    pacer: Pacer
    reasoning: ReasoningMemory
    metrics: Metrics
    keep_alive: float


class Reply(Ticket):
    """An async iterator of events, which raises ApiError on a refusal or a failure."""

    def __init__(self, request: Request, caller: Caller, relay: Relay) -> None:
        super().__init__(request, caller)
        self.usage = Usage()
        self._relay = relay
        self._mailbox = Mailbox(relay.pacer)
        self._transcript = Transcript()
        self._accepted: bytes | None = None  # serialized, as a message would pin its whole report
        self._max_tokens = 0
        self._tokens = array("I")
        self._replay: Replay | None = None
        self._opening = True  # this worker has yet to accept it and give a token
        self._first_token_at: float | None = None
        self._remembered = 0  # bytes of reasoning stored under earlier calls

    def __aiter__(self) -> "Reply":
        return self

    def __anext__(self) -> Awaitable[Event]:
        return self._mailbox.get()

    def divert(self, outlet: Callable[[Output], bool]) -> None:
        """While the reader waits, offer output to `outlet`. The reader gets what that declines."""
        self._mailbox.outlet = outlet

    def cancel(self) -> None:
        super().cancel()
        self._mailbox.discard()

    def receive(self, update: Update) -> None:
        # This runs for every token of every reply.
        if self._opening:
            self._open(update)
        self._tokens.extend(update.tokens)
        reasoning, content = update.reasoning, update.content
        calls: Sequence[ToolCall] = update.calls
        if self._replay is not None:
            reasoning, content, calls = self._replay.news(reasoning, content, calls)
            if self._replay.caught_up:
                self._replay = None
        output = Output(reasoning, content)
        size = len(reasoning) + len(content)
        if reasoning:
            self._transcript.reasoning += reasoning.encode()
        if content:
            self._transcript.content += content.encode()
        if calls:
            output.calls = [self._mint(call) for call in calls]
            size += sum(call.ByteSize() for call in output.calls)
        if update.logprobs:
            # A copy, which lets go of the other replies' updates in the same report.
            copy = Update(logprobs=update.logprobs)
            output.logprobs = list(copy.logprobs)
            size += copy.ByteSize() + 1
        if size:
            self._mailbox.put_output(output, size)

    def _open(self, update: Update) -> None:
        if update.HasField("accepted"):
            self._accept(update.accepted)
        if update.tokens:
            self._opening = False
            self.losses_in_place = 0
            if self._first_token_at is None:
                self._first_token_at = time.monotonic()
                waited = self._first_token_at - self.arrived
                self._relay.metrics.first_token.labels(self.model).observe(waited)

    def _accept(self, accepted: Accepted) -> None:
        assert self.worker is not None
        if self._accepted is not None:
            self._mailbox.put(Moved(self.worker.node))
            return
        self._accepted = accepted.SerializeToString()
        self._max_tokens = accepted.max_tokens
        # From here on the prompt travels as tokens. Only a copy gives its text's memory back.
        self.request.ClearField("input")
        self.request = copy_of(self.request)
        self.usage.prompt_tokens = len(accepted.prompt)
        self.vocabulary = self.worker.hello.model.vocabulary_hash
        self._mailbox.put(Started(self.worker.node, self.usage.prompt_tokens))

    def _mint(self, call: ToolCall) -> ToolCall:
        call = ToolCall(id=new_call_id(), name=call.name, arguments=call.arguments)
        self._transcript.calls.append(call)
        reasoning = bytes(self._transcript.reasoning[self._remembered :])
        self._remembered += len(reasoning)
        self._relay.reasoning.remember(self.caller, self.model, call.id, reasoning)
        return call

    def interrupt(self) -> None:
        self._count_tokens()
        self._opening = True
        if self._accepted is not None:
            replay = Replay(self._transcript)
            self._replay = None if replay.caught_up else replay
            self.prefixes.tokens = self.usage.prompt_tokens + len(self._tokens)
            self.min_context = max(self.min_context, self.prefixes.tokens + 1)

    def next_request(self) -> Request:
        if self._accepted is not None:
            self.request.ClearField("input")
            self.request.resume.accepted.ParseFromString(self._accepted)
            self.request.resume.generated.extend(self._tokens)
        return self.request

    def context_wanted(self) -> int:
        if self._accepted is None:
            return super().context_wanted()
        return self.usage.prompt_tokens + self._max_tokens

    def complete(self, update: Update) -> str:
        if self._replay is not None:
            raise mismatch()
        self._count_tokens()
        finish, usage, now = update.finish, self.usage, time.monotonic()
        usage.completion_tokens = finish.completion_tokens
        usage.reasoning_tokens = finish.reasoning_tokens
        # A worker that resumed the reply may have had generated tokens in its cache, too.
        usage.cached_tokens = min(finish.cached_tokens, usage.prompt_tokens)
        first = now if self._first_token_at is None else self._first_token_at
        event = Finished(
            finish.reason, usage, finish.stop_string, first - self.arrived, now - first
        )
        self._relay.metrics.count_reply(self.model, event, finish)
        if self._remembered:  # the call's result may be sent at once, to another coordinator
            self._relay.reasoning.when_shared(lambda: self._deliver_last(event))
        else:
            self._deliver_last(event)
        return FinishReason.Name(finish.reason).removeprefix("FINISH_REASON_").lower()

    def _deliver_last(self, event: Finished) -> None:
        self._mailbox.put(event)
        self._mailbox.close()

    def abort(self, error: ApiError | None) -> None:
        self._count_tokens()
        self._mailbox.close(error)

    def tick(self, seconds: float) -> None:
        self._count_tokens()
        mailbox = self._mailbox
        mailbox.idle_seconds += seconds
        if mailbox.idle_seconds >= self._relay.keep_alive and mailbox.empty:
            mailbox.put(Idle())

    def _count_tokens(self) -> None:
        if new := len(self._tokens) - self.usage.completion_tokens:
            self.usage.completion_tokens += new
            self._relay.metrics.generated_tokens.labels(self.model).inc(new)
            if self.worker is not None:
                self.worker.generated_tokens += new

    @property
    def phase(self) -> str:
        if self._opening:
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

"""One reply's state: the engine hands it each token, and it answers with what may follow."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from parsers import Format, Opening, Phase
from runner.engines.interface import ANYTHING, DONE, Logprobs, Next
from runner.errors import InvalidRequest
from runner.generation import sampling
from runner.generation.failures import failure_of
from runner.generation.grammar.matcher import GrammarError
from runner.generation.loop_guard import LoopGuard
from runner.generation.model import LoadedModel
from runner.generation.reply import Reply
from runner.generation.steering import Steering
from runner.prompts.framing import able_to_call, frame_for
from runner.prompts.framing.demand import Demand
from tutti_proto import generation_pb2 as pb


class RequestState:
    def __init__(
        self,
        model: LoadedModel,
        request: pb.Request,
        demand: Demand,
        accepted: pb.Accepted,
        checkpoints: Sequence[int] = (),
    ) -> None:
        self.tokens = list(accepted.prompt)
        self.prompt_length = len(self.tokens)
        self.limit = min(self.prompt_length + accepted.max_tokens, model.context)
        self.checkpoints = checkpoints
        self.sampling = sampling.for_engine(accepted.sampling)
        self.top_logprobs = request.top_logprobs if request.HasField("top_logprobs") else None
        self.cached_tokens = 0
        self.next = ANYTHING

        raw = not accepted.opening
        format = Format() if raw else model.format
        format = able_to_call(format) if demand.required else format
        self._opening = Opening(accepted.opening or Opening.TURN)
        self._reply = Reply(model, request, format, self._opening, demand.functions)
        self.news = self._reply.news
        budgeted = format.reasoning and accepted.HasField("thinking_budget")
        self._steering = Steering(
            model,
            frame_for(format, demand, model.tokenizer.markers),
            self._reply,
            self.tokens,
            accepted.thinking_budget if budgeted else None,
        )
        self.steers = self._steering.active
        self._schema_field = "tools" if demand.content is None else "response_format"
        # Whoever writes a raw prompt may name markers as stop strings, though they give no text.
        self._stops = model.stop_tokens(request.stop if raw else ())
        self._guard = LoopGuard(request.loop_guard)
        self._loops = 0
        # A step leaves the CPU's caches cold, so text is cheaper to parse a message at a time.
        self._patient = not (request.stop or request.single_call) and self.top_logprobs is None
        self._markers = model.marker_ids
        self._unread: list[int] = []

    def start(self, generated: Sequence[int] = ()) -> None:
        """Replay what another worker generated, if any. Raises InvalidRequest."""
        try:
            self._steering.start(self._opening)
            self._check_end()
            for token in generated:
                if not self.next.done:
                    self._take(token, None)
            self.news.forget_tokens()
            self._steer()
        except (GrammarError, RecursionError) as error:
            raise self._refusal(error) from None

    def accept(self, token: int, logprobs: Logprobs | None = None) -> Next:
        try:
            self._take(token, logprobs)
            if self._steering.active:
                self._steer()
        except Exception as error:
            self.fail(self._refusal(error) if isinstance(error, GrammarError) else error)
        return self.next

    def fail(self, error: Exception) -> None:
        if not self.next.done:
            self._unread.clear()
            self.news.end(failure_of(error))
            self.next = DONE

    def take_news(self) -> list[pb.Update]:
        self._catch_up()
        return self.news.take()

    def _take(self, token: int, logprobs: Logprobs | None) -> None:
        reply, steering = self._reply, self._steering
        self.tokens.append(token)
        self.news.tokens.append(token)
        if self._patient and not steering.active and token not in self._markers and reply.flowing:
            self._unread.append(token)
            looping = self._guard.feed(token)
            if looping or len(self.tokens) >= self.limit:
                self._catch_up()
                self._check_end(looping)
            return
        self._catch_up()
        events = reply.flush(cut=False) if token in self._stops else reply.read(token, logprobs)
        if steering.active:
            events = steering.follow(token, events)
        if events:
            reply.deliver(events)
        self._check_end(self._guard.feed(token))

    def _catch_up(self) -> None:
        for token in self._unread:
            self._reply.deliver(self._reply.read(token, None))
        self._unread.clear()

    def _check_end(self, looping: bool = False) -> None:
        reply = self._reply
        if reply.complete or reply.phase is Phase.DONE or self._steering.finished:
            self._finish(pb.FINISH_REASON_STOP)
        elif looping and not self._break_loop():
            self._finish(pb.FINISH_REASON_REPETITION)
        elif len(self.tokens) >= self.limit:
            self._finish(pb.FINISH_REASON_LENGTH)

    def _break_loop(self) -> bool:
        """Returns whether the reply can go on."""
        self._loops += 1
        self._guard.reset()
        self.steers = True
        return self._reply.in_reasoning and self._steering.end_reasoning()

    def _steer(self) -> None:
        forced: list[int] = []
        while not self.next.done and (run := self._steering.forced()):
            if self.top_logprobs is not None and self._reply.phase is not Phase.REASONING:
                # The same token, but sampled, so that it has a log probability.
                self.next = Next(tuple(forced), _only(run[0]))
                return
            for token in run:
                if not self.next.done:
                    forced.append(token)
                    self._take(token, None)
        if not self.next.done:
            mask = self._steering.mask()
            self.next = Next(tuple(forced), mask) if forced or mask is not None else ANYTHING

    def _finish(self, reason: "pb.FinishReason.ValueType") -> None:
        finish = self._reply.finish(reason)
        finish.completion_tokens = len(self.tokens) - self.prompt_length
        finish.cached_tokens = self.cached_tokens
        finish.loops = self._loops
        self.news.end(finish)
        self.next = DONE

    def _refusal(self, error: Exception) -> InvalidRequest:
        field = self._schema_field
        return InvalidRequest(
            f"A schema in {field} cannot be enforced ({error}). Simplify it.", field
        )


def _only(token: int) -> NDArray[np.int32]:
    mask = np.zeros(token // 32 + 1, np.uint32)
    mask[-1] = 1 << token % 32
    return mask.view(np.int32)

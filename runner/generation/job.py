"""One reply's state: the engine hands it each token, and it answers with what may follow."""

from collections.abc import Sequence

from parsers import Format, Opening, Phase
from runner.engines.interface import ANYTHING, DONE, Logprobs, Next
from runner.generation import sampling
from runner.generation.failures import failure_of
from runner.generation.loop_guard import LoopGuard
from runner.generation.model import Model
from runner.generation.reply import Reply
from tutti_proto import generation_pb2 as pb


class Job:
    def __init__(
        self,
        model: Model,
        request: pb.Request,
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
        self.steers = False
        format = model.format if accepted.opening else Format()
        self._reply = Reply(model, request, format, Opening(accepted.opening or Opening.TURN))
        self.news = self._reply.news
        self._stops = frozenset(model.stops)
        self._guard = LoopGuard(request.loop_guard)
        self._loops = 0

    def start(self, generated: Sequence[int] = ()) -> None:
        for token in generated:
            self._take(token, None)
        self.news.forget_tokens()

    def accept(self, token: int, logprobs: Logprobs | None = None) -> Next:
        try:
            self._take(token, logprobs)
        except Exception as error:
            self.fail(error)
        return self.next

    def fail(self, error: Exception) -> None:
        if not self.next.done:
            self.news.end(failure_of(error))
            self.next = DONE

    def _take(self, token: int, logprobs: Logprobs | None) -> None:
        reply = self._reply
        self.tokens.append(token)
        self.news.tokens.append(token)
        reply.deliver(
            reply.flush(cut=False) if token in self._stops else reply.read(token, logprobs)
        )
        if reply.complete or reply.phase is Phase.DONE:
            self._finish(pb.FINISH_REASON_STOP)
        elif self._guard.feed(token):
            self._loops += 1
            self._finish(pb.FINISH_REASON_REPETITION)
        elif len(self.tokens) >= self.limit:
            self._finish(pb.FINISH_REASON_LENGTH)

    def _finish(self, reason: "pb.FinishReason.ValueType") -> None:
        finish = self._reply.finish(reason)
        finish.completion_tokens = len(self.tokens) - self.prompt_length
        finish.cached_tokens = self.cached_tokens
        finish.loops = self._loops
        self.news.end(finish)
        self.next = DONE

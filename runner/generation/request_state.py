"""One request's state: the scheduler gives it each token, and it answers with what may follow."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from parsers import Format, Opening, Phase
from runner.engines.interface import ANYTHING, DONE, Logprobs, MediaSpan, Next
from runner.generation import sampling
from runner.generation.failures import failure_of
from runner.generation.grammar.constraints import unenforceable
from runner.generation.grammar.matcher import GrammarError
from runner.generation.guided_decoding import GuidedDecoder
from runner.generation.logprobs import token_logprob
from runner.generation.loop_guard import LoopGuard
from runner.generation.model import LoadedModel
from runner.generation.output_processor import OutputProcessor
from runner.generation.stop_strings import StopStrings
from runner.generation.stop_tokens import StopTokens
from runner.prompts import Prompt
from runner.prompts.grammar import Constraints, reply_grammar, with_call_format
from tutti_proto import generation_pb2 as pb

_MAX_FORCED = 512  # tokens at a time, since other replies wait meanwhile


class RequestState:
    def __init__(
        self,
        model: LoadedModel,
        request: pb.Request,
        constraints: Constraints,
        accepted: pb.Accepted,
        prompt: Prompt | None = None,
    ) -> None:
        """Replays the tokens of a resumed request. Raises InvalidRequest."""
        self.tokens = list(accepted.prompt)
        self.prompt_length = len(self.tokens)
        # The prompt is then computed for the cache, and the token that follows it is dropped.
        self._prefill_only = not (accepted.max_tokens or request.prompt_logprobs)
        reply = 1 if self._prefill_only else accepted.max_tokens
        self.limit = min(self.prompt_length + reply, model.context)
        self.checkpoints: Sequence[int] = prompt.checkpoints if prompt else ()
        self.media: Sequence[MediaSpan] = prompt.media if prompt else ()
        self.cache_salt = request.cache_salt
        self.sampling = sampling.for_engine(accepted.sampling)
        self.top_logprobs = request.top_logprobs if request.HasField("top_logprobs") else None
        self.cached_tokens = 0
        self.cache_sources: dict[str, int] = {}
        self.next = ANYTHING
        self.draft_tokens = self.accepted_draft_tokens = 0
        self.unscored = self.prompt_length - 1 if request.prompt_logprobs else 0

        format = model.format if accepted.opening else Format()
        if constraints.constrains_calls:  # a call may be forced, at once or after a rejected one
            format = with_call_format(format)
        opening = Opening(accepted.opening or Opening.TURN)
        stop = list(request.stop or accepted.stop)
        self._stops = StopTokens(model, request, accepted, stop)
        self._stop_strings, self._min_tokens = StopStrings(stop), request.min_tokens
        self._output = OutputProcessor(
            model, request, format, opening, constraints.functions, self._stop_strings
        )
        self._piece = model.piece
        if request.prompt_logprobs:
            self._emit_scores([Logprobs(0.0, ())], start=0)
        grammar = reply_grammar(format, constraints, model.tokenizer.markers)
        budgeted = format.reasoning and accepted.HasField("thinking_budget")
        budget = accepted.thinking_budget if budgeted else None
        self._schema_field = constraints.source
        self._guard = LoopGuard(request.loop_guard)
        self._loops = 0
        try:
            self._guide = GuidedDecoder(model, grammar, self._output, self.tokens, budget)
            self._guide.start(opening)
            self._check_end()
            for token in request.resume.generated:
                if not self.next.done:
                    self._append(token, None)
            self._sent = len(self.tokens)  # how many tokens the coordinator has
            if not self._prefill_only:
                self._plan_next()
        except (GrammarError, RecursionError) as error:
            raise unenforceable(self._schema_field, error) from None

    @property
    def guided(self) -> bool:
        """False promises no forced token, except to break a loop or reject a call."""
        return self._guide.guided

    @property
    def urgent(self) -> bool:
        """Whether there is output that should not wait for the flush interval."""
        return self._output.buffer.urgent

    def accept(self, token: int, logprobs: Logprobs | None = None) -> Next:
        if self._prefill_only:
            self._finish(pb.FINISH_REASON_LENGTH)
            return self.next
        try:
            self._append(token, logprobs)
            if self._guide.active or self._stops.restricts:
                self._plan_next()
        except GrammarError as error:
            self.fail(unenforceable(self._schema_field, error))
        except Exception as error:
            self.fail(error)
        return self.next

    def accept_prompt(self, logprobs: Sequence[Logprobs]) -> None:
        self._emit_scores(logprobs, start=self.prompt_length - self.unscored)
        self.unscored -= len(logprobs)
        self._check_end()

    def fail(self, error: Exception) -> None:
        if not self.next.done:
            self._output.buffer.end(pb.Update(failure=failure_of(error)))
            self.next = DONE

    def take_updates(self) -> list[pb.Update]:
        # If the reply moves, tokens left out here are sampled again, with their log probabilities.
        end = len(self.tokens) - (0 if self.next.done else self._output.withheld)
        unsent, self._sent = self.tokens[self._sent : end], max(self._sent, end)
        return self._output.buffer.take(unsent)

    @property
    def _generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    def _emit_scores(self, logprobs: Sequence[Logprobs], start: int) -> None:
        self._output.buffer.add("prompt_logprobs").prompt_logprobs.extend(
            token_logprob(self._piece, self.tokens[place], scores)
            for place, scores in enumerate(logprobs, start)
        )

    def _append(self, token: int, logprobs: Logprobs | None) -> None:
        output = self._output
        self.tokens.append(token)
        stopped = token in self._stops.ids
        events = output.stop(token, logprobs) if stopped else output.parse(token, logprobs)
        if self._guide.active:
            events = self._guide.advance(token, events)
        if self._stops.restricts:
            self._stop_strings.enabled = self._generated > self._min_tokens
        output.emit(events)
        if (call := output.open_call) and self._guide.will_allow(call.name):
            output.stream_call(call)
        looping = self._guard.feed(token)
        if self._stops.restricts and self._stops.barred(self._generated) and not stopped:
            looping = False  # the client has asked for these tokens, whatever they are
            if output.phase is Phase.DONE and not self._guide.finished:  # as by Harmony's <|end|>
                output.restart(Opening.WITHIN_CONTENT)
        self._check_end(looping)

    def _check_end(self, looping: bool = False) -> None:
        output = self._output
        if self.unscored:
            return
        if output.complete or output.phase is Phase.DONE or self._guide.finished:
            self._finish(pb.FINISH_REASON_STOP)
        elif looping and not self._break_loop():
            self._finish(pb.FINISH_REASON_REPETITION)
        elif len(self.tokens) >= self.limit:
            self._finish(pb.FINISH_REASON_LENGTH)

    def _break_loop(self) -> bool:
        """Returns whether the reply can go on."""
        self._loops += 1
        self._guard.reset()
        return self._output.in_reasoning and self._guide.end_reasoning()

    def _plan_next(self) -> None:
        """Append the forced tokens, and compute the mask for the token after them."""
        forced: list[int] = []
        while not self.next.done and (run := self._guide.forced()):
            scored = self.top_logprobs is not None and self._output.phase is not Phase.REASONING
            if scored or len(forced) >= _MAX_FORCED:
                # The same token, but sampled: it gets a log probability, and a step goes by.
                self.next = Next(tuple(forced), mask_of(run[0]))
                return
            forced.append(run[0])
            self._append(run[0], None)
        if not self.next.done:
            mask = self._stops.restrict(self._guide.mask(), self._generated)
            self.next = Next(tuple(forced), mask) if forced or mask is not None else ANYTHING

    def _finish(self, reason: "pb.FinishReason.ValueType") -> None:
        finish = self._output.finish(reason)
        finish.completion_tokens = self._generated
        finish.draft_tokens = self.draft_tokens
        finish.accepted_draft_tokens = self.accepted_draft_tokens
        finish.cached_tokens = self.cached_tokens
        finish.cache_sources.update(self.cache_sources)
        finish.loops = self._loops
        self._output.buffer.end(pb.Update(finish=finish))
        self.next = DONE


def mask_of(token: int) -> NDArray[np.int32]:
    """The mask that allows only this token."""
    mask = np.zeros(token // 32 + 1, np.uint32)
    mask[-1] = 1 << token % 32
    return mask.view(np.int32)

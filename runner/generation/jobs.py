"""Engine work that has no client: a prefill for another worker, or a probe."""

from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from runner.engines.interface import ANYTHING, DONE, Logprobs, MediaSpan, Next, SamplingParams
from runner.generation.request_state import mask_of

_TOP_LOGPROBS = 256


class PrefillJob:
    """Prefills a prompt, and gives the distribution before each token of `continuation`.

    `result` may be waited for, and `fail` called, on any thread.
    """

    def __init__(
        self,
        prompt: Sequence[int],
        cache_salt: str,
        checkpoints: Sequence[int] = (),
        continuation: Sequence[int] = (),
        *,
        in_load: bool = False,
        timed: bool = True,
    ) -> None:
        self.result: Future[list[Logprobs]] = Future()
        self.in_load = in_load  # it counts as a request in the worker's load
        self.timed = timed  # its steps count toward the worker's speeds
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.limit = len(prompt) + max(len(continuation), 1)
        self.media: Sequence[MediaSpan] = ()
        self.cache_salt = cache_salt
        self.checkpoints: Sequence[int] = sorted({*checkpoints, len(prompt) - 1})
        self.sampling = SamplingParams(temperature=0)
        self.top_logprobs = _TOP_LOGPROBS if continuation else None
        self.guided = bool(continuation)
        self.cached_tokens = 0
        self.cache_sources: dict[str, int] = {}
        self.unscored = self.draft_tokens = self.accepted_draft_tokens = 0
        self.next = Next(mask=mask_of(continuation[0])) if continuation else ANYTHING
        self._continuation = continuation
        self._logprobs: list[Logprobs] = []

    def accept(self, token: int, logprobs: Logprobs | None = None) -> Next:
        self.tokens.append(token)
        self._logprobs += [logprobs] if logprobs else []
        if len(self.tokens) < self.limit:
            self.next = Next(mask=mask_of(self._continuation[len(self._logprobs)]))
        else:
            self.next = DONE
            with suppress(InvalidStateError):
                self.result.set_result(self._logprobs)
        return self.next

    def accept_prompt(self, logprobs: Sequence[Logprobs]) -> None:
        """Never called, as no token is unscored."""

    def fail(self, error: Exception) -> None:
        with suppress(InvalidStateError):
            self.result.set_exception(error)

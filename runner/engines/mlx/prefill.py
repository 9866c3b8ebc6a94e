"""Computing prompts in pieces that take about as long on any device."""

import time

from runner.engines.mlx.model import Model
from runner.engines.mlx.sequence import Sequence

_FIRST_BUDGET, _MAX_BUDGET = 16, 2048
_PAUSE = 0.25  # seconds of prefill in a step, while other jobs stream
_PASSES = 4  # a slow model gets at least the time of this many one-token passes
_MAX_STRETCH = 8  # how much longer a step may be when more jobs wait for prefill than stream


class Prefill:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._seconds = max(_PAUSE, _PASSES * model.token_seconds)
        self._tokens = _FIRST_BUDGET  # what fits in those seconds: a power of two

    def budget(self, prompts: int, streams: int) -> int:
        """Tokens for one step. Small pieces cost throughput, so only streams are worth them."""
        stretch = min(max(prompts // streams, 1), _MAX_STRETCH) if streams else _MAX_STRETCH
        return min(self._tokens * stretch, _MAX_BUDGET)

    def advance(self, sequence: Sequence, budget: int) -> int:
        """Compute up to `budget` more tokens, and return how many that was."""
        state, start = sequence.state, sequence.state.length
        end = start + min(budget, sequence.backlog)
        if forgets := state.forgets:
            end = min([end, *(stop for stop in sequence.stops if stop > start)])
        began = time.perf_counter()
        self._model.extend(state, sequence.job.tokens[start:end])
        state.evaluate()
        self._adapt(end - start, time.perf_counter() - began)
        # A NaN spreads to earlier tokens of its pass, which other jobs might otherwise reuse.
        if not state.is_sound():
            raise FloatingPointError("the model gave NaN while reading the prompt")
        if forgets and end in sequence.stops:
            state.checkpoint()
        return end - start

    def _adapt(self, count: int, seconds: float) -> None:
        fits = count * self._seconds / seconds
        if fits >= 2 * self._tokens and count >= self._tokens:
            self._tokens = min(2 * self._tokens, _MAX_BUDGET)
        elif seconds > self._seconds:
            while self._tokens > max(fits, _PASSES):
                self._tokens //= 2

"""Computing prompts in pieces that take about as long on any device."""

from runner.engines.mlx.device import work_clock
from runner.engines.mlx.model import Model
from runner.engines.mlx.sequence import Sequence

_FIRST_BUDGET, _MAX_BUDGET = 32, 2048
_PAUSE = 0.25  # seconds of a step for each waiting prompt, while other jobs stream
_PASSES = 4  # a slow model gets at least the time of this many one-token passes
_MAX_STRETCH = 8  # such shares in one step, and always this many if nothing streams
# Short pieces share a pass, which saves reading the weights for each. But they are padded to
# the longest, and their caches are copied in and out.
_SHORT_PIECE, _MAX_PADDING, _COPIES = 128, 16, 8


class Prefill:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._seconds = max(_PAUSE, _PASSES * model.token_seconds)
        # Some of mlx-lm's recurrent layers take padding for text.
        self._padding = _MAX_PADDING if model.new_state().can_undo else 0
        self._tokens = _FIRST_BUDGET  # what fits in those seconds: a power of two

    def budget(self, prompts: int, streaming: bool) -> int:
        """Tokens for one step. Small pieces cost throughput, so only streams are worth them."""
        stretch = min(prompts, _MAX_STRETCH) if streaming else _MAX_STRETCH
        return min(self._tokens * stretch, _MAX_BUDGET)

    def advance(self, first: Sequence, reading: list[Sequence], budget: int) -> int:
        """Compute up to `budget` tokens of `first`, and of any that can share its pass."""
        pieces = self._gather(first, reading, budget)
        count, began = sum(map(len, pieces.values())), work_clock()
        try:
            self._model.read([sequence.state for sequence in pieces], list(pieces.values()))
            self._adapt(count, work_clock() - began)
            for sequence in pieces:
                _finish_piece(sequence)
        except Exception as error:
            for sequence in pieces:
                sequence.fail(error)
        return count

    def _gather(
        self, first: Sequence, reading: list[Sequence], budget: int
    ) -> dict[Sequence, list[int]]:
        pieces = {first: _piece(first, budget)}
        if not self._shares_well(first, pieces[first]):
            return pieces
        for other in reading:
            piece = _piece(other, _MAX_BUDGET)
            if other is first or not self._shares_well(other, piece):
                continue
            lengths = [len(piece), *map(len, pieces.values())]
            padded = max(lengths) * len(lengths)
            if padded <= budget and padded - sum(lengths) <= self._padding * len(pieces):
                pieces[other] = piece
        return pieces

    def _shares_well(self, sequence: Sequence, piece: list[int]) -> bool:
        copied = _COPIES * self._model.footprint.per_token * sequence.state.length
        return len(piece) <= _SHORT_PIECE and copied < self._model.weight_bytes

    def _adapt(self, count: int, seconds: float) -> None:
        fits = count * self._seconds / max(seconds, 1e-6)
        if fits >= 2 * self._tokens and count >= self._tokens:
            self._tokens = min(2 * self._tokens, _MAX_BUDGET)
        elif seconds > self._seconds:
            while self._tokens > max(fits, _PASSES):
                self._tokens //= 2


def _piece(sequence: Sequence, budget: int) -> list[int]:
    start = sequence.state.length
    end = start + min(budget, sequence.backlog)
    if sequence.state.forgets:
        end = min([end, *(stop for stop in sequence.stops if stop > start)])
    return sequence.job.tokens[start:end]


def _finish_piece(sequence: Sequence) -> None:
    state = sequence.state
    # A NaN spreads to earlier tokens of its pass, which other jobs might otherwise reuse.
    if not state.is_sound():
        sequence.fail(FloatingPointError("the model gave NaN while reading the prompt"))
    elif state.forgets and state.length in sequence.stops:
        state.checkpoint()

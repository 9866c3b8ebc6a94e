"""Detects output that has begun to repeat itself."""

from collections import defaultdict

from runner.errors import InvalidRequest
from tutti_proto import generation_pb2 as pb

MAX_PERIOD, MIN_REPEATS, MIN_TOKENS = 256, 4, 512
LONGEST_PERIOD = 4096  # the most that a request may ask for, since the cost grows with it


class LoopGuard:
    """Finds a loop at the very token that completes it.

    Each period is checked only when it could first have become a loop, which is a whole
    span after the last token that broke it. So ordinary text costs half a comparison a token,
    and no text costs more than two for each period.
    """

    def __init__(self, settings: pb.LoopGuard) -> None:
        self._max_period = settings.max_period or MAX_PERIOD
        self._min_repeats = settings.min_repeats or MIN_REPEATS
        self._min_tokens = settings.min_tokens or MIN_TOKENS
        if self._max_period > LONGEST_PERIOD:
            raise InvalidRequest(
                f"loop_guard.max_period must be at most {LONGEST_PERIOD}", "loop_guard"
            )
        if self._min_repeats < 2:
            raise InvalidRequest("loop_guard.min_repeats must be at least 2", "loop_guard")
        self._disabled = settings.disabled
        self.reset()

    def reset(self) -> None:
        self._tokens: list[int] = []
        self._due: defaultdict[int, list[int]] = defaultdict(list)  # periods, by token count
        if not self._disabled:
            self._due[self._min_tokens] = list(range(1, self._max_period + 1))

    def feed(self, token: int) -> bool:
        """Return whether the output now ends in a loop."""
        tokens = self._tokens
        tokens.append(token)
        if len(tokens) not in self._due:
            return False
        looping = False
        for period in self._due.pop(len(tokens)):
            missing = 1 if looping else self._missing(period)
            looping = looping or not missing
            self._due[len(tokens) + max(missing, 1)].append(period)
        return looping

    def _missing(self, period: int) -> int:
        """How many more tokens this period needs at least, to be a loop."""
        tokens = self._tokens
        span = max(period * self._min_repeats, self._min_tokens)
        if len(tokens) < span:
            return span - len(tokens)
        for back in range(1, span - period + 1):
            if tokens[-back] != tokens[-back - period]:
                return span - period - back + 1
        return 0

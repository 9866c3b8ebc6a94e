"""A rate that follows the last few seconds of work."""

_MEMORY = 3.0  # seconds of work after which an observation counts for half


class Speed:
    def __init__(self) -> None:
        self._tokens = 0.0
        self._seconds = 0.0
        self.per_second = 0.0

    def observe(self, tokens: int, seconds: float) -> None:
        keep = 0.5 ** (seconds / _MEMORY)
        self._tokens = self._tokens * keep + tokens
        self._seconds = self._seconds * keep + seconds
        if self._seconds:
            self.per_second = self._tokens / self._seconds

"""Pairs log probabilities with content, which the parser may release some tokens late."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

from runner.engines.interface import Logprobs
from tutti_proto import generation_pb2 as pb

_IMPOSSIBLE = -9999.0  # JSON has no infinity, and this is what OpenAI sends


class ContentLogprobs:
    def __init__(self, piece_of: Callable[[int], bytes]) -> None:
        self._piece_of = piece_of
        self._unclaimed = bytearray()
        # Each token with the offset in the output at which it ends. Replayed ones have no entry.
        self._pending: deque[tuple[int, int, Logprobs | None]] = deque()
        self._offset = 0  # of the first unclaimed byte

    @property
    def pending(self) -> int:
        """How many tokens have given no content yet."""
        return len(self._pending)

    def add(self, token: int, logprobs: Logprobs | None) -> None:
        self._unclaimed += self._piece_of(token)
        self._pending.append((self._offset + len(self._unclaimed), token, logprobs))

    def clear(self) -> None:
        """What has not been claimed so far was not content."""
        self._unclaimed.clear()
        self._pending.clear()

    def claim(self, text: str) -> list[pb.TokenLogprob]:
        """Return the tokens that wrote this content, and drop those before them."""
        start, end = self._locate(text)
        claimed = []
        while self._pending:
            token_end, token, logprobs = self._pending[0]
            if token_end - len(self._piece_of(token)) >= self._offset + end:
                break
            self._pending.popleft()
            if logprobs and token_end > self._offset + start:
                claimed.append(token_logprob(self._piece_of, token, logprobs))
        del self._unclaimed[:end]
        self._offset += end
        return claimed

    def textless(self, more: Iterable[tuple[int, Logprobs | None]]) -> Iterator[pb.TokenLogprob]:
        """The tokens that no content has claimed, and then `more`, each with an empty piece."""
        for token, logprobs in (*(pending[1:] for pending in self._pending), *more):
            if logprobs:
                entry = token_logprob(self._piece_of, token, logprobs)
                entry.piece = b""
                yield entry

    def _locate(self, text: str) -> tuple[int, int]:
        # The parser itself writes the blank line between two messages, and U+FFFD.
        for written in (text.encode(), text.removeprefix("\n\n").encode()):
            if (start := self._unclaimed.find(written)) >= 0:
                return start, start + len(written)
        return 0, len(self._unclaimed)


def token_logprob(
    piece_of: Callable[[int], bytes], token: int, logprobs: Logprobs
) -> pb.TokenLogprob:
    def entry(token: int, logprob: float) -> pb.TokenLogprob:
        finite = logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE
        return pb.TokenLogprob(piece=piece_of(token), logprob=finite, token=token)

    chosen = entry(token, logprobs.chosen)
    chosen.top.extend(entry(*alternative) for alternative in logprobs.top)
    return chosen

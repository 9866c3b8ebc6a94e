"""What a client has been given of a reply, and the check of another worker's replay against it."""

from collections.abc import Sequence

from coordinator.errors import ApiError
from tutti_proto.generation_pb2 import ToolCall


class Transcript:
    def __init__(self) -> None:
        # As UTF-8: a list of the text's pieces would take ten times the memory.
        self.reasoning = bytearray()
        self.content = bytearray()
        self.calls: list[ToolCall] = []
        self._unreplayed = (0, 0, 0)  # how much of each the present worker has yet to repeat
        self.replaying = False

    def rewind(self) -> None:
        """A worker that resumes a reply sends all of it again."""
        self._unreplayed = (len(self.reasoning), len(self.content), len(self.calls))
        self.replaying = any(self._unreplayed)

    def skip_replayed(
        self, reasoning: str, content: str, calls: Sequence[ToolCall]
    ) -> tuple[str, str, Sequence[ToolCall]]:
        """Return what the client lacks. Raises ApiError if the rest is not what it has."""
        reasoning_left, reasoning = _skip(self.reasoning, self._unreplayed[0], reasoning)
        content_left, content = _skip(self.content, self._unreplayed[1], content)
        expected = self.calls[len(self.calls) - self._unreplayed[2] :]
        for sent, call in zip(expected, calls, strict=False):
            if (sent.name, sent.arguments) != (call.name, call.arguments):
                raise mismatch()
        self._unreplayed = (reasoning_left, content_left, len(expected[len(calls) :]))
        self.replaying, calls = any(self._unreplayed), calls[len(expected) :]
        if self.replaying and (reasoning or content or calls):
            raise mismatch()
        return reasoning, content, calls


def _skip(sent: bytearray, left: int, text: str) -> tuple[int, str]:
    """Match `text` with the last `left` bytes of `sent`, and return what is left of both."""
    data = text.encode()
    if not sent.startswith(data[:left], len(sent) - left):
        raise mismatch()
    return max(left - len(data), 0), data[left:].decode()


def mismatch() -> ApiError:
    return ApiError(
        502,
        "The reply moved to another node, which did not reproduce what had already been sent. "
        "Send the request again, and check that all nodes run one version of Tutti.",
        code="failover_mismatch",
    )

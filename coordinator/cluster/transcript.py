"""What a client has been given of a reply, and the check of another worker's replay against it."""

from collections.abc import Sequence

from coordinator.errors import ApiError
from tutti_proto.generation_pb2 import ToolCall


class Transcript:
    """Text is kept as UTF-8: a list of its pieces would take ten times the memory."""

    def __init__(self) -> None:
        self.reasoning = bytearray()
        self.content = bytearray()
        self.calls: list[ToolCall] = []


class Replay:
    """A worker that resumes a reply says all of it again. This drops the part that is not new."""

    def __init__(self, transcript: Transcript) -> None:
        self._reasoning = memoryview(bytes(transcript.reasoning))
        self._content = memoryview(bytes(transcript.content))
        self._calls = list(transcript.calls)

    @property
    def caught_up(self) -> bool:
        return not (self._reasoning or self._content or self._calls)

    def news(
        self, reasoning: str, content: str, calls: Sequence[ToolCall]
    ) -> tuple[str, str, Sequence[ToolCall]]:
        """Return what the client lacks. Raises ApiError if the rest is not what it has."""
        self._reasoning, reasoning = _skip(self._reasoning, reasoning)
        self._content, content = _skip(self._content, content)
        for sent, call in zip(self._calls, calls, strict=False):
            if (sent.name, sent.arguments) != (call.name, call.arguments):
                raise mismatch()
        self._calls, calls = self._calls[len(calls) :], calls[len(self._calls) :]
        if (reasoning or content or calls) and not self.caught_up:
            raise mismatch()
        return reasoning, content, calls


def _skip(expected: memoryview, text: str) -> tuple[memoryview, str]:
    said = text.encode()
    shared = min(len(expected), len(said))
    if expected[:shared] != said[:shared]:
        raise mismatch()
    return expected[shared:], said[shared:].decode()


def mismatch() -> ApiError:
    return ApiError(
        502,
        "The reply moved to another node, which did not reproduce what had already been sent. "
        "Send the request again, and check that all nodes run one version of Tutti.",
        code="failover_mismatch",
    )

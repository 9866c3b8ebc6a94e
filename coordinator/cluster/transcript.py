"""What a client has been given of a reply, and the check of another worker's replay against it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from coordinator.cluster.reasoning import new_call_id
from coordinator.errors import ApiError
from coordinator.events import CallDelta
from tutti_proto.generation_pb2 import CallPiece, ToolCall


@dataclass
class OpenCall:
    """A call that the client has been given in part."""

    name: str
    id: str = field(default_factory=new_call_id)
    arguments: bytearray = field(default_factory=bytearray)
    unreplayed: int = 0
    read_as_text: bool = False  # by an older worker, which sends no pieces and makes no repairs

    def extend(self, text: str) -> CallDelta:
        self.unreplayed, new = _skip(self.arguments, self.unreplayed, text)
        self.arguments += new.encode()
        return CallDelta(self.id, self.name, new)


class Transcript:
    def __init__(self) -> None:
        # As UTF-8: a list of the text's pieces would take ten times the memory.
        self.reasoning = bytearray()
        self.content = bytearray()
        self.calls: list[ToolCall] = []
        self.open_call: OpenCall | None = None
        self._unreplayed = (0, 0, 0)  # how much of each the present worker has yet to repeat
        self.replaying = False

    def rewind(self) -> None:
        """A worker that resumes a reply sends all of it again."""
        self._unreplayed = (len(self.reasoning), len(self.content), len(self.calls))
        self.replaying = any(self._unreplayed)
        if self.open_call:
            self.open_call.unreplayed = len(self.open_call.arguments)
            self.open_call.read_as_text = False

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

    def add_piece(self, piece: CallPiece) -> CallDelta | None:
        """Return what is new in it, if anything. Raises ApiError."""
        if self._unreplayed[2]:  # of a call that the client has whole, which is checked as such
            return None
        if self.replaying:
            raise mismatch()
        if self.open_call is None:
            self.open_call = OpenCall(piece.name)
            return self.open_call.extend(piece.arguments)
        if piece.name not in ("", self.open_call.name):
            raise mismatch()
        delta = self.open_call.extend(piece.arguments)
        return delta if delta.arguments else None

    def add_call(self, call: ToolCall) -> tuple[CallDelta | None, ToolCall]:
        """Return the arguments that its pieces have left out, and the call with its id."""
        opened, self.open_call, rest = self.open_call, None, None
        if opened:
            if opened.read_as_text:
                raise unreadable_call()
            opened.unreplayed = len(opened.arguments)
            rest = opened.extend(call.arguments)
            if opened.unreplayed or opened.name != call.name:
                raise mismatch()
        call_id = opened.id if opened else new_call_id()
        self.calls.append(ToolCall(id=call_id, name=call.name, arguments=call.arguments))
        return rest if rest and rest.arguments else None, self.calls[-1]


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


def unreadable_call(message: str = "") -> ApiError:
    usual = (
        "The model's call turned out unreadable after part of it was sent. Send the request again."
    )
    return ApiError(502, message or usual, code="unreadable_call")

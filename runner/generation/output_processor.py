"""Parses one reply's tokens, applies its stop strings, and buffers the updates for the client."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from parsers import Call, CallAborted, CallDelta, Content, Event, Format, Opening, Phase, Reasoning
from runner.engines.interface import Logprobs
from runner.generation.failures import UnreadableCall
from runner.generation.logprobs import ContentLogprobs
from runner.generation.model import LoadedModel
from runner.generation.stop_strings import StopStrings
from runner.prompts.grammar import Function
from tutti_proto import generation_pb2 as pb

LONG_CALL = 128  # tokens of arguments, after which a call is sent in pieces


@dataclass
class OpenCall:
    name: str
    unsent: list[str]
    tokens: int = 0
    streaming: bool = False


class OutputBuffer:
    """The output since the last send. Each run of one field becomes one update."""

    def __init__(self, request_id: int) -> None:
        self.urgent = False  # it has the first text or the end, which are sent at once
        self._id = request_id
        self._runs: list[tuple[str, pb.Update, list[str]]] = []
        self._has_had_text = False

    def add(self, field: str, text: str = "") -> pb.Update:
        """Return the update that will carry this field."""
        if not self._runs or self._runs[-1][0] != field:
            self._runs.append((field, pb.Update(id=self._id), []))
        _, update, texts = self._runs[-1]
        if text:
            texts.append(text)
            self.urgent |= not self._has_had_text
            self._has_had_text = True
        return update

    def end(self, ending: pb.Update) -> None:
        (self._runs[-1][1] if self._runs else self.add("end")).MergeFrom(ending)
        self.urgent = True

    def take(self, tokens: Sequence[int]) -> list[pb.Update]:
        if tokens:
            (self._runs[0][1] if self._runs else self.add("tokens")).tokens.extend(tokens)
        runs, self._runs, self.urgent = self._runs, [], False
        for field, update, texts in runs:
            if field == "call_piece":
                update.call_piece.arguments = "".join(texts)
            elif texts:
                setattr(update, field, "".join(texts))
        return [update for _, update, _ in runs]


class OutputProcessor:
    def __init__(
        self,
        model: LoadedModel,
        request: pb.Request,
        format: Format,
        opening: Opening,
        functions: Mapping[str, Function],
        stops: StopStrings,
    ) -> None:
        self.buffer = OutputBuffer(request.id)
        self.reasoning_tokens = 0
        self.closing = False  # the tokens are forced, so they do not count as reasoning
        self.has_content = False
        self.complete = False  # a stop string matched, or the one allowed call was made
        self.open_call: OpenCall | None = None  # only if the request asks for pieces
        tools = {name: function.parameters for name, function in functions.items()}
        self._new_parser = partial(model.parser, format, tools, deltas=request.call_pieces)
        self._single_call = request.single_call
        self._stops = stops
        self._logprobs = ContentLogprobs(model.piece) if request.HasField("top_logprobs") else None
        self._scores_all = request.prompt_logprobs
        self._stop_token: list[tuple[int, Logprobs | None]] = []
        self._calls = self._malformed = self._repairs = 0
        self._quiet = 0  # tokens since the last that was reasoning or gave a call's piece
        self.parser, self._feed = self._new_parser(opening)
        self.previous = self.phase = self.parser.phase  # before and after the latest token
        # A header counts as part of the message before it, until it is known what it opens.
        self.in_reasoning = self.phase is Phase.REASONING

    @property
    def withheld(self) -> int:
        """How many of the latest tokens have a log probability that is yet to be sent."""
        return min(self._quiet, self._logprobs.pending) if self._logprobs else 0

    def parse(self, token: int, logprobs: Logprobs | None) -> list[Event]:
        events = self._feed(token)
        previous = self.previous = self.phase
        self.phase = self.parser.phase
        if previous is Phase.REASONING and self.phase is previous:
            self.reasoning_tokens += not self.closing
            self._quiet = 0
            return events
        self._quiet += 1
        if self.phase is not Phase.FRAMING:
            self.in_reasoning = self.phase is Phase.REASONING
        if self._logprobs:
            self._logprobs.add(token, logprobs)
            opened = self.phase is Phase.CONTENT and previous is not Phase.CONTENT
            if opened and Content not in map(type, events):
                self._logprobs.clear()
        return events

    def stop(self, token: int, logprobs: Logprobs | None) -> list[Event]:
        self._stop_token = [(token, logprobs)]
        return self.flush(cut=False)

    def flush(self, *, cut: bool) -> list[Event]:
        self.previous, self.phase = self.phase, Phase.DONE
        return self.parser.finish(cut)

    def restart(self, opening: Opening) -> list[Event]:
        """Go on with a new parser. Returns the reasoning that the old one had buffered."""
        self._abort_call()
        rest = self.parser.finish(cut=True)
        self._malformed += self.parser.malformed
        self._repairs += self.parser.repairs
        self.parser, self._feed = self._new_parser(opening)
        self.phase = self.parser.phase
        return [event for event in rest if isinstance(event, Reasoning)]

    def emit(self, events: list[Event]) -> None:
        for event in events:
            if self.complete:
                return
            if isinstance(event, Content):
                self.has_content = True
                self._emit_content(self._stops.feed(event.text))
                self.complete = bool(self._stops.matched)
            elif isinstance(event, Reasoning):
                self.buffer.add("reasoning", event.text)
                self._quiet = 0
            elif isinstance(event, Call):
                self._emit_call(event)
            elif isinstance(event, CallDelta):
                self.open_call = self.open_call or OpenCall(event.name, [])
                self.open_call.unsent.append(event.arguments)
            elif isinstance(event, CallAborted):
                self._abort_call()

    def stream_call(self, call: OpenCall) -> None:
        """Count a token of the open call, and once the call is long, emit what it has so far."""
        call.tokens += 1
        if call.tokens <= LONG_CALL or not call.unsent:
            return
        if not call.streaming:
            self._emit_content(self._stops.flush())
            self.buffer.add("call_piece").call_piece.name = call.name
            call.streaming = True
        self.buffer.add("call_piece", "".join(call.unsent))
        call.unsent.clear()
        self._quiet = 0

    def finish(self, reason: "pb.FinishReason.ValueType") -> pb.Finish:
        """Emit what is still buffered, and say how the reply ended."""
        if not self.complete:
            self.emit(self.flush(cut=reason != pb.FINISH_REASON_STOP))
            self._emit_content(self._stops.flush())
        if self._logprobs and self._scores_all:
            # Evaluation harnesses ask for one token after the prompt, and drop the last entry.
            self.buffer.add("content").logprobs.extend(self._logprobs.textless(self._stop_token))
        if self.complete or reason == pb.FINISH_REASON_STOP:
            reason = pb.FINISH_REASON_TOOL_CALLS if self._calls else pb.FINISH_REASON_STOP
        return pb.Finish(
            reason=reason,
            stop_string=self._stops.matched,
            reasoning_tokens=self.reasoning_tokens,
            malformed=self._malformed + self.parser.malformed,
            call_repairs=self._repairs + self.parser.repairs,
        )

    def _emit_call(self, call: Call) -> None:
        self._emit_content(self._stops.flush())
        if self._logprobs:
            self._logprobs.clear()
        self.buffer.add("calls").calls.add(name=call.name, arguments=call.arguments)
        self.open_call = None
        self._calls += 1
        self.complete = self._single_call

    def _abort_call(self) -> None:
        call, self.open_call = self.open_call, None
        if call and call.streaming:
            raise UnreadableCall(
                f"The model's call of {call.name!r:.80} turned out malformed after part of it "
                "was sent. Discard that part, and send the request again."
            )

    def _emit_content(self, text: str) -> None:
        if text:
            update = self.buffer.add("content", text)
            if self._logprobs:
                update.logprobs.extend(self._logprobs.claim(text))

"""Reads one reply's tokens, and gives out what the client is to see of them."""

from collections.abc import Mapping

from parsers import Content, Event, Format, Opening, Phase, Reasoning
from runner.engines.interface import Logprobs
from runner.generation.logprobs import ContentLogprobs
from runner.generation.model import LoadedModel
from runner.generation.output_buffer import OutputBuffer
from runner.generation.stop_strings import StopStrings
from runner.prompts.framing.demand import Function
from tutti_proto import generation_pb2 as pb

_TEXT = (Phase.REASONING, Phase.CONTENT)


class Reply:
    def __init__(
        self,
        model: LoadedModel,
        request: pb.Request,
        format: Format,
        opening: Opening,
        functions: Mapping[str, Function],
    ) -> None:
        self.news = OutputBuffer(request.id)
        self.reasoning_tokens = 0
        self.closing = False  # the tokens are forced, so they are not the model's reasoning
        self.has_content = False
        self.complete = False  # it has met a stop string, or made the one call that it may
        self._model, self._format = model, format
        self._tools = {name: function.parameters for name, function in functions.items()}
        self._single_call = request.single_call
        self._stops = StopStrings(request.stop)
        self._logprobs = ContentLogprobs(model.piece) if request.HasField("top_logprobs") else None
        self._calls = self._malformed = 0
        self.parser, self._feed = model.parser(format, self._tools, opening)
        self.previous = self.phase = self.parser.phase  # before and after the latest token
        self._body = self.phase

    @property
    def in_reasoning(self) -> bool:
        """A header belongs to the message before it, until it is known what it opens."""
        return self._body is Phase.REASONING

    @property
    def flowing(self) -> bool:
        """Whether the first text is out, and only a marker can end the reply."""
        return self.news.spoken and self.phase in _TEXT

    def read(self, token: int, logprobs: Logprobs | None) -> list[Event]:
        events = self._feed(token)
        previous = self.previous = self.phase
        self.phase = self.parser.phase
        if previous is Phase.REASONING and self.phase is previous:
            self.reasoning_tokens += not self.closing
            return events
        if self.phase is not Phase.FRAMING:
            self._body = self.phase
        if self._logprobs:
            self._logprobs.add(token, logprobs)
            opened = self.phase is Phase.CONTENT and previous is not Phase.CONTENT
            if opened and Content not in map(type, events):
                self._logprobs.clear()
        return events

    def flush(self, *, cut: bool) -> list[Event]:
        self.previous, self.phase = self.phase, Phase.DONE
        return self.parser.finish(cut)

    def restart(self, opening: Opening) -> list[Event]:
        """Go on with a new parser. Returns the reasoning that the old one held back."""
        held = self.parser.finish(cut=True)
        self._malformed += self.parser.malformed
        self.parser, self._feed = self._model.parser(self._format, self._tools, opening)
        self.phase = self.parser.phase
        return [event for event in held if isinstance(event, Reasoning)]

    def deliver(self, events: list[Event]) -> None:
        for event in events:
            if self.complete:
                return
            if isinstance(event, Content):
                self.has_content = True
                self._say(self._stops.feed(event.text))
                self.complete = bool(self._stops.matched)
            elif isinstance(event, Reasoning):
                self.news.add_reasoning(event.text)
            else:
                self._say(self._stops.flush())
                if self._logprobs:
                    self._logprobs.clear()
                self.news.add_call(event.name, event.arguments)
                self._calls += 1
                self.complete = self._single_call

    def finish(self, reason: "pb.FinishReason.ValueType") -> pb.Finish:
        """Give out what is held back, and say how the reply ended."""
        if not self.complete:
            self.deliver(self.flush(cut=reason != pb.FINISH_REASON_STOP))
            self._say(self._stops.flush())
        if self.complete or reason == pb.FINISH_REASON_STOP:
            reason = pb.FINISH_REASON_TOOL_CALLS if self._calls else pb.FINISH_REASON_STOP
        return pb.Finish(
            reason=reason,
            stop_string=self._stops.matched,
            reasoning_tokens=self.reasoning_tokens,
            malformed=self._malformed + self.parser.malformed,
        )

    def _say(self, text: str) -> None:
        if text:
            self.news.add_content(text, self._logprobs.claim(text) if self._logprobs else None)

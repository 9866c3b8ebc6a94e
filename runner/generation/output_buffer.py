"""What a reply has produced since it was last sent."""

from tutti_proto import generation_pb2 as pb


class OutputBuffer:
    """Gathers plain values, since a step is cheaper if it does not touch protobuf."""

    def __init__(self, request_id: int) -> None:
        self._id = request_id
        self._sealed: list[pb.Update] = []
        self._reasoning = self._content = ""
        self._calls: list[pb.ToolCall] = []
        self._logprobs: list[pb.TokenLogprob] = []
        self.spoken = False
        self.tokens: list[int] = []
        self.urgent = False  # holds the first text or the end, which must not wait

    def add_reasoning(self, text: str) -> None:
        if self._content or self._calls:
            self._seal()
        self._reasoning += text
        if not self.spoken:
            self.spoken = self.urgent = True

    def add_content(self, text: str, logprobs: list[pb.TokenLogprob] | None) -> None:
        if self._calls:
            self._seal()
        self._content += text
        if logprobs:
            self._logprobs += logprobs
        if not self.spoken:
            self.spoken = self.urgent = True

    def add_call(self, name: str, arguments: str) -> None:
        self._calls.append(pb.ToolCall(name=name, arguments=arguments))

    def end(self, ending: pb.Finish | pb.Failure) -> None:
        update = self._seal()
        if isinstance(ending, pb.Finish):
            update.finish.SetInParent()
            update.finish.MergeFrom(ending)
        else:
            update.failure.SetInParent()
            update.failure.MergeFrom(ending)
        self.urgent = True

    def forget_tokens(self) -> None:
        """The tokens so far were replayed, and the coordinator has them."""
        self.tokens.clear()
        for update in self._sealed:
            update.ClearField("tokens")

    def take(self) -> list[pb.Update]:
        if self.tokens or self._reasoning or self._content or self._calls:
            self._seal()
        updates, self._sealed, self.urgent = self._sealed, [], False
        return updates

    def _seal(self) -> pb.Update:
        update = pb.Update(
            id=self._id,
            tokens=self.tokens,
            reasoning=self._reasoning,
            content=self._content,
            calls=self._calls,
            logprobs=self._logprobs,
        )
        self._sealed.append(update)
        self._reasoning = self._content = ""
        self.tokens, self._calls, self._logprobs = [], [], []
        return update

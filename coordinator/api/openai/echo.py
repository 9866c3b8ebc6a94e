"""Completions' `echo`: the prompt, and its tokens' log probabilities, as the first output."""

from collections.abc import AsyncIterator, Sequence

from coordinator.events import Event, EventStream, Output, PromptLogprobs, Started
from tutti_proto.generation_pb2 import TokenLogprob

_ADDED_TOKENS = 2  # the most that a tokenizer puts before a text


class Echo:
    """An EventStream."""

    def __init__(self, events: EventStream, prompt: str) -> None:
        self._events = events
        self._prompt = prompt
        self._unaligned = _ADDED_TOKENS + 1
        self.cancel = events.cancel

    async def __aiter__(self) -> AsyncIterator[Event]:
        async for event in self._events:
            if isinstance(event, PromptLogprobs):
                self._align(event.logprobs)
                yield Output(logprobs=event.logprobs)
            else:
                yield event
            if isinstance(event, Started) and self._prompt:
                yield Output(content=self._prompt)

    def _align(self, tokens: Sequence[TokenLogprob]) -> None:
        """A BOS or a space that the tokenizer put first is not in the text, so it gets no width."""
        for token in tokens[: self._unaligned]:
            text = self._prompt[: len(token.piece)].encode()
            spellings = (token.piece, token.piece.removeprefix(b" "), b"")
            token.piece = next(piece for piece in spellings if text.startswith(piece))
            self._unaligned = 0 if token.piece else self._unaligned - 1
            if not self._unaligned:
                return

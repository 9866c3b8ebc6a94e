"""Has a model summarise a conversation, in several passes if it is longer than the context."""

import time
from collections.abc import AsyncIterator, Iterable, Iterator
from itertools import groupby

from coordinator.api.context import RequestContext
from coordinator.api.errors import invalid
from coordinator.errors import ApiError
from coordinator.events import CUT_SHORT, Event, EventStream, Finished, Idle, Output, Started
from tutti_proto.cluster_pb2 import ModelInfo
from tutti_proto.generation_pb2 import (
    FINISH_REASON_STOP,
    ROLE_SYSTEM,
    ROLE_USER,
    Message,
    Request,
    Role,
)

_MAX_TOKENS = 4096
_MAX_CONTEXTS = 64
_CHARACTERS_PER_TOKEN = 4  # a first guess: a piece that does not fit is cut down
_SHORTEST_PIECE = 128
_TASK = (
    "Write a summary that will replace the conversation above, for the assistant to go on from. "
    "Keep the user's goals and constraints, what was decided, what was done and found, exact "
    "names, paths and numbers, and what remains to do. Do not answer or continue the "
    "conversation. Write only the summary, in at most {words} words."
)


class Summarizer:
    """An EventStream, whose one Output is the summary of a request's chat.

    Each pass reads the summary so far and the next piece of the transcript.
    """

    def __init__(self, ctx: RequestContext, model: ModelInfo, request: Request) -> None:
        self._ctx = ctx
        self._model = model
        self._request = request
        self._context = model.context or _MAX_TOKENS  # unknown until the first node joins
        self._max_tokens = min(self._context // 4, _MAX_TOKENS)
        self._system: list[Message] = []
        self._running: EventStream | None = None
        self._cancelled = False
        self._summary = ""
        self._finished: Finished | None = None

    def cancel(self) -> None:
        self._cancelled = True
        if self._running:
            self._running.cancel()

    async def __aiter__(self) -> AsyncIterator[Event]:
        transcript = await self._ctx.offload(self._transcript)
        done, length = 0, self._context * _CHARACTERS_PER_TOKEN
        while done < len(transcript) and not self._cancelled:
            piece = transcript[done : done + length]
            try:
                async for event in self._read(piece):
                    yield event
                done += len(piece)
            except ApiError as error:
                if error.code != "context_length_exceeded" or len(piece) <= _SHORTEST_PIECE:
                    raise
                length = len(piece) * 2 // 3
        if self._finished and not self._cancelled:
            yield Output(content=self._summary)
            yield self._finished

    def _transcript(self) -> str:
        """As text, so that the model neither calls tools nor takes the next turn."""
        messages = list(self._request.chat.messages)
        first = messages[0]
        if first.role == ROLE_SYSTEM and messages[1:] and len(first.content) <= self._context // 4:
            self._system = [Message(role=ROLE_SYSTEM, content=messages.pop(0).content)]
        transcript = "\n\n".join(_paragraphs(messages))
        if not transcript:
            raise invalid("input", "there is no text to compact.")
        if len(transcript) > (most := _MAX_CONTEXTS * self._context * _CHARACTERS_PER_TOKEN):
            problem = f"this model can compact {most} characters, got {len(transcript)}."
            raise invalid("input", f"{problem} Compact the earlier part first.")
        return transcript

    async def _read(self, piece: str) -> AsyncIterator[Started | Idle]:
        """One pass, which adds `piece` to the summary."""
        self._running = reply = self._ctx.submit(self._model, self._request_for(piece))
        texts: list[str] = []
        sent_at = time.monotonic()
        async for event in reply:
            if isinstance(event, Started):
                if event.prompt_tokens + self._max_tokens > self._context:
                    reply.cancel()
                    message = "The model's context has no room for a summary."
                    raise ApiError(400, message, field="input", code="context_length_exceeded")
                yield Idle() if self._finished else event
            elif isinstance(event, Finished):
                self._add("".join(texts).strip(), event)
            else:
                texts += [event.content] if isinstance(event, Output) else []
                waited = time.monotonic() - sent_at
                if isinstance(event, Idle) or waited >= self._ctx.services.settings.keep_alive:
                    sent_at = time.monotonic()
                    yield Idle()

    def _request_for(self, piece: str) -> Request:
        earlier = (
            f"Summary of its start:\n{self._summary}\n\nIt goes on:\n" if self._summary else ""
        )
        task = _TASK.format(words=self._max_tokens // 3)
        prompt = f"<conversation>\n{earlier}{piece}\n</conversation>\n\n{task}"
        request = Request(max_tokens=self._max_tokens, sampling=self._request.sampling)
        request.chat.messages.extend([*self._system, Message(role=ROLE_USER, content=prompt)])
        if self._model.reasons:  # the tokens are for the summary
            request.chat.thinking = False
            request.thinking_budget = self._max_tokens // 3
        return request

    def _add(self, summary: str, finished: Finished) -> None:
        if not summary:
            raise ApiError(502, "The model wrote no summary. Ask again.", code="empty_summary")
        warnings = list(self._finished.warnings if self._finished else ())
        if finished.reason in CUT_SHORT:
            warnings.append("compaction: the summary was cut short.")
        self._summary, self._finished = summary, summed(self._finished, finished)
        self._finished.reason, self._finished.warnings = FINISH_REASON_STOP, warnings


def _paragraphs(messages: Iterable[Message]) -> Iterator[str]:
    for message in messages:
        speaker = f"{Role.Name(message.role).removeprefix('ROLE_').lower()} {message.name}".strip()
        if message.content or message.images:
            yield f"{speaker}: {'[image] ' * len(message.images)}{message.content}"
        for call in message.calls:
            yield f"{speaker} calls {call.name}: {call.arguments}"


def summed(earlier: Finished | None, last: Finished) -> Finished:
    """The end of a reply that took several generations."""
    if earlier is None:
        return last
    usage = earlier.usage + last.usage
    seconds = earlier.decode_seconds + last.decode_seconds
    nodes = [node for node, _ in groupby([*earlier.nodes, *last.nodes])]
    first_token = earlier.first_token_seconds
    return Finished(last.reason, usage, last.stop_string, first_token, seconds, nodes)

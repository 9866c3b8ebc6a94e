"""Builds a response's output, and the numbered stream events for each step."""

from collections.abc import Callable, Sequence

from msgspec import Raw
from msgspec.structs import replace

from coordinator.api.errors import openai_error
from coordinator.api.responses import items
from coordinator.api.responses.response import ResponseObject, failure_of
from coordinator.api.wire import SSE, encode, one_line, sse_event
from coordinator.api.writer import MAX_CHUNK_TEXT, Logprob, split_text, token_logprobs
from coordinator.errors import ApiError
from coordinator.events import Event, Idle
from tutti_proto.generation_pb2 import TokenLogprob

_TextItem = items.MessageItem | items.ReasoningItem

_DELTA = (
    b'event: response.%b.delta\ndata: {"type":"response.%b.delta","sequence_number":%%d,'
    b'"item_id":"%b","output_index":%d,"content_index":0,"delta":%%b,"logprobs":%%b}\n\n'
)


class ResponseWriter:
    """Events are buffered until `write`, since a response is stored before its last one is sent."""

    media_type = SSE

    def __init__(
        self,
        response: ResponseObject,
        stream: bool,
        ids: items.Ids,
        cite: Callable[[str], list[items.Citation]],
        whole: Callable[[ResponseObject], object] | None = None,
    ) -> None:
        self._response = response
        self._output = response.output
        self._opening = Raw(encode(response) if stream else b"")  # it repeats all of the tools
        self._stream = stream
        self._ids = ids
        self._cite = cite
        self._whole = whole
        self._sequence = 0
        self._buffer = b""
        self._open: _TextItem | items.FunctionCall | items.CustomCall | None = None
        self._delta_format = b""
        self._texts: list[str] = []
        self._logprobs: list[Logprob] = []

    def write(self, event: Event, choice: int) -> bytes:
        buffered, self._buffer = self._buffer, b""
        return buffered

    def flush(self) -> bytes:
        return self.write(Idle(), 0)

    def fail(self, error: ApiError) -> bytes:
        """OpenAI's libraries raise only on the first event, and Codex reads only the second."""
        self._abandon_item()
        self._response.status, self._response.error = "failed", failure_of(error)
        self.emit("error", **error_fields(error))
        self.emit("response.failed", response=self._response)
        return self.flush()

    def cancel(self) -> bytes:
        """Neither OpenAI nor the specification has an event for this end."""
        self._abandon_item()
        self._response.status = "cancelled"
        self.emit("response.incomplete", response=self._response)
        return self.flush()

    def whole(self, replies: Sequence[Sequence[Event]]) -> object:
        return self._whole(self._response) if self._whole else self._response

    @property
    def events(self) -> int:
        return self._sequence

    def emit(self, kind: str, **fields: object) -> None:
        if self._stream:
            event = {"type": kind, "sequence_number": self._sequence, **fields}
            self._buffer += sse_event(kind, event)
            self._sequence += 1

    def report_queued(self) -> None:
        for kind in ("response.created", "response.queued"):
            self.emit(kind, response=self._response)

    def report_progress(self) -> None:
        """Both the opening and the keep-alive: Codex's idle timer ignores SSE comments."""
        if not self._sequence:
            self.emit("response.created", response=self._opening)
        self.emit("response.in_progress", response=self._opening)

    def add_reasoning(self, text: str) -> None:
        if type(self._open) is not items.ReasoningItem:
            item = items.ReasoningItem(id=self._ids.item("reasoning"), status="in_progress")
            self._begin_text(item, items.ReasoningText(""), b"reasoning_text")
        self._add_text(text)

    def add_content(self, text: str, tokens: Sequence[TokenLogprob]) -> None:
        if type(self._open) is not items.MessageItem:
            item_id = self._ids.item("message")
            item = items.MessageItem(id=item_id, role="assistant", status="in_progress")
            self._begin_text(item, items.OutputText(""), b"output_text")
        logprobs = token_logprobs(tokens) if tokens else ()
        self._logprobs += logprobs
        self._add_text(text, logprobs)

    def begin_call(self, call: items.FunctionCall | items.CustomCall) -> None:
        """Its text follows through `add_call_text`, and then `add_call` completes it."""
        text_field = "arguments" if isinstance(call, items.FunctionCall) else "input"
        self._begin(item := replace(call, status="in_progress", **{text_field: ""}))
        self._open = item

    def add_call_text(self, text: str) -> None:
        is_function = isinstance(self._open, items.FunctionCall)
        kind = "function_call_arguments" if is_function else "custom_tool_call_input"
        self._texts.append(text)
        for part in split_text(text) or [""]:
            self._emit_item(f"{kind}.delta", delta=part)

    def add_call(self, call: items.CallItem) -> None:
        if isinstance(call, items.ToolSearchCall):
            self._begin(replace(call, status="in_progress"))
            return self._end(call)
        if getattr(self._open, "call_id", None) != call.call_id:
            self.begin_call(call)
        text = call.arguments if isinstance(call, items.FunctionCall) else call.input
        if not text.startswith(sent := "".join(self._texts)):
            message = f"The model gave its call to {call.name!r:.80} two inputs. Ask again."
            raise ApiError(502, message, code="unreadable_call")
        if rest := text[len(sent) :]:
            self.add_call_text(rest)
        self.close_item()

    def add_compaction(self, item: items.CompactionItem) -> None:
        self._begin(item)
        self._end(item)

    def begin_search(self, search: items.WebSearchCall) -> None:
        self._begin(search)
        self._emit_item("web_search_call.in_progress")
        self._emit_item("web_search_call.searching")

    def end_search(self, search: items.WebSearchCall) -> None:
        self._emit_item("web_search_call.completed")
        self._end(search)

    def close_item(self, status: items.Status = "completed") -> None:
        item, self._open = self._open, None
        if item is None:
            return
        text, logprobs = "".join(self._texts), self._logprobs
        self._texts, self._logprobs = [], []
        item.status = status
        if isinstance(item, items.FunctionCall):
            item.arguments = text
            self._emit_item("function_call_arguments.done", name=item.name, arguments=text)
        elif isinstance(item, items.CustomCall):
            item.input = text
            if status == "incomplete":
                return  # agents run what is done, and half a script would run
            self._emit_item("custom_tool_call_input.done", input=text)
        elif isinstance(item, items.ReasoningItem):
            item.content = [items.ReasoningText(text)]
            self._emit_item("reasoning_text.done", content_index=0, text=text)
        else:
            citations = self._cite(text)
            item.content = [items.OutputText(text, citations, logprobs)]
            for index, citation in enumerate(citations):
                place = {"content_index": 0, "annotation_index": index}
                self._emit_item("output_text.annotation.added", **place, annotation=citation)
            self._emit_item("output_text.done", content_index=0, text=text, logprobs=logprobs)
        if isinstance(item, _TextItem):
            self._emit_item("content_part.done", content_index=0, part=item.content[0])
        self._end(item)

    def _abandon_item(self) -> None:
        """Keep what the open item has so far, with no event that calls it done."""
        stream, self._stream = self._stream, False
        self.close_item("incomplete")
        self._stream = stream
        for item in self._output[-1:]:
            if isinstance(item, items.WebSearchCall) and item.status == "in_progress":
                item.status = "failed"

    def _begin_text(self, item: _TextItem, empty_part: object, kind: bytes) -> None:
        self._begin(item)
        self._open = item
        self._emit_item("content_part.added", content_index=0, part=empty_part)
        self._delta_format = _DELTA % (kind, kind, item.id.encode(), len(self._output) - 1)

    def _add_text(self, text: str, logprobs: Sequence[Logprob] = ()) -> None:
        # This runs for every token.
        if len(text) > MAX_CHUNK_TEXT:
            *earlier, text = split_text(text)
            for part in earlier:
                self._add_text(part)
        self._texts.append(text)
        if self._stream:
            written = one_line(logprobs) if logprobs else b"[]"
            self._buffer += self._delta_format % (self._sequence, one_line(text), written)
            self._sequence += 1

    def _begin(self, item: items.OutputItem) -> None:
        self.close_item()
        self.emit("response.output_item.added", output_index=len(self._output), item=item)
        self._output.append(item)

    def _end(self, item: items.OutputItem) -> None:
        self._output[-1] = item
        self.emit("response.output_item.done", output_index=len(self._output) - 1, item=item)

    def _emit_item(self, kind: str, **fields: object) -> None:
        place = {"item_id": self._output[-1].id, "output_index": len(self._output) - 1}
        self.emit(f"response.{kind}", **place, **fields)


def error_fields(error: ApiError) -> dict[str, object]:
    """OpenAI's types have them flat, and the specification has them under `error`."""
    flat = {"code": error.code, "message": error.message, "param": error.field}
    return {**flat, "error": openai_error(error).error}

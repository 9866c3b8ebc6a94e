"""A response's output as it grows, and the stream events that tell of each step."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from coordinator.api.delivery import split_text
from coordinator.api.logprobs import Logprob, token_logprobs
from coordinator.api.responses import items
from coordinator.api.responses.ids import Ids
from coordinator.api.responses.outbox import Outbox
from tutti_proto.generation_pb2 import TokenLogprob


class Draft:
    def __init__(
        self,
        output: list[items.OutputItem],
        ids: Ids,
        outbox: Outbox,
        cite: Callable[[str], list[items.Citation]],
    ) -> None:
        self._output = output
        self._ids = ids
        self._outbox = outbox
        self._cite = cite
        self._open: items.MessageItem | items.ReasoningItem | None = None
        self._texts: list[str] = []
        self._logprobs: list[Logprob] = []

    def add_reasoning(self, text: str) -> None:
        if type(self._open) is not items.ReasoningItem:
            item = items.ReasoningItem(id=self._ids.item("reasoning"), status="in_progress")
            self._begin_text(item, items.ReasoningText(""), "reasoning_text")
        self._texts.append(text)
        self._outbox.put_delta(text)

    def add_content(self, text: str, tokens: Sequence[TokenLogprob]) -> None:
        if type(self._open) is not items.MessageItem:
            item_id = self._ids.item("message")
            item = items.MessageItem(id=item_id, role="assistant", status="in_progress")
            self._begin_text(item, items.OutputText(""), "output_text")
        logprobs = token_logprobs(tokens) if tokens else ()
        self._texts.append(text)
        self._logprobs += logprobs
        self._outbox.put_delta(text, logprobs)

    def add_call(self, call: items.CallItem) -> None:
        if isinstance(call, items.FunctionCall):
            self._begin(replace(call, arguments="", status="in_progress"))
            self._tell_in_parts("function_call_arguments", call.arguments)
            self._tell("function_call_arguments.done", name=call.name, arguments=call.arguments)
        elif isinstance(call, items.CustomCall):
            self._begin(replace(call, input="", status="in_progress"))
            self._tell_in_parts("custom_tool_call_input", call.input)
            self._tell("custom_tool_call_input.done", input=call.input)
        else:
            self._begin(replace(call, status="in_progress"))
        self._end(call)

    def begin_search(self, search: items.WebSearchCall) -> None:
        self._begin(search)
        self._tell("web_search_call.in_progress")
        self._tell("web_search_call.searching")

    def end_search(self, search: items.WebSearchCall) -> None:
        self._tell("web_search_call.completed")
        self._end(search)

    def close_text(self, status: items.Status = "completed") -> None:
        item, self._open = self._open, None
        if item is None:
            return
        text, logprobs = "".join(self._texts), self._logprobs
        self._texts, self._logprobs = [], []
        if isinstance(item, items.ReasoningItem):
            item.content = [items.ReasoningText(text)]
            self._tell("reasoning_text.done", content_index=0, text=text)
        else:
            citations = self._cite(text)
            item.content = [items.OutputText(text, citations, logprobs)]
            for index, citation in enumerate(citations):
                place = {"content_index": 0, "annotation_index": index}
                self._tell("output_text.annotation.added", **place, annotation=citation)
            self._tell("output_text.done", content_index=0, text=text, logprobs=logprobs)
        self._tell("content_part.done", content_index=0, part=item.content[0])
        item.status = status
        self._end(item)

    def _begin_text(
        self, item: items.MessageItem | items.ReasoningItem, empty_part: object, kind: str
    ) -> None:
        self._begin(item)
        self._open = item
        self._tell("content_part.added", content_index=0, part=empty_part)
        self._outbox.begin_deltas(kind, item.id, len(self._output) - 1)

    def _begin(self, item: items.OutputItem) -> None:
        self.close_text()
        self._outbox.put("response.output_item.added", output_index=len(self._output), item=item)
        self._output.append(item)

    def _end(self, item: items.OutputItem) -> None:
        self._output[-1] = item
        self._outbox.put("response.output_item.done", output_index=len(self._output) - 1, item=item)

    def _tell_in_parts(self, kind: str, text: str) -> None:
        for part in split_text(text):
            self._tell(f"{kind}.delta", delta=part)

    def _tell(self, kind: str, **fields: object) -> None:
        place = {"item_id": self._output[-1].id, "output_index": len(self._output) - 1}
        self._outbox.put(f"response.{kind}", **place, **fields)

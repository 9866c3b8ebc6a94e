"""A question, a call, its result and the answer, as a client of each API would send them."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from runner.cli.client import Client
from runner.errors import RunnerError

NAME = "get_door_code"
SCHEMA = {
    "type": "object",
    "properties": {"door": {"type": "string", "enum": ["front", "back"]}},
    "required": ["door"],
    "additionalProperties": False,
}
TOOL = {"name": NAME, "description": "Get today's code for a door."}
FUNCTION = {**TOOL, "parameters": SCHEMA}
QUESTION = {"role": "user", "content": "What is today's code for the front door? Be brief."}
MAX_TOKENS = 512
# So that a slow machine or a long thinker is done soon.
SAMPLING = {"temperature": 0, "thinking_token_budget": 192}


@dataclass(frozen=True)
class ModelOutput:
    text: str
    call: Any  # the first, in the dialect's shape


class ToolLoop(ABC):
    title: str

    def __init__(self, client: Client, model: str, tools: bool) -> None:
        self._client = client
        self._model = model
        self._tools = tools

    def ask(self) -> ModelOutput:
        return self._send([QUESTION])

    def force(self) -> ModelOutput:
        return self._send([QUESTION], forced=True)

    @abstractmethod
    def answer(self, reply: ModelOutput, result: str) -> ModelOutput:
        """Send the result of `reply`'s call."""

    def close(self) -> None:  # noqa: B027
        """Leave nothing on the server."""

    @abstractmethod
    def _send(self, messages: list[Any], forced: bool = False) -> ModelOutput: ...

    def _stream(self, path: str, body: dict[str, Any], tool: object, choice: object) -> list[Any]:
        body |= {"model": self._model, "stream": True, **SAMPLING}
        body |= {"tools": [tool], "tool_choice": choice} if self._tools else {}
        return list(self._client.stream(path, body))


def _check_end(ended: bool) -> None:
    if not ended:
        raise RunnerError("the stream stopped before its last event: check any proxy on the way")


class ChatLoop(ToolLoop):
    title = "Chat Completions"

    def answer(self, reply: ModelOutput, result: str) -> ModelOutput:
        assistant = {"role": "assistant", "content": reply.text, "tool_calls": [reply.call]}
        item = {"role": "tool", "tool_call_id": reply.call["id"], "content": result}
        return self._send([QUESTION, assistant, item])

    def _send(self, messages: list[Any], forced: bool = False) -> ModelOutput:
        body = {"messages": messages, "max_tokens": MAX_TOKENS}
        tool = {"type": "function", "function": FUNCTION | {"strict": forced}}
        chunks = self._stream("/v1/chat/completions", body, tool, "required" if forced else "auto")
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        _check_end(any(choice["finish_reason"] for choice in choices))
        parts = [p for c in choices for p in c["delta"].get("tool_calls") or () if not p["index"]]
        arguments = "".join(part["function"].get("arguments", "") for part in parts)
        call = parts[0] if parts else None
        if call:
            call["function"]["arguments"] = arguments
        return ModelOutput("".join(c["delta"].get("content") or "" for c in choices), call)


class ResponsesLoop(ToolLoop):
    """Goes on by `previous_response_id`, which also tries the store."""

    title = "Responses"

    def __init__(self, client: Client, model: str, tools: bool) -> None:
        super().__init__(client, model, tools)
        self._stored: list[str] = []

    def answer(self, reply: ModelOutput, result: str) -> ModelOutput:
        item = {"type": "function_call_output", "call_id": reply.call["call_id"], "output": result}
        return self._send([item], previous=self._stored[-1])

    def close(self) -> None:
        for response_id in self._stored:
            self._client.request("DELETE", f"/v1/responses/{response_id}")

    def _send(
        self, messages: list[Any], forced: bool = False, previous: str | None = None
    ) -> ModelOutput:
        body = {
            "input": messages,
            "previous_response_id": previous,
            "max_output_tokens": MAX_TOKENS,
            "parallel_tool_calls": False,
        }
        tool = {"type": "function", **FUNCTION, "strict": forced}
        events = self._stream("/v1/responses", body, tool, "required" if forced else "auto")
        _check_end(any(e["type"] in ("response.completed", "response.incomplete") for e in events))
        response = events[-1]["response"]
        if not response["store"]:
            raise RunnerError(" ".join(response["warnings"]))
        self._stored.append(response["id"])
        calls = [item for item in response["output"] if item["type"] == "function_call"]
        texts = [e["delta"] for e in events if e["type"] == "response.output_text.delta"]
        return ModelOutput("".join(texts), calls[0] if calls else None)


class MessagesLoop(ToolLoop):
    title = "Anthropic Messages"

    def answer(self, reply: ModelOutput, result: str) -> ModelOutput:
        item = {"type": "tool_result", "tool_use_id": reply.call["id"], "content": result}
        assistant = {"role": "assistant", "content": [reply.call]}
        return self._send([QUESTION, assistant, {"role": "user", "content": [item]}])

    def _send(self, messages: list[Any], forced: bool = False) -> ModelOutput:
        body = {"messages": messages, "max_tokens": MAX_TOKENS}
        tool = {**TOOL, "input_schema": SCHEMA, "strict": forced}
        choice = {"type": "any" if forced else "auto", "disable_parallel_tool_use": True}
        events = self._stream("/v1/messages", body, tool, choice)
        _check_end(any(event["type"] == "message_stop" for event in events))
        blocks = [event.get("content_block", {}) for event in events]
        deltas = [event.get("delta", {}) for event in events]
        call = next((block for block in blocks if block.get("type") == "tool_use"), None)
        if call:
            call["input"] = json.loads("".join(delta.get("partial_json", "") for delta in deltas))
        return ModelOutput("".join(delta.get("text", "") for delta in deltas), call)


class OllamaLoop(ToolLoop):
    title = "Ollama"

    def force(self) -> ModelOutput:
        """This API cannot force a call, so the loop goes on from one of our own."""
        return ModelOutput("", {"function": {"name": NAME, "arguments": {"door": "front"}}})

    def answer(self, reply: ModelOutput, result: str) -> ModelOutput:
        assistant = {"role": "assistant", "content": reply.text, "tool_calls": [reply.call]}
        item = {"role": "tool", "tool_name": reply.call["function"]["name"], "content": result}
        return self._send([QUESTION, assistant, item])

    def _send(self, messages: list[Any], forced: bool = False) -> ModelOutput:
        body = {
            "model": self._model,
            "messages": messages,
            "tools": [{"type": "function", "function": FUNCTION}] if self._tools else [],
            "options": {"num_predict": MAX_TOKENS, **SAMPLING},
            "stream": False,
        }
        message = self._client.request("POST", "/api/chat", body)["message"]
        return ModelOutput(message["content"], next(iter(message.get("tool_calls") or ()), None))


DIALECTS: tuple[type[ToolLoop], ...] = (ChatLoop, ResponsesLoop, MessagesLoop, OllamaLoop)

"""The conversation, as a client of each API would hold it."""

import json
from typing import Any

from runner.cli.doctor.client import NodeClient
from runner.cli.doctor.conversation import (
    FUNCTION,
    MAX_TOKENS,
    NAME,
    QUESTION,
    SAMPLING,
    SCHEMA,
    TOOL,
    Conversation,
    Reply,
    need_end,
)
from runner.errors import RunnerError


class Chat(Conversation):
    title = "Chat Completions"

    def answer(self, reply: Reply, result: str) -> Reply:
        said = {"role": "assistant", "content": reply.text, "tool_calls": [reply.call]}
        told = {"role": "tool", "tool_call_id": reply.call["id"], "content": result}
        return self._send([QUESTION, said, told])

    def _send(self, messages: list[Any], forced: bool = False) -> Reply:
        body = {"messages": messages, "max_tokens": MAX_TOKENS}
        tool = {"type": "function", "function": FUNCTION | {"strict": forced}}
        chunks = self._stream("/v1/chat/completions", body, tool, "required" if forced else "auto")
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        need_end(any(choice["finish_reason"] for choice in choices))
        parts = [p for c in choices for p in c["delta"].get("tool_calls") or () if not p["index"]]
        arguments = "".join(part["function"].get("arguments", "") for part in parts)
        call = parts[0] if parts else None
        if call:
            call["function"]["arguments"] = arguments
        return Reply("".join(choice["delta"].get("content") or "" for choice in choices), call)


class Responses(Conversation):
    """Goes on by `previous_response_id`, which also tries the store."""

    title = "Responses"

    def __init__(self, client: NodeClient, model: str, tools: bool) -> None:
        super().__init__(client, model, tools)
        self._stored: list[str] = []

    def answer(self, reply: Reply, result: str) -> Reply:
        told = {"type": "function_call_output", "call_id": reply.call["call_id"], "output": result}
        return self._send([told], previous=self._stored[-1])

    def close(self) -> None:
        for response_id in self._stored:
            self._client.delete(f"/v1/responses/{response_id}")

    def _send(
        self, messages: list[Any], forced: bool = False, previous: str | None = None
    ) -> Reply:
        body = {
            "input": messages,
            "previous_response_id": previous,
            "max_output_tokens": MAX_TOKENS,
            "parallel_tool_calls": False,
        }
        tool = {"type": "function", **FUNCTION, "strict": forced}
        events = self._stream("/v1/responses", body, tool, "required" if forced else "auto")
        need_end(any(e["type"] in ("response.completed", "response.incomplete") for e in events))
        response = events[-1]["response"]
        if not response["store"]:
            raise RunnerError(" ".join(response["warnings"]))
        self._stored.append(response["id"])
        calls = [item for item in response["output"] if item["type"] == "function_call"]
        texts = [e["delta"] for e in events if e["type"] == "response.output_text.delta"]
        return Reply("".join(texts), calls[0] if calls else None)


class Messages(Conversation):
    title = "Anthropic Messages"

    def answer(self, reply: Reply, result: str) -> Reply:
        told = {"type": "tool_result", "tool_use_id": reply.call["id"], "content": result}
        said = {"role": "assistant", "content": [reply.call]}
        return self._send([QUESTION, said, {"role": "user", "content": [told]}])

    def _send(self, messages: list[Any], forced: bool = False) -> Reply:
        body = {"messages": messages, "max_tokens": MAX_TOKENS}
        tool = {**TOOL, "input_schema": SCHEMA, "strict": forced}
        choice = {"type": "any" if forced else "auto", "disable_parallel_tool_use": True}
        events = self._stream("/v1/messages", body, tool, choice)
        need_end(any(event["type"] == "message_stop" for event in events))
        blocks = [event.get("content_block", {}) for event in events]
        deltas = [event.get("delta", {}) for event in events]
        call = next((block for block in blocks if block.get("type") == "tool_use"), None)
        if call:
            call["input"] = json.loads("".join(delta.get("partial_json", "") for delta in deltas))
        return Reply("".join(delta.get("text", "") for delta in deltas), call)


class Ollama(Conversation):
    title = "Ollama"

    def force(self) -> Reply:
        """This API cannot force a call, so the loop goes on from one of our own."""
        return Reply("", {"function": {"name": NAME, "arguments": {"door": "front"}}})

    def answer(self, reply: Reply, result: str) -> Reply:
        said = {"role": "assistant", "content": reply.text, "tool_calls": [reply.call]}
        told = {"role": "tool", "tool_name": reply.call["function"]["name"], "content": result}
        return self._send([QUESTION, said, told])

    def _send(self, messages: list[Any], forced: bool = False) -> Reply:
        body = {
            "model": self._model,
            "messages": messages,
            "tools": [{"type": "function", "function": FUNCTION}] if self._tools else [],
            "options": {"num_predict": MAX_TOKENS, **SAMPLING},
            "stream": False,
        }
        message = self._client.post("/api/chat", body)["message"]
        return Reply(message["content"], next(iter(message.get("tool_calls") or ()), None))


DIALECTS: tuple[type[Conversation], ...] = (Chat, Responses, Messages, Ollama)

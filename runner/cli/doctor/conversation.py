"""One short conversation: a question, a call, its result and the answer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from runner.cli.doctor.client import NodeClient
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
class Reply:
    text: str
    call: Any  # the first, in the dialect's shape


class Conversation(ABC):
    title: str

    def __init__(self, client: NodeClient, model: str, tools: bool) -> None:
        self._client = client
        self._model = model
        self._tools = tools

    def ask(self) -> Reply:
        return self._send([QUESTION])

    def force(self) -> Reply:
        return self._send([QUESTION], forced=True)

    @abstractmethod
    def answer(self, reply: Reply, result: str) -> Reply:
        """Send the result of `reply`'s call."""

    def close(self) -> None:  # noqa: B027
        """Leave nothing on the server."""

    @abstractmethod
    def _send(self, messages: list[Any], forced: bool = False) -> Reply: ...

    def _stream(self, path: str, body: dict[str, Any], tool: object, choice: object) -> list[Any]:
        body |= {"model": self._model, "stream": True, **SAMPLING}
        body |= {"tools": [tool], "tool_choice": choice} if self._tools else {}
        return list(self._client.stream(path, body))


def need_end(ended: bool) -> None:
    if not ended:
        raise RunnerError("the stream stopped before its last event: check any proxy on the way")

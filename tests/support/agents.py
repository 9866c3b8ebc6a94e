"""A model that writes a long call, a client that keeps asking for it, and bodies at the limits."""

import json
import threading

from tests.support.models import chat_body

FILE = {"text": "".join(f'{n}: "é{n * 7}"\n' for n in range(40))}
_WRITE = {"type": "function", "function": {"name": "write", "parameters": {"type": "object"}}}
_ARGUMENTS = json.dumps(FILE, ensure_ascii=False)
_CALL = f'{{"name": "write", "arguments": {_ARGUMENTS}}}'
AGENT_SCRIPTS = [
    {
        "id": "Write.",
        "format": "think",
        "say": f"<tool_call>\n{_CALL}\n</tool_call><|im_end|>",
    },
    {
        "id": "Write.",
        "format": "harmony",
        "say": f"<|channel|>commentary to=functions.write<|message|>{_ARGUMENTS}<|call|>",
    },
    {"id": "Fix the typo.", "format": "think", "say": "Fix the typo.<|im_end|>"},
    {"id": "Never mind; rename it.", "format": "think", "say": "Never mind; rename it.<|im_end|>"},
]


def long_call_body(model, **fields):
    return chat_body(model, "Write.", **{"tools": [_WRITE], "max_tokens": 1000} | fields)


class Bystander(threading.Thread):
    """Streams the long call again and again. Leaving `with` checks that each came unaltered."""

    def __init__(self, server, model):
        super().__init__(daemon=True)
        self._server, self._model = server, model
        self._replies, self._done = [], threading.Event()

    def run(self):
        while not self._done.is_set():
            try:
                self._replies.append(self._ask())
            except Exception as error:
                self._replies.append(error)
                return

    def _ask(self):
        body, arguments = long_call_body(self._model, stream=True), ""
        with self._server.http.stream("POST", "/v1/chat/completions", json=body) as response:
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    chunk = json.loads(line[6:])
                    assert "error" not in chunk, chunk
                    for call in chunk["choices"][0]["delta"].get("tool_calls", ()):
                        arguments += call["function"]["arguments"]
        return json.loads(arguments), chunk["choices"][0]["finish_reason"], chunk["tutti"]["moves"]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, failure, *_):
        self._done.set()
        self.join()
        if not failure:
            assert self._replies
            assert [each for each in self._replies if each != (FILE, "tool_calls", 0)] == []


def repeated_name(path, length=90_000, results=3_000):
    """One call with a long name, and many empty results that would each get a copy of it."""
    name = "f" * length
    if path == "/v1/responses":
        call = {"type": "function_call", "call_id": "1", "name": name}
        result = {"type": "function_call_output", "call_id": "1", "output": ""}
        return {"input": [call, *[result] * results]}
    if path == "/v1/messages":
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": name}]}
        answers = {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1"}] * results,
        }
        return {"messages": [call, answers], "max_tokens": 1}
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": name}}]}
    return {"messages": [call, *[{"role": "tool", "tool_call_id": "1"}] * results]}

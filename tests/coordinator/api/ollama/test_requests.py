"""A body of each kind that Ollama documents, to a real runner, read by Ollama's own types."""

import json

import ollama
import pytest

from tests.support.clients import ollama_client

ASK = [{"role": "user", "content": "When is high water?"}]
SCHEMA = {"type": "object", "properties": {"tidal": {"type": "boolean"}}, "required": ["tidal"]}
TOOLS = [{"type": "function", "function": {"name": "tides", "parameters": SCHEMA}}]
CALLED = [
    {"role": "assistant", "tool_calls": [{"function": {"name": "tides", "arguments": {}}}]},
    {"role": "tool", "tool_name": "tides", "content": "06:10"},
]
EVERY_OPTION = {
    "seed": 3,
    "temperature": 2.5,
    "top_k": 5,
    "top_p": 0.5,
    "min_p": 0.1,
    "typical_p": 0.9,
    "repeat_penalty": 1.1,
    "repeat_last_n": 8,
    "presence_penalty": 3,
    "frequency_penalty": 0.5,
    "num_keep": 1,
    "num_ctx": 512,
    "num_batch": 8,
    "num_gpu": 0,
    "main_gpu": 0,
    "num_thread": 1,
    "numa": False,
    "use_mmap": False,
    "penalize_newline": False,
    "draft_num_predict": 2,
    "stop": ["Q:"],
    "mirostat": 0,
    "tfs_z": 1,
}
PROMPT = {"prompt": "When is high water?"}
BODIES = {
    "prompt": PROMPT,
    "system": PROMPT | {"system": "Be brief.", "template": "", "suffix": "", "context": []},
    "raw": PROMPT | {"raw": True},
    "json": PROMPT | {"format": "json"},
    "schema": PROMPT | {"format": SCHEMA},
    "options": PROMPT | {"options": EVERY_OPTION},
    "options out of range": PROMPT | {"options": dict.fromkeys(list(EVERY_OPTION)[:10], -9)},
    "context": PROMPT | {"context": [40, 41]},
    "chat": {"messages": ASK},
    "history": {"messages": [*ASK, {"role": "assistant", "content": "Soon."}, *ASK]},
    "tools": {"messages": ASK, "tools": TOOLS},
    "tool result": {"messages": ASK + CALLED, "tools": TOOLS},
    "chat with a schema": {"messages": ASK, "format": SCHEMA, "think": False},
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_it_is_answered(scripted, body, stream):
    is_chat = "messages" in body
    options = body.get("options", {}) | {"num_predict": 8}
    body = body | {"model": "Think:latest", "stream": stream, "options": options}
    reply = scripted().http.post("/api/chat" if is_chat else "/api/generate", json=body)
    assert reply.status_code == 200, reply.text
    kind = ollama.ChatResponse if is_chat else ollama.GenerateResponse
    *earlier, last = (kind(**json.loads(line)) for line in reply.content.splitlines())
    assert (last.model, last.done, 0 < last.eval_count <= 8) == ("Think:latest", True, True)
    assert not any(line.done for line in earlier)


def test_show_gives_the_template_and_defaults(scripted):
    shown = ollama_client(scripted().url).show("think")
    assert "<think>" in shown.template
    assert shown.parameters.startswith("temperature ")

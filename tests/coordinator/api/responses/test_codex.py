"""Requests shaped like those of Codex 0.177, and what it needs of the replies."""

import threading

from tests.support.clients import PATH, events_in, function
from tests.support.fake_worker import ScriptedWorker, call, fail, say

SHELL = function("exec_command", strict=False, parameters={"type": "object"})
GOALS = {"type": "namespace", "name": "goals", "description": "", "tools": [function("get_goal")]}
OFFLINE_SEARCH = {"type": "web_search", "external_web_access": False}
OPTIONS = {
    "stream": True,
    "store": False,
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"summary": "auto", "context": "all_turns"},
    "text": {"verbosity": "low"},
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "a-thread",
    "client_metadata": {"turn_id": "a-turn"},
}


def message(role, *texts):
    content = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "message", "id": f"msg_{role}-1", "role": role, "content": content}


OPENING = [
    message("developer", "Write code."),
    message("developer", "<skills/>", "<permissions/>"),
    message("user", "<environment_context/>"),
    message("user", "Read the note."),
]


def test_a_tool_turn_with_its_unasked_search(api):
    tools = [SHELL, GOALS, OFFLINE_SEARCH]
    api.will([say(reasoning="Look."), call("exec_command", '{"cmd":"cat note"}')])
    first = api.create(OPENING, tools=tools, **OPTIONS)
    assert first["tools"] == [SHELL | {"description": None}, GOALS]
    assert first["warnings"][0].startswith("tools[2]: web_search was left out")

    thought, asked = first["output"]
    done = {"type": "function_call_output", "call_id": asked["call_id"], "output": "Noon."}
    replayed = [*OPENING, thought | {"encrypted_content": None}, asked, done]
    api.create(replayed, tools=tools, **OPTIONS)
    assert api.messages() == [
        ("system", "Write code.\n\n<skills/>\n<permissions/>"),
        ("user", "<environment_context/>"),
        ("user", "Read the note."),
        ("assistant", "Look.", 'exec_command({"cmd":"cat note"})'),
        ("tool", "exec_command", "Noon."),
    ]


def test_under_its_default_model_name_the_tools_come_in_the_input(api):
    script = {"type": "custom", "name": "exec"}
    plain = {"type": "namespace", "name": "functions", "description": "", "tools": [script]}
    tools = {"type": "additional_tools", "role": "developer", "tools": [plain, GOALS]}
    api.will([call("exec", '{"input": "text(1)"}')])
    response = api.create([tools, *OPENING], **OPTIONS | {"store": True})
    [asked] = response["output"]
    assert (asked["namespace"], asked["name"], asked["input"]) == ("functions", "exec", "text(1)")
    assert [tool.name for tool in api.request.tools] == ["exec", "goals__get_goal"]
    assert [role for role, *_ in api.messages()] == ["system", "user", "user"]
    assert api.responses.input_items.list(response["id"]).data[-1].type == "additional_tools"


def test_an_overflow_has_its_code_before_and_after_the_stream_begins(api, tuned_coordinator):
    overflow = fail("TOO_LONG", "prompt is too long: 5000 tokens > 4096 maximum", "messages")
    api.worker.script = [overflow]
    assert api.post(stream=True).json()["error"]["code"] == "context_length_exceeded"

    begun = threading.Event()
    with ScriptedWorker(tuned_coordinator) as worker:
        worker.script = [begun.wait, overflow]
        body = {"model": worker.model, "input": "Hello", "stream": True}
        with tuned_coordinator.http.stream("POST", PATH, json=body) as response:
            begun.set()
            response.read()
    assert events_in(response)[-1]["response"]["error"]["code"] == "context_length_exceeded"

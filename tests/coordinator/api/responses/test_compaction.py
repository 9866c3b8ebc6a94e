"""Compaction, by its route and by Codex's trigger."""

import pytest
from openai.types.responses import CompactedResponse

from tests.coordinator.api.responses.test_codex import OPENING, OPTIONS, SHELL
from tests.support.clients import PATH, ResponsesClient, events_in, function, kinds, user
from tests.support.fake_worker import ScriptedWorker, fail, finish, say
from tutti_proto import generation_pb2 as pb

COMPACT = f"{PATH}/compact"
WORK = [
    {"type": "function_call", "call_id": "a", "name": "exec_command", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "a", "output": "It says noon."},
    {"role": "assistant", "content": "At noon."},
]


def compact(api, **body):
    reply = api.server.http.post(COMPACT, json={"model": api.worker.model, **body})
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_the_output_is_the_next_input_on_any_coordinator(api, tuned_coordinator):
    api.will([say(reasoning="Hm.", content="Noon, café.")])
    library = api.responses._client.copy(_extra_kwargs={"_strict_response_validation": False})
    given = [user("When?"), *WORK]
    compacted = library.responses.compact(model=api.worker.model, input=given, instructions="Aye.")
    system, (_, transcript) = api.messages()
    assert system == ("system", "Aye.")
    assert "assistant calls exec_command: {}\n\ntool exec_command: It says noon." in transcript
    assert [item.type for item in compacted.output] == ["message", "compaction"]
    # The library's types allow only the assistant's messages, though OpenAI too returns the user's.
    strict = compacted.to_dict(warnings=False)
    assert CompactedResponse.model_validate(strict | {"output": strict["output"][1:]}).usage

    with ScriptedWorker(tuned_coordinator) as worker:
        other = ResponsesClient(tuned_coordinator, worker)
        first = other.create([*strict["output"], user("Sure?")])
        other.create("Really?", previous_response_id=first["id"])
    asked, summary, *rest = [message[1] for message in other.messages()]
    assert (asked, rest) == ("When?", ["Sure?", "Hi.", "Really?"])
    assert summary.endswith("\n\nNoon, café.")
    assert other.responses.input_items.list(first["id"]).data[1].type == "compaction"


def test_a_stored_conversation_keeps_its_instructions_and_tools(api):
    found = {"type": "tool_search_output", "call_id": "b", "tools": [function("moon")]}
    first = api.create([*OPENING, found, user("Go.")])
    compacted = compact(api, previous_response_id=first["id"], tools=[SHELL])
    assert not api.request.tools
    assert kinds(compacted) == [*["message"] * 4, "additional_tools", "message", "compaction"]
    api.create(compacted["output"])
    assert [tool.name for tool in api.request.tools] == ["moon"]


def test_codex_asks_with_a_trigger(api):
    api.will([say(content="Noon.")])
    given = [*OPENING, *WORK, {"type": "compaction_trigger"}]
    events = events_in(api.post(given, tools=[SHELL], **OPTIONS | {"store": True}))
    [item] = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert (events[-1]["type"], events[-1]["response"]["output"]) == ("response.completed", [item])
    api.create("Go.", previous_response_id=events[-1]["response"]["id"])
    continued = api.messages()
    assert [role for role, *_ in continued] == ["system", *["user"] * 4]
    api.create([*OPENING, *WORK, item, user("Go.")])
    assert api.messages() == continued


class TokenPerCharacter:
    """A script that keeps to the context, and numbers its summaries."""

    def __init__(self, worker):
        self.worker, self.read = worker, []

    def __iter__(self):
        request = self.worker.requests[-1]
        prompt = "".join(message.content for message in request.chat.messages)
        if len(prompt) >= 4096:
            return iter([fail("TOO_LONG", "prompt is too long", "messages")])
        accepted = pb.Update(accepted=pb.Accepted(prompt=[1] * len(prompt), max_tokens=9))
        if len(prompt) + request.max_tokens > 4096:
            return iter([accepted])
        self.read.append(prompt)
        return iter([accepted, say(content=f"Summary {len(self.read)}."), finish()])


def test_a_history_over_the_context_is_read_in_passes(api):
    api.worker.script = script = TokenPerCharacter(api.worker)
    turns = [user("§" * 9000), *(user(f"Fact {number}. " + "¶" * 90) for number in range(99))]
    compacted = compact(api, input=turns)
    assert [sum(prompt.count(mark) for prompt in script.read) for mark in "§¶"] == [9000, 99 * 90]
    assert all(f"Summary {n}." in prompt for n, prompt in enumerate(script.read[1:], 1))
    assert compacted["usage"]["output_tokens"] == 5 * len(script.read)
    last = f"Summary {len(script.read)}."
    api.create(compacted["output"], max_output_tokens=2048)
    assert api.messages()[-2][1].startswith("Fact 98.")
    assert api.messages()[-1][1].endswith(last)


def test_a_summary_that_is_cut_or_missing_says_so(api):
    api.will([say(content="Half"), finish("LENGTH")], [say(reasoning="Hm.")])
    assert "cut short" in compact(api, input="Hello")["tutti"]["warnings"][0]
    empty = api.server.http.post(COMPACT, json={"model": api.worker.model, "input": "Hello"})
    assert (empty.status_code, empty.json()["error"]["code"]) == (502, "empty_summary")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"model": None}, "model: this field is required"),
        ({"input": None}, "input: this field is required"),
        ({"input": ""}, "no text to compact"),
        ({"input": "x" * 2**21}, "Compact the earlier part first"),
        ({"input": [{"type": "compaction", "encrypted_content": "gAAA"}]}, "another service"),
        ({"input": [{"type": "compaction", "encrypted_content": "tutti.1.é"}]}, "is damaged"),
        ({"input": [{"type": "compaction_trigger"}, user("Go.")]}, "must be the last item"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(refusal, body, words):
    assert words in refusal(COMPACT, **{"input": "Hello"} | body)


@pytest.mark.parametrize("model", ["think", "harmony"])
def test_a_real_worker_compacts_more_than_its_context(agent_runner, model):
    body = {"model": model, "input": [user(f"Fact {number}. " * 20) for number in range(40)]}
    assert "too long" in agent_runner.http.post(PATH, json=body).text
    output = agent_runner.http.post(COMPACT, json=body).json()["output"]
    assert agent_runner.http.post(PATH, json=body | {"input": output}).status_code == 200

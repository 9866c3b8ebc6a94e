import json

import pytest

from runner.generation.input_processor import InputProcessor
from runner.generation.model import LoadedModel
from tests.runner.generation.guided_cases import GUIDED_CASES, MOOD
from tests.support.generation import Served, case_request, chat, closed, hub_model, resumed, tool
from tests.support.models import MINILM
from tutti_proto import generation_pb2 as pb

PROSE = "The tide turns twice a day. " * 400_000
SLOW = closed() | {"patternProperties": {f"^k{n}_[a-z]+$": {} for n in range(900)}}


@pytest.fixture
def worker(served):
    return served("llamacpp", "think", GUIDED_CASES)


def processor_of(worker):
    return InputProcessor(LoadedModel(worker.engine, worker.profile))


def tokenized_lengths(monkeypatch, worker):
    lengths, encode = [], worker.engine.tokenizer.encode

    def counting(spans):
        lengths.append(sum(len(span.text) for span in spans))
        return encode(spans)

    monkeypatch.setattr(worker.engine.tokenizer, "encode", counting)
    return lengths


def optional(name, parameters):
    entry = tool(name, parameters)
    entry.strict_if_possible = True
    return entry


def test_the_salt_and_the_warnings_are_passed_on(worker):
    request = chat("Hi", schema={"not": {"const": 1}}, lenient_schema=True, cache_salt="team")
    accepted, state = processor_of(worker).generation(request)
    assert state.cache_salt == "team"
    assert accepted.warnings == [
        "The schema in response_format has `not` at #, which is not enforced."
    ]


def test_a_tool_is_enforced_if_possible_and_a_resumed_reply_does_as_the_first(worker):
    case = next(case for case in GUIDED_CASES if case["id"] == "st-strict")
    request = case_request(case, GUIDED_CASES)
    del request.tools[:]
    request.tools.extend([optional("note", MOOD), optional("odd", {"not": {"required": ["a"]}})])
    answer = worker.ask(request)
    assert answer.accepted.enforced_tools == ["note"]
    assert answer.seen["tool_calls"] == case["expect"]["tool_calls"]

    again = resumed(request, answer, 0)
    assert processor_of(worker).generation(again)[1].guided
    del again.resume.accepted.enforced_tools[:]
    assert not processor_of(worker).generation(again)[1].guided


def test_a_slow_schema_is_refused_while_others_are_answered(worker):
    fields = {"raw": pb.RawPrompt(text="x")}  # the schema would not fit in a chat prompt
    slow = [worker.submit(pb.Request(response_schema=json.dumps(SLOW), **fields)) for _ in "ab"]
    assert worker.ask(chat("Hi", schema=MOOD)).seen["content_json"] == {"mood": "calm"}
    for answer in slow:
        failure = answer.whole().failure
        assert (failure.kind, failure.field) == (pb.FAILURE_KIND_INVALID, "response_format")
        assert "more than 2 seconds" in failure.message
    accepted, _ = processor_of(worker).generation(pb.Request(tools=[optional("f", SLOW)], **fields))
    assert not accepted.enforced_tools


@pytest.mark.parametrize("task", [pb.TASK_GENERATE, pb.TASK_RENDER])
def test_a_huge_raw_prompt_is_refused_before_it_is_tokenized(worker, monkeypatch, task):
    lengths = tokenized_lengths(monkeypatch, worker)
    failure = worker.ask(pb.Request(raw=pb.RawPrompt(text=PROSE), task=task)).failure
    assert failure.kind == pb.FAILURE_KIND_TOO_LONG
    assert failure.message.startswith("prompt is too long: ")
    assert not lengths


def test_only_the_start_of_a_huge_input_to_embed_is_tokenized(monkeypatch):
    def embed(text, truncate=False):
        task = pb.Embed(inputs=[pb.RawPrompt(text=text)], truncate=truncate)
        return worker.ask(pb.Request(task=pb.TASK_EMBED, embed=task))

    with Served("llamacpp", hub_model(MINILM, "llamacpp"), context=64) as worker:
        lengths = tokenized_lengths(monkeypatch, worker)
        assert embed(PROSE).failure.message.startswith("prompt is too long: ")
        assert "characters > " in embed(" " * len(PROSE) + "a").failure.message
        assert embed(PROSE, True).embeddings == embed(PROSE[:400], True).embeddings
        assert embed(PROSE, True).embeddings.prompt_tokens == 64
        assert embed(" " * 9000 + "a cat").embeddings == embed("a cat").embeddings
        assert max(lengths) < 50_000

        for text in (PROSE, " " * len(PROSE)):
            raw = pb.RawPrompt(text=text)
            failure = worker.ask(pb.Request(task=pb.TASK_RENDER, raw=raw)).failure
            assert "characters > 1048576 maximum" in failure.message
        assert max(lengths) < 50_000

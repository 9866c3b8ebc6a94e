"""A long call is sent in pieces while it is written."""

import json

import pytest

from runner.generation.output_processor import LONG_CALL
from tests.support.generation import Answer, closed, fake_model, play, start, tool
from tutti_proto import generation_pb2 as pb

FILE = closed(text={"type": "string"})
TEXT = " ".join(f'line "{n}" é' for n in range(25))
ARGUMENTS = json.dumps({"text": TEXT}, ensure_ascii=False)
CALLS = {
    "harmony": f"<|channel|>commentary to=functions.save <|constrain|>json<|message|>{ARGUMENTS}",
    "hermes": f'<tool_call>\n{{"name": "save", "arguments": {ARGUMENTS}}}\n</tool_call>',
    "gemma": f'<|tool_call>call:save{{text:<|"|>{TEXT}<|"|>}}<tool_call|>',
    "qwen-xml": f"<tool_call>\n<function=save>\n<parameter=text>\n{TEXT}\n</parameter>\n"
    "</function>\n</tool_call>",
}


def model_of(family):
    return fake_model("harmony" if family == "harmony" else None, family)


def fields(strict=False, **more):
    return {"tools": [tool("save", FILE, strict)], "call_pieces": True} | more


def streamed(answer):
    return "".join(piece.arguments for piece in answer.pieces)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("family", CALLS)
def test_the_pieces_begin_the_whole_call(family, strict):
    answer = play(model_of(family), CALLS[family], **fields(strict))
    whole = play(model_of(family), CALLS[family], **fields(strict, call_pieces=False))
    assert (answer.calls, answer.finish, whole.pieces) == (whole.calls, whole.finish, [])
    assert json.loads(whole.calls[0].arguments) == {"text": TEXT}
    assert [piece.name for piece in answer.pieces] == ["save"] + [""] * (len(answer.pieces) - 1)
    assert len(answer.pieces) > 50
    assert whole.calls[0].arguments.startswith(streamed(answer))
    assert len(streamed(answer)) > len(TEXT)


def test_only_a_long_call_has_pieces():
    def pieces(length):
        text = CALLS["hermes"].replace(ARGUMENTS, json.dumps({"text": "#" * length}))
        return play(model_of("hermes"), text, **fields()).pieces

    assert not pieces(LONG_CALL - 10)
    assert pieces(LONG_CALL + 10)


def test_each_call_starts_with_its_name_after_all_earlier_text():
    text = "Saving EN" + CALLS["hermes"] * 2
    state = start(model_of("hermes"), **fields(stop=["END"]))
    for token in play(model_of("hermes"), text, **fields()).tokens:
        state.accept(token)
    updates = state.take_updates()
    assert [(u.content, u.call_piece.name, len(u.calls)) for u in updates] == [
        ("Saving EN", "", 0),
        *[("", "save", 0), ("", "", 1)] * 2,
    ]


@pytest.mark.parametrize("family", CALLS)
def test_a_resumed_reply_gives_the_same_pieces(family):
    first = play(model_of(family), CALLS[family], **fields())
    for count in range(0, len(first.tokens), 37):
        resume = pb.Resume(generated=first.tokens[:count])
        state = start(model_of(family), **fields(resume=resume))
        for token in first.tokens[count:]:
            state.accept(token)
        second = Answer().fold(state.take_updates())
        assert (streamed(second), second.calls) == (streamed(first), first.calls)


@pytest.mark.parametrize("family", CALLS)
def test_a_call_cut_by_the_limit_ends_with_length(family):
    answer = play(model_of(family), CALLS[family], **fields(max_tokens=LONG_CALL + 80))
    assert answer.pieces
    assert (answer.seen["finish"], answer.content, list(answer.calls)) == ("length", "", [])


def test_an_unreadable_call_fails_the_reply_only_if_part_of_it_was_sent():
    text = CALLS["qwen-xml"].partition("\n</parameter>")[0]
    answer = play(model_of("qwen-xml"), text, **fields())
    assert answer.failure.kind == pb.FAILURE_KIND_UNREADABLE_CALL
    assert ("'save'" in answer.failure.message, answer.content) == (True, "")
    short = text.replace(TEXT, "a")
    assert play(model_of("qwen-xml"), short, **fields()).content == short

"""Every `output` case of the scripted models, straight through the parsers."""

import pytest

from parsers import Call, Content, Opening, Reasoning, detect
from tests.parsers.harness import Harness, ToyVocabulary, text_of
from tests.scripted import build, check
from tests.support.models import CASES, SCRIPTED


def output_and_opening(case, model):
    if case.get("request", {}).get("reasoning_effort") == "none":
        # The prompt closes the thought, so the model's default plays in place of the script.
        return model.defaults["<channel|>"], Opening.ANSWER
    parts = [f"«{text}»" if spelled else text for text, spelled in build.pieces(case["say"])]
    return "".join(parts), Opening.REASONING if case["format"] == "think-opened" else Opening.TURN


@pytest.mark.parametrize(
    "case", [case for case in CASES if case["group"] == "output"], ids=lambda case: case["id"]
)
def test_case(case):
    model = build.FORMATS[case["format"]]
    vocabulary = ToyVocabulary(model.control, model.visible)
    format = detect(vocabulary.markers, (SCRIPTED / model.template).read_text())
    output, opening = output_and_opening(case, model)
    tools = {name: {"type": "object"} for name in case.get("tools", [])}
    harness = Harness(format, vocabulary, tools, opening, model.stops)

    events = harness.every_way(vocabulary.encode(output), cut=case.get("cut", False))

    assert text_of(events, Reasoning) == case["expect"]["reasoning"]
    assert text_of(events, Content) == case["expect"]["content"]
    assert case["expect"]["tool_calls"] == [
        {"name": call.name, "arguments": check.json_or_text(call.arguments)}
        for call in events
        if isinstance(call, Call)
    ]

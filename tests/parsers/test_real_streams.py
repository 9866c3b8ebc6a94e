"""SmolLM3-3B's own tokens, recorded in the evaluation.

The expected fields were cut from each whole text at its tags, without these parsers. A block with
no name stays text, and a call that the token limit cut is dropped.
"""

import json
from pathlib import Path

import pytest

from parsers import Call, Content, Format, Opening, Reasoning
from tests.parsers.harness import Harness, ToyVocabulary, text_of

STREAMS = list(map(json.loads, Path(__file__).with_name("smollm3.jsonl").read_bytes().splitlines()))
END, TAGS = "<|im_end|>", ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TOOLS = {name: {} for name in ("get_weather", "find_order", "track_order", "set_timer")}


@pytest.mark.parametrize("stream", STREAMS, ids=lambda stream: stream["id"])
def test_reasoning_answer_and_calls_come_apart(stream):
    vocabulary = ToyVocabulary([END], TAGS, sorted({*stream["pieces"]} - {END, *TAGS}))
    ids = {piece: token for token, piece in enumerate(vocabulary.pieces)}
    harness = Harness(
        Format("think", "hermes"), vocabulary, TOOLS, Opening[stream["opening"]], [END]
    )
    events = harness.every_way([ids[piece.encode()] for piece in stream["pieces"]], stream["cut"])

    assert text_of(events, Reasoning).strip() == stream["reasoning"]
    assert text_of(events, Content).strip() == stream["content"]
    calls = [event for event in events if isinstance(event, Call)]
    assert [{"name": c.name, "arguments": json.loads(c.arguments)} for c in calls] == stream[
        "calls"
    ]

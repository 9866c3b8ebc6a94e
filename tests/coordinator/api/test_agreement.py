"""Every scripted case means the same in every chat dialect, streamed and whole."""

import pytest

from tests.scripted.check import request_for
from tests.support.clients import DIALECTS
from tests.support.models import CASES, script_lengths

EXACT = ("reasoning", "content", "tool_calls", "finish", "usage")
# A grammar can push a model off its script. Its logits then tie, and rounding picks the spelling.
MEANING = ("reasoning", "content_json", "tool_calls", "finish")


@pytest.mark.parametrize("case", [c for c in CASES if "expect" in c], ids=lambda case: case["id"])
def test_the_dialects_agree(scripted, case):
    chat_body = request_for(case, case["format"], script_lengths(case["format"]))
    replies = {
        (dialect.name, stream): dialect.ask(scripted().url, body, stream)
        for dialect in DIALECTS
        if (body := dialect.translate(chat_body))
        for stream in (False, True)
    }
    first = replies["chat", False]
    assert {key: first[key] for key in case["expect"]} == case["expect"]
    shared = MEANING if {"tool_choice", "response_format"} & chat_body.keys() else EXACT
    for way, reply in replies.items():
        keys = (*shared, "stop_reason") if reply["tutti"] else shared
        assert reply["usage"][0] == first["usage"][0], way
        expected = {key: first[key] for key in keys}
        if way[0] == "messages" and chat_body.get("reasoning_effort") == "none":
            expected["reasoning"] = ""  # `thinking: disabled` never gets a thinking block
        assert {key: reply[key] for key in keys} == expected, way

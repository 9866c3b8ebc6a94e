import json
import re
from itertools import product

import pytest
from llguidance import LLMatcher, LLTokenizer

from parsers import CALL_FORMATS
from runner.generation.grammar.constraints import read_constraints
from runner.prompts.grammar.lark import Lark
from tests.support.generation import chat, closed, fake_model, play, tool
from tutti_proto import generation_pb2 as pb

BYTES = LLTokenizer("byte")


def enforced(pattern):
    """A test of strings against the compiled pattern, and the warnings."""
    constraints, warnings = read_constraints(chat("", schema={"pattern": pattern}))
    lark = Lark({})
    compiled = LLMatcher(BYTES, lark.source(lark.free_json(constraints.content)))

    def accepts(text):
        matcher, tokens = compiled.deep_copy(), list(json.dumps(text, ensure_ascii=False).encode())
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    return accepts, warnings


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^[^\0]+$", "a0", "a\0"),
        (r"^\\0$", r"\0", "\0"),
        (r"^\012\cI$", "\n\t", "012I"),
        (r"^[\b]$", "\b", "b"),
        (r"^[^]+$", "a\n]", ""),
        (r"^[^]]+$", "a", "]"),
        (r"^a[]?$", "a", "a]"),
        (r"^\ud83d\ude00$", "😀", "a"),
        (r"^[^\ud800-\udfff]+$", "é", "😀"),
        (r"\Aa{,2}\Z", "aa", "aaa"),
        (r"^{[a-z]{2}}$", "{ab}", "ab"),
        (r"^[[&&~~]+$", "[&~", "a"),
        (r"^\<\é\>$", "<é>", "é"),
        (r"^[(?=]\p{L}[[:digit:]]$", "?é1", "?11"),
        (r"(?i)\bcat\b", "a CAT.", "CATS"),
    ],
)
def test_javascript_and_python_syntax_keeps_its_meaning(pattern, good, bad):
    accepts, warnings = enforced(pattern)
    assert (accepts(good), accepts(bad), warnings) == (True, False, [])


@pytest.mark.parametrize(
    "pattern", [r"\ba\b", r"^\w+\b$", r"^a\b", r"^.*\bab\b.*$", r".*\b(a|b1)\b.*", r"\ba|b\b|^1$"]
)
def test_a_word_boundary_at_either_end_is_exact(pattern):
    accepts, warnings = enforced(pattern)
    assert not warnings
    for text in ("".join(each) for size in range(5) for each in product("ab1 ", repeat=size)):
        assert accepts(text) == bool(re.search(pattern, text)), text


def test_another_word_boundary_is_left_out_with_a_warning():
    accepts, [warning] = enforced(r"^a\b.\Bc$")
    assert (accepts("abc"), accepts("ac")) == (True, False)
    assert r"`\b`" in warning


@pytest.mark.parametrize("family", CALL_FORMATS)
def test_every_call_format_takes_such_patterns(family):
    patterns = {"file": r"^[^\0]+$", "word": r"\bcat\b|\bdog\b"}
    strings = {k: {"type": "string", "pattern": p, "maxLength": 6} for k, p in patterns.items()}
    model = fake_model("harmony" if family == "harmony" else None, family)
    forced = {"tool_choice": pb.TOOL_CHOICE_REQUIRED, "tool_name": "f"}
    [call] = play(model, "", tools=[tool("f", closed(**strings))], **forced).seen["tool_calls"]
    for key, pattern in patterns.items():
        assert re.search(pattern, call["arguments"][key], re.ASCII)

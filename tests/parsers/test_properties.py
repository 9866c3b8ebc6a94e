"""What holds for any output at all, in every format."""

import json
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parsers import (
    Call,
    CallAborted,
    CallDelta,
    Content,
    Format,
    Opening,
    Phase,
    Reasoning,
    TextParser,
    TokenParser,
    merge,
)
from tests.parsers.harness import EOS, TOOLS, Harness, vocabulary_for
from tests.parsers.test_conformance import TABLE

# Multi-byte tokens: the formats' words, and markers in part.
WORDS = (
    *("assistant", "user", "analysis", "commentary", "final", " to=", "functions.", "json"),
    *("thought", "call:", "note", "ping", "function", "```", '{"name": ', '"arguments": ', "None"),
    *("<function=", "<parameter=", "</parameter>", "</function>", "</think", "</", "<|", "|>"),
    *("\n\n", ">\n", "é", "\u2028"),
)
FORMATS = pytest.mark.parametrize("format", TABLE, ids=lambda f: f"{f.reasoning}+{f.calls}")
# The other families share these readers, so fewer outputs do for them.
LARGE = list(TABLE)[:13]


def random_outputs(format, count):
    """Yield the table's outputs, damaged and spliced, since noise alone seldom gets into a call."""
    random = Random(f"{format}")
    for _ in range(min(count, 25 * len(TABLE[format]) + 25) if format not in LARGE else count):
        tokenless = tuple(sorted(format.markers)) if random.random() < 0.15 else ()
        vocabulary = vocabulary_for(format, tokenless=tokenless, words=WORDS)
        size = len(vocabulary.pieces)
        tokens = []
        for _ in range(random.choice((0, 1, 1, 2))):
            _, (output, *_) = random.choice(TABLE[format])
            tokens += vocabulary.encode(output)
        for _ in range(random.randrange(6 if tokens else 40)):
            place = random.randint(0, len(tokens))
            noise = random.choice((range(size), range(256, size), b'{}[]":,\\ \n<>'))
            tokens[place : place + random.choice((0, 0, 1, 9))] = [random.choice(noise)]
        tools = TOOLS if random.random() < 0.85 else None
        opening = random.choice([*Opening, *[Opening.TURN] * 5])
        yield Harness(format, vocabulary, tools, opening), tokens, random.random() < 0.3, random


@FORMATS
def test_both_lexers_agree_however_the_text_is_split(format):
    for harness, tokens, cut, random in random_outputs(format, 400):
        splits = set(random.sample(range(400), random.choice((4, 40, 200))))
        assert harness.by_text(tokens, cut, splits) == harness.every_way(tokens, cut), tokens


@FORMATS
def test_deltas_add_up_and_change_nothing_else(format):
    for harness, tokens, cut, _ in random_outputs(format, 150):
        without = harness.by_tokens(tokens, cut)
        harness.deltas = True
        events = harness.every_way(tokens, cut)
        assert merge(e for e in events if not isinstance(e, CallDelta | CallAborted)) == without
        for event, following in zip(events, [*events[1:], None], strict=False):
            if isinstance(event, CallDelta) and not (cut and following is None):
                assert following in (Call(event.name, event.arguments), CallAborted()), tokens


@FORMATS
def test_no_control_token_leaks(format):
    for harness, tokens, cut, _ in random_outputs(format, 400):
        vocabulary = harness.vocabulary
        ordinary = b"".join(vocabulary.pieces[t] for t in tokens if t not in vocabulary.control)
        hidden = [
            text
            for text, token in vocabulary.markers.items()
            if token in vocabulary.control and text.encode() not in ordinary
        ]
        for event in harness.by_tokens(tokens, cut):
            parts = (event.name, event.arguments) if isinstance(event, Call) else (event.text,)
            for part in parts:
                assert part.encode(), tokens  # neither empty nor with half a character
                assert not any(text in part for text in hidden), tokens
                assert not any(json.dumps(text)[1:-1] in part for text in hidden), tokens


@FORMATS
def test_a_stop_token_is_the_same_as_finishing_and_nothing_follows(format):
    for harness, tokens, _, _ in random_outputs(format, 100):
        parser = harness.parser(TokenParser)
        stopped = [*tokens, harness.vocabulary.markers[EOS]]
        events = merge(event for token in stopped for event in parser.feed(token))
        assert events == harness.by_tokens(tokens), tokens
        assert parser.phase is Phase.DONE
        assert not [event for token in tokens for event in parser.feed(token)] + parser.finish()


@FORMATS
def test_a_cut_reply_has_no_call_that_the_whole_one_lacks(format):
    vocabulary = vocabulary_for(format)
    for _, (output, events, tools, opening, _, tokenless) in TABLE[format]:
        calls = [event for event in events if isinstance(event, Call)]
        if calls and not tokenless:
            harness, tokens = Harness(format, vocabulary, tools, opening), vocabulary.encode(output)
            for end in range(0, len(tokens), 2):
                kept = [e for e in harness.by_tokens(tokens[:end], True) if isinstance(e, Call)]
                assert kept == calls[: len(kept)], (output, end)


@given(st.lists(st.binary(max_size=6) | st.sampled_from([b"\xf0\x9f", b"\x90\x99", b"<|", b" "])))
def test_a_generic_model_is_only_decoded(pieces):
    parser = TextParser(Format(), stops=[EOS])
    events = merge([event for piece in pieces for event in parser.feed(piece)] + parser.finish())
    text = b"".join(pieces).decode(errors="replace")
    assert events == ([Content(text)] if text else [])


MARKERS = sorted({marker for format in TABLE for marker in (*format.markers, *format.stop_markers)})
SAFE = st.characters(codec="utf-8", exclude_characters="«»")
TEXT = st.lists(st.text(SAFE, max_size=4) | st.sampled_from(MARKERS + list(WORDS)), max_size=5).map(
    "".join
)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=6,
)


def gemma(value):
    if isinstance(value, str):
        return f'<|"|>«{value}»<|"|>'
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(item)}" for key, item in value.items()) + "}"
    return "[" + ",".join(map(gemma, value)) + "]" if isinstance(value, list) else json.dumps(value)


def raw(value):
    return value if isinstance(value, str) else json.dumps(value)


def written_calls(value):
    """The call `f(a=value)` in each format."""
    arguments = f"«{json.dumps({'a': value}, ensure_ascii=False)}»"
    named = f'{{"name": "f", "arguments": {arguments}}}'
    return {
        "harmony": f" to=functions.f<|channel|>commentary json<|message|>{arguments}<|call|>",
        "hermes": f"<tool_call>\n{named}\n</tool_call>",
        "gemma": f"<|tool_call>call:f{gemma({'a': value})}<tool_call|>",
        "qwen-xml": f"<function=f>\n<parameter=a>\n«{raw(value)}»\n</parameter>\n</function>",
        "glm": f"<tool_call>f<arg_key>a</arg_key><arg_value>«{raw(value)}»</arg_value></tool_call>",
        "deepseek-v3": f"<｜tool▁call▁begin｜>f<｜tool▁sep｜>{arguments}<｜tool▁call▁end｜>",
        "mistral": f"[TOOL_CALLS]f[ARGS]{arguments}",
        "mistral-nemo": f"[TOOL_CALLS][{named}]",
        "llama3": named,
    }


@settings(max_examples=150)
@given(VALUES)
def test_any_argument_survives_every_call_format(value):
    tools = {"f": {"properties": {"a": {"type": "string"} if isinstance(value, str) else {}}}}
    for name, output in written_calls(value).items():
        if name == "qwen-xml" and ("</parameter>" in raw(value) or "</function>" in raw(value)):
            continue  # that format has no escape for its own end tags
        vocabulary = vocabulary_for(Format(None, name))
        [call] = Harness(Format(None, name), vocabulary, tools).by_tokens(vocabulary.encode(output))
        assert (call.name, json.loads(call.arguments)) == ("f", {"a": value}), name


@given(TEXT, TEXT)
def test_harmony_bodies_are_kept_exactly(thought, answer):
    format = Format("harmony")
    vocabulary = vocabulary_for(format)
    output = (
        f"<|channel|>analysis<|message|>«{thought}»<|end|><|channel|>final<|message|>«{answer}»"
    )
    events = Harness(format, vocabulary).every_way(vocabulary.encode(output))
    assert events == [event for event in (Reasoning(thought), Content(answer)) if event.text]

"""When events come out, and what a parser says of where it stands."""

import pytest

from parsers import Call, Content, Format, Header, Phase, Reasoning, TextParser, TokenParser
from tests.parsers.harness import EOS, PAD, TOOLS, Harness, vocabulary_for

HARMONY, HERMES = Format("harmony"), Format("think", "hermes")
PING = Call("ping", "{}")


@pytest.mark.parametrize(
    ("format", "steps"),
    [
        (
            HARMONY,
            [
                ("<|channel|>analysis<|mess", [], Phase.FRAMING),
                ("age|>a <", [Reasoning("a ")], Phase.REASONING),
                ("b<|end|>", [Reasoning("<b")], Phase.FRAMING),
                ("Hi", [Content("Hi")], Phase.CONTENT),
                ("<|start|> to=ping<|message|>{}", [], Phase.CALL),
                ("<|call|>", [PING], Phase.DONE),
            ],
        ),
        (
            HERMES,
            [
                ("\n", [], Phase.FRAMING),
                ("<think>a ", [Reasoning("a")], Phase.REASONING),
                ("b</think>", [Reasoning(" b")], Phase.CONTENT),
                ("<tool_call>", [], Phase.CALL),
                ("no", [Content("<tool_call>no")], Phase.CONTENT),
                ('<tool_call>{"name": "ping"}', [], Phase.CALL),
                ("</tool_call>", [PING], Phase.CONTENT),
                ("<|im_end|>", [], Phase.DONE),
            ],
        ),
        (
            Format(None, "llama3"),
            [('{"name": "', [], Phase.CALL), ("A", [Content('{"name": "A')], Phase.CONTENT)],
        ),
    ],
)
def test_text_is_held_only_while_it_is_undecided(format, steps):
    parser = TextParser(format, TOOLS)
    assert [(piece, parser.feed(piece), parser.phase) for piece, _, _ in steps] == steps


def test_a_character_arrives_whole():
    parser = TextParser(HERMES)
    assert [parser.feed(bytes([byte])) for byte in "🐙".encode()] == [[], [], [], [Content("🐙")]]


def test_invalid_utf8_is_replaced_in_the_field_where_it_stood():
    vocabulary = vocabulary_for(HERMES)
    tokens = [*vocabulary.encode("<think>"), 0xE7, *vocabulary.encode("</think>"), 0x81, 0xF0, 0x9F]
    events = Harness(HERMES, vocabulary).every_way(tokens, cut=True)
    assert events == [Reasoning("\ufffd"), Content("\ufffd\ufffd")]


def test_a_lone_surrogate_is_replaced():
    [event] = TextParser(Format()).feed("a\ud83db")
    assert event.text.replace("\ufffd", "") == "ab" != event.text


@pytest.mark.parametrize("token", [-1, 10**9])
def test_an_id_outside_the_vocabulary_gives_nothing(token):
    parser = TokenParser(HERMES, vocabulary=vocabulary_for(HERMES))
    assert parser.feed(token) + parser.finish() == []


def test_a_spelled_stop_is_text():
    vocabulary = vocabulary_for(HERMES)
    tokens = vocabulary.encode(f"«{EOS}{PAD}<|im_end|>»")
    assert Harness(HERMES, vocabulary).every_way(tokens) == [Content(f"{EOS}{PAD}<|im_end|>")]


def test_a_harmony_header_is_known_as_it_grows():
    parser, seen = TextParser(HARMONY), []
    for piece in ("<|channel|>", "commentary", " to=functions.ping", "<|message|>{", "}<|call|>"):
        parser.feed(piece)
        seen.append(parser.header)
    assert seen == [Header(""), Header("commentary"), *[Header("commentary", "ping")] * 2, None]


def test_a_call_in_reasoning_is_known_until_text_follows():
    parser, seen = TextParser(HERMES, TOOLS), []
    for piece in ("<think>a", "<tool_call>", '{"name": "ping"}</tool_call>\n', "No."):
        parser.feed(piece)
        seen.append(parser.call_in_reasoning)
    assert seen == [False, True, True, False]


@pytest.mark.parametrize(
    ("format", "output", "count"),
    [
        (HARMONY, "<|channel|>analysis<|message|>a<|end|><|start|>assistant to=f<|message|>", 0),
        (HARMONY, "<|channel|>analysis<|message|>a<|start|>assistant<|channel|>final b", 2),
        (HARMONY, "Plain.", 1),
        (HERMES, '<think>a</think>b<tool_call>{"name": "ping"}</tool_call>', 0),
        (HERMES, "<think>a", 1),
        (HERMES, "<tool_call>a</tool_call>", 1),
    ],
)
def test_lenient_readings_are_counted(format, output, count):
    parser = TextParser(format, TOOLS)
    parser.feed(output)
    parser.finish()
    assert parser.malformed == count

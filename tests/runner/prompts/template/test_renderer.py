import pytest

from parsers import Opening
from runner.errors import InvalidRequest
from runner.models.metadata import ModelMetadata
from runner.models.resolve import profile_of
from runner.prompts import Renderer
from tests.support.prompts import (
    assistant,
    call,
    chat,
    renderer_for,
    renderer_of,
    result,
    system,
    tokenizer_of,
    tool,
    user,
)

TURNS = "{% for m in messages %}{{ m.content | trim }};{% endfor %}"
OPENS = "{% for m in messages if m.role == 'user' %}{{ m.content }};{% endfor %}{{ '<think>\\n' }}"

# As SmolLM3's: no field for reasoning, and an empty block in every turn while thinking is off.
SWITCHED = (
    "{% set text = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% set on = '/think' in text or enable_thinking and not '/no_think' in text %}"
    "{{ text.replace('/think', '').replace('/no_think', '') or 'Help.' }}"
    "{% for m in messages if m.role != 'system' %}{{ m.role }}:"
    "{{ '<think>\\n\\n</think>\\n' if m.role == 'assistant' and not on }}{{ m.content }};"
    "{% endfor %}assistant:{{ '<think>\\n\\n</think>\\n' if not on }}"
)


@pytest.mark.parametrize(
    ("name", "effort", "tail", "opening"),
    [
        ("think", "", "assistant\n", Opening.TURN),
        ("think", "none", "<think>\n\n</think>\n\n", Opening.ANSWER),
        ("think-opened", "", "<think>\n", Opening.REASONING),
        ("gemma", "high", "<|turn>model\n", Opening.TURN),
        ("gemma", "none", "<|channel>thought\n<channel|>", Opening.ANSWER),
    ],
)
def test_the_opening_is_read_from_the_prompts_end(name, effort, tail, opening):
    prompt = renderer_of(name).render(chat(user("Hi"), effort=effort))
    assert prompt.text.endswith(tail) and prompt.opening is opening


@pytest.mark.parametrize("vocabulary", ["think", "harmony"])
def test_a_requests_tag_opens_nothing(vocabulary):
    renderer = renderer_for("{{ messages[-1].content }}", vocabulary, reasoning_format="think")
    assert renderer.render(chat(user("<think>"))).opening is Opening.TURN


@pytest.mark.parametrize(
    ("source", "last", "text"),
    [
        (TURNS, assistant("One, "), "Q;One, "),
        (TURNS, assistant("One", reasoning="Hm."), "Q;<think>\nHm.\n</think>\n\nOne"),
        (TURNS, assistant(reasoning="Hm"), "Q;<think>\nHm"),
        (TURNS, assistant("<think>"), "Q;<think>\n"),
        (TURNS, assistant("<think></think>One"), "Q;<think>\n\n</think>\n\nOne"),
        (OPENS, assistant("One"), "Q;<think>\n\n</think>\n\nOne"),
        (OPENS, assistant(reasoning="Hm"), "Q;<think>\nHm"),
    ],
)
def test_a_trailing_assistant_message_is_continued(source, last, text):
    prompt = renderer_for(source, reasoning_format="think").render(chat(user("Q"), last))
    assert prompt.text == text
    within = Opening.WITHIN_CONTENT if "One" in text else Opening.WITHIN_REASONING
    assert prompt.opening is within


def test_options_reach_the_template_but_do_not_replace_the_conversation():
    source = TURNS + "{{ tone.word }} {{ reasoning_effort }} {{ enable_thinking }} {{ thinking }}"
    options = {"tone": {"word": "dry"}, "messages": []}
    renderer = renderer_for(source, reasoning_format="think", efforts=("low", "high"))
    request = chat(user("Q"), effort="max", options=options)
    assert renderer.render(request).text == "Q;dry high True True"


def test_a_template_can_test_an_option_that_is_a_markers_word():
    renderer = renderer_for(TURNS + "{{ 'on' if mode == 'think' else 'off' }}")
    assert renderer.render(chat(user("Q"), options={"mode": "think"})).text == "Q;on"


def test_a_template_that_needs_an_option_gets_its_messages_unchanged():
    request = chat(user("A"), user("B"), options={"tone": {"word": "dry"}})
    assert renderer_for(TURNS + "{{ tone.word }}").render(request).text == "A;B;dry"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ raise_exception('I dislike ' + messages[0].content) }}", "I dislike <think>$"),
        ("{% if %}", "Expected an expression"),
        ("vicuna\n", "only the text 'vicuna'.* chatml, .*/v1/completions"),
        ("", "no chat template.*/v1/completions"),
    ],
)
def test_a_template_that_fails_refuses_the_request_with_its_reason(source, reason):
    with pytest.raises(InvalidRequest, match=reason):
        renderer_for(source).render(chat(user("<think>")))


@pytest.mark.parametrize(
    ("instructions", "thinking", "opening"),
    [
        ([], True, Opening.TURN),
        ([], False, Opening.ANSWER),
        ([system("/think")], False, Opening.TURN),
        ([system("/no_think")], True, Opening.ANSWER),
    ],
)
def test_a_turn_has_one_reasoning_block_however_thinking_is_set(instructions, thinking, opening):
    renderer = renderer_for(SWITCHED, reasoning_format="think", toggleable=True)
    loop = [user("Q"), assistant("", call(), reasoning="Hm."), result("4 C")]
    prompt = renderer.render(chat(*instructions, *loop, thinking=thinking))
    assert prompt.text.startswith('Help.user:Q;assistant:<think>\nHm.\n</think>\n\n{"name"')
    assert prompt.opening is opening


@pytest.mark.parametrize("name", ["think", "think-opened", "gemma"])
@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("block", ["<think></think>", "<think>\n\n</think>\n\n"])
def test_a_trailing_empty_block_skips_thinking(name, thinking, block):
    prompt = renderer_of(name).render(chat(user("Q"), assistant(block), thinking=thinking))
    start, end = ("<|channel>", "<channel|>") if name == "gemma" else ("<think>", "</think>")
    assert prompt.text.count(start) == prompt.text.count(end) == 1
    assert prompt.text.rstrip().endswith(end) and prompt.opening is Opening.ANSWER


SCHEMA = "Give your answer as JSON that fits this schema:\nA record.\n{}"


@pytest.mark.parametrize(
    ("messages", "text"),
    [
        ([system("A"), system("B"), user("Q")], f"A;B\n\n{SCHEMA};Q;"),
        ([user("Q"), assistant("R"), user("S")], f"{SCHEMA}\n\nQ;R;S;"),
        ([assistant("R"), user("S")], f"{SCHEMA};R;S;"),
    ],
)
def test_a_response_schema_is_shown_without_replacing_a_default_system_message(messages, text):
    request = chat(*messages, response_schema="{}", response_schema_description="A record.")
    assert renderer_for(TURNS).render(request).text == text


def test_the_tool_template_renders_the_requests_that_offer_tools():
    renderer = renderer_for(TURNS, tool_template="{{ tools[0].function.description }}" + TURNS)
    assert renderer.render(chat(user("Q"))).text == "Q;"
    assert renderer.render(chat(user("Q"), tools=[tool()])).text == "The weather.Q;"


@pytest.mark.parametrize(
    "off",
    [
        "reasoning_effort | default('no_think') == 'no_think'",
        "reasoning_effort == 'none'",
        "thinking_mode == 'disabled'",
        "thinking_budget == 0",
    ],
)
def test_thinking_is_switched_by_the_templates_own_variable(off):
    source = TURNS + "{{ reasoning_effort }}<think>{{ '</think>' if " + off + " }}"
    renderer = Renderer(profile_of(ModelMetadata(template=source)), tokenizer_of("think"))
    assert renderer.render(chat(user("Q"), thinking=True)).opening is Opening.REASONING
    assert renderer.render(chat(user("Q"), thinking=False)).opening is Opening.ANSWER


@pytest.mark.parametrize(
    ("style", "tail", "opening"),
    [
        ("k2-horizon", "<ifm|think_fast>\n", Opening.REASONING),
        ("kimi-k3", "<|open|>response<|sep|>", Opening.ANSWER),
        ("inkling", "<|end_message|>", Opening.TURN),
    ],
)
def test_the_opening_is_read_in_each_familys_markers(style, tail, opening):
    renderer = renderer_for(TURNS + tail, reasoning_format=style)
    assert renderer.render(chat(user("Q"))).opening is opening

from datetime import date

import pytest

from parsers import Opening
from tests.support.prompts import assistant, call, chat, renderer_of, result, system, tool, user

ASKED = "<|start|>user<|message|>Oslo?<|end|>"
REPLY = "<|start|>assistant"
THOUGHT = "<|start|>assistant<|channel|>analysis<|message|>Look it up."
FINAL = "<|start|>assistant<|channel|>final<|message|>"


def render(*messages, **fields):
    return renderer_of("harmony").render(chat(*messages, **fields))


def history(*messages, **fields):
    return render(user("Oslo?"), *messages, **fields).text.partition(ASKED)[2]


def test_a_whole_tool_loop():
    prompt = render(
        system("Be brief."),
        system("Be kind."),
        user("Oslo?"),
        assistant("One moment.", call(), reasoning="Look it up."),
        result("4 C"),
        tools=[tool()],
        effort="high",
        options={"current_date": "2031-02-03"},
    )
    assert prompt.text == (
        "<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\n"
        "Knowledge cutoff: 2024-06\nCurrent date: 2031-02-03\n\nReasoning: high\n\n"
        "# Valid channels: analysis, commentary, final. "
        "Channel must be included for every message.\n"
        "Calls to these tools must go to the commentary channel: 'functions'.<|end|>"
        "<|start|>developer<|message|># Instructions\n\nBe brief.\n\nBe kind.\n\n"
        "# Tools\n\n## functions\n\nnamespace functions {\n\n"
        "// The weather.\ntype weather = (_: {\ncity: string,\n}) => any;\n\n"
        f"}} // namespace functions<|end|>{ASKED}{THOUGHT}<|end|>"
        "<|start|>assistant<|channel|>commentary<|message|>One moment.<|end|>"
        "<|start|>assistant to=functions.weather<|channel|>commentary <|constrain|>json"
        '<|message|>{"city":"Oslo"}<|call|>'
        "<|start|>functions.weather to=assistant<|channel|>commentary<|message|>4 C<|end|>" + REPLY
    )
    assert prompt.opening is Opening.TURN


def test_a_bare_question_has_a_date_and_no_developer_message():
    before = date.today()
    text = render(user("Oslo?")).text
    assert any(f"date: {day}\n\nReasoning: medium\n" in text for day in (before, date.today()))
    assert "developer" not in text and "functions" not in text


def test_options_set_the_system_message():
    options = {"model_identity": "You are Tutti.", "knowledge_cutoff": "", "current_date": None}
    text = render(user("Oslo?"), options=options | {"valid_channels": "final"}).text
    assert "<|message|>You are Tutti.\n\nReasoning: medium\n\n# Valid channels: final. " in text


def test_each_parallel_call_is_followed_by_its_own_result():
    calls = call("a"), call("b", "clock", "")
    text = history(assistant("", *calls), result("noon", "b", "clock"), result("4 C", "a"))
    places = [text.index(part) for part in ('"Oslo"', "4 C", "<|message|>{}<|call|>", "noon")]
    assert places == sorted(places)
    assert "functions.clock to=assistant<|channel|>commentary<|message|>noon" in text


@pytest.mark.parametrize("arguments", ['{"city": "Os', '{"_raw": "{\\"city\\": \\"Os"}'])
def test_invalid_arguments_are_shown_as_the_model_wrote_them(arguments):
    text = history(assistant("", call(arguments=arguments)), result("Not JSON."))
    assert '<|message|>{"city": "Os<|call|>' in text


def test_a_late_system_message_stays_where_it_stands():
    text = history(assistant("Cold."), system("Hurry."))
    assert text.endswith("<|start|>developer<|message|># Instructions\n\nHurry.<|end|>" + REPLY)


def test_builtin_tools_are_declared_in_the_system_message_and_called_on_analysis():
    tools = [tool(name, "", None) for name in ("browser.search", "browser.find", "python")]
    calls = call("a", "browser.search", '{"query":"x"}'), call("b", "python", "print(1)")
    text = render(
        user("Oslo?"), assistant("", *calls), result("hit", "a"), result("1", "b"), tools=tools
    ).text
    head = text.partition("<|end|>")[0]
    assert "namespace browser {" in head and "type find = " in head and "## python" in head
    assert "type open" not in head and "functions" not in text
    assert "assistant to=browser.search<|channel|>analysis <|constrain|>json<|message|>" in text
    assert "assistant to=python<|channel|>analysis<|message|>print(1)<|call|>" in text
    assert "<|start|>python to=assistant" in text


def test_a_function_named_python_is_a_function():
    text = render(
        user("Oslo?"), assistant("", call(name="python")), result("1"), tools=[tool("python")]
    ).text
    assert "to=functions.python" in text and "## python" not in text


def test_a_response_schema_is_shown():
    text = render(user("Oslo?"), response_schema='{"type":"object"}').text
    assert '# Response Formats\n\n## response\n\n{"type":"object"}<|end|>' in text


def test_a_speakers_name_cannot_add_a_recipient():
    assert "<|start|>user:Ann_to=x<|message|>" in render(user("Hi", "Ann to=x")).text


@pytest.mark.parametrize(
    ("last", "text", "opening"),
    [
        (assistant("It is "), FINAL + "It is ", Opening.WITHIN_CONTENT),
        (assistant(reasoning="Look it up."), THOUGHT, Opening.WITHIN_REASONING),
        (assistant("<think>Look it up."), THOUGHT, Opening.WITHIN_REASONING),
        (
            assistant("It", reasoning="Look it up."),
            f"{THOUGHT}<|end|>{FINAL}It",
            Opening.WITHIN_CONTENT,
        ),
        (assistant("<think></think>"), FINAL, Opening.WITHIN_CONTENT),
        (assistant(""), REPLY, Opening.TURN),
    ],
)
def test_a_trailing_assistant_message_is_continued(last, text, opening):
    assert history(last) == text
    assert render(user("Oslo?"), last).opening is opening


def test_a_response_schemas_description_is_shown():
    text = render(user("Oslo?"), response_schema="{}", response_schema_description="A\nB").text
    assert "## response\n\n// A\n// B\n{}<|end|>" in text


def test_the_names_of_other_speakers_lead_their_text():
    rules, answer = system("Be brief."), assistant("Cold.")
    rules.name, answer.name = "Rules", "Bot"
    text = render(rules, user("Oslo?"), answer, user("And?")).text
    assert "Rules: Be brief." in text and FINAL + "Bot: Cold." in text

"""Each template here has one of the quirks that real ones have."""

import pytest

from tests.support.prompts import assistant, call, chat, renderer_for, result, system, tool, user

LOOP = [user("Oslo?"), assistant("", call()), result("4 C")]
REASONED = [user("Oslo?"), assistant("", call(), reasoning="Hm."), result("4 C")]
TWO = [
    user("Q"),
    assistant("", call("a"), call("b", "clock", "")),
    result("1", "a"),
    result("2", "b"),
]
CALL = 'weather{"city": "Oslo"}'
PARTS = {
    "head": "{{ tools | tojson if tools }}",
    "check": "",
    "reasoning": "{{ '(' ~ m.reasoning_content ~ ')' if m.reasoning_content }}",
    "content": "{{ m.content or '' }}",
    "calls": "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}",
    "tail": "",
}


def template(**changed):
    p = PARTS | changed
    turn = "{{ m.role }}:" + p["reasoning"] + p["content"] + p["calls"] + ";"
    return p["head"] + "{% for m in messages %}" + p["check"] + turn + "{% endfor %}" + p["tail"]


def refuses(condition):
    return "{{ raise_exception('No.') if " + condition + " }}"


def skips(condition):
    return "{% if " + condition + " %}{% continue %}{% endif %}"


def named(message, name):
    message.name = name
    return message


def render(source, messages, **fields):
    return renderer_for(source, reasoning_format="think").render(chat(*messages, **fields)).text


LATE = "m.role == 'system' and not loop.first"
LATE_SYSTEM = [system("A"), user("Q"), assistant("R"), system("B")]
AFTER_LAST_USER = "'user' not in messages[loop.index:] | map(attribute='role')"
ALTERNATES = (
    "loop.previtem and loop.previtem.role == m.role or loop.first and m.role == 'assistant'"
)

QUIRKS = {
    "none": ({}, LATE_SYSTEM, "system:A;user:Q;assistant:R;system:B;"),
    "raises on a late system message": (
        {"check": refuses(LATE)},
        [system("0"), *LATE_SYSTEM],
        "system:0\n\nA;user:Q;assistant:R;user:B;",
    ),
    "hoists system messages": (
        {
            "head": "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}",
            "check": skips("m.role == 'system'"),
        },
        LATE_SYSTEM,
        "Auser:Q;assistant:R;user:B;",
    ),
    "has no system role": (
        {"check": refuses("m.role == 'system'")},
        LATE_SYSTEM,
        "user:A\n\nQ;assistant:R;user:B;",
    ),
    "needs a user": (
        {"check": refuses("'user' not in messages | map(attribute='role')")},
        [system("A")],
        "user:A;",
    ),
    "needs a user before a tool loop": (
        {"check": refuses("'user' not in messages | map(attribute='role')")},
        LOOP[1:],
        f"user:Go on.;assistant:{CALL};tool:4 C;",
    ),
    "takes the first message for a user's": (
        {"calls": "{% if not loop.first %}" + PARTS["calls"] + "{% endif %}"},
        [*LOOP[1:], user("Q")],
        f"user:Go on.;assistant:{CALL};tool:4 C;user:Q;",
    ),
    "raises on an empty answer": (
        {"check": refuses("m.role == 'assistant' and not m.content and not m.tool_calls")},
        [user("A"), assistant(""), user("B")],
        "user:A;user:B;",
    ),
    "shows the system message only if a user speaks last": (
        {"check": skips("m.role == 'system' and messages[-1].role != 'user'")},
        [system("A"), *LOOP],
        f"user:A\n\nOslo?;assistant:{CALL};tool:4 C;",
    ),
    "needs roles to alternate": (
        {"check": refuses(ALTERNATES)},
        [assistant("Hi"), user("A"), user("B")],
        "user:Go on.;assistant:Hi;user:A\n\nB;",
    ),
    "reads only content parts": ({"content": "{{ m.content[0].text }}"}, [user("Q")], "user:Q;"),
    "loops over absent tools": (
        {"head": "{% for t in tools %}{{ t }}{% endfor %}"},
        [user("Q")],
        "user:Q;",
    ),
    "raises on parallel calls": (
        {"check": refuses("m.tool_calls | length > 1")},
        TWO,
        f"user:Q;assistant:{CALL};tool:1;assistant:clock{{}};tool:2;",
    ),
    "shows only the first call": (
        {"calls": PARTS["calls"].replace("m.tool_calls", "(m.tool_calls or [])[:1]")},
        TWO,
        f"user:Q;assistant:{CALL};tool:1;assistant:clock{{}};tool:2;",
    ),
    "needs arguments to be an object": (
        {
            "calls": "{% for c in m.tool_calls %}"
            "{{ c.function.arguments.copy() | tojson }}{% endfor %}"
        },
        [user("Q"), assistant("", call(arguments="[1")), result("No")],
        'user:Q;assistant:{"_raw": "[1"};tool:No;',
    ),
    "needs arguments as text, and null content": (
        {
            "calls": "{% for c in m.tool_calls if m.content is none %}"
            "{{ c.function.name + c.function.arguments }}{% endfor %}"
        },
        LOOP,
        f"user:Oslo?;assistant:{CALL};tool:4 C;",
    ),
    "needs ids of nine characters": (
        {"check": refuses("m.tool_calls and m.tool_calls[0].id | length != 9")},
        LOOP,
        f"user:Oslo?;assistant:{CALL};tool:4 C;",
    ),
    "drops the text beside a call": (
        {"content": "{{ m.content if not m.tool_calls }}"},
        [user("Q"), assistant("Wait.", call(), reasoning="Hm."), result("1")],
        f"user:Q;assistant:Wait.;assistant:(Hm.){CALL};tool:1;",
    ),
    "writes a call's text after its results": (
        {
            "content": "{{ m.content if not m.tool_calls }}"
            "{{ loop.previtem.content if m.role == 'tool' }}"
        },
        [user("Q"), assistant("Wait.", call()), result("1")],
        f"user:Q;assistant:(Wait.){CALL};tool:1;",
    ),
    "knows neither calls nor results": (
        {"calls": "", "check": skips("m.role == 'tool'")},
        LOOP,
        'user:Oslo?;assistant:{"name": "weather", "arguments": {"city": "Oslo"}};'
        "user:Result of weather:\n4 C;",
    ),
    "raises on a result without its call": (
        {"check": refuses("m.role == 'tool' and not loop.previtem.tool_calls")},
        [user("Q"), result("1")],
        "user:Q;user:Result of weather:\n1;",
    ),
    "raises on a result that comes first": (
        {"check": refuses("m.role == 'tool' and loop.first")},
        [result("1", name=""), user("Q")],
        "user:Result of an earlier call:\n1;user:Q;",
    ),
    "closes a result only after its call": (
        {"content": PARTS["content"] + "{{ '.' if loop.previtem and loop.previtem.tool_calls }}"},
        [user("Q"), result("1", name="")],
        "user:Q;user:Result of an earlier call:\n1;",
    ),
    "shows a result without its call, but not its name": (
        {},
        [result("1", name=""), result("2")],
        "tool:1;user:Result of weather:\n2;",
    ),
    "shows no names": (
        {},
        [user("Q", "Ann"), named(assistant("R"), "Bot"), named(system("S"), "Rules")],
        "user:Ann: Q;assistant:Bot: R;system:Rules: S;",
    ),
    "shows only a user's name": (
        {"reasoning": "{{ m.name if m.role == 'user' }}"},
        [user("Q", "Ann"), named(assistant("R"), "Bot"), user("S")],
        "user:AnnQ;assistant:Bot: R;user:S;",
    ),
    "calls reasoning `thinking`": (
        {"reasoning": "{{ m.thinking }}"},
        REASONED,
        f"user:Oslo?;assistant:Hm.{CALL};tool:4 C;",
    ),
    "takes reasoning as a content part": (
        {
            "reasoning": "",
            "content": "{{ m.content if m.content is string else m.content[0].thinking }}",
        },
        REASONED,
        f"user:Oslo?;assistant:Hm.{CALL};tool:4 C;",
    ),
    "takes reasoning inline": (
        {"reasoning": ""},
        REASONED,
        f"user:Oslo?;assistant:<think>\nHm.\n</think>\n\n{CALL};tool:4 C;",
    ),
    "strips inline reasoning": (
        {"reasoning": "", "content": "{{ m.content.split('</think>')[-1] }}"},
        REASONED,
        f"user:Oslo?;assistant:Hm.{CALL};tool:4 C;",
    ),
    "writes an empty reasoning block itself": (
        {"reasoning": "{{ '<think></think>' if m.role == 'assistant' }}"},
        REASONED,
        f"user:Oslo?;assistant:<think>\nHm.\n</think>\n\n{CALL};tool:4 C;",
    ),
    "writes a reasoning block of its own": (
        {"reasoning": "{{ '<think>None.</think>' if m.role == 'assistant' }}"},
        REASONED,
        f"user:Oslo?;assistant:<think>None.</think>Hm.{CALL};tool:4 C;",
    ),
    "needs a reasoning field": (
        {"check": refuses("m.role == 'assistant' and m.reasoning_content is undefined")},
        LOOP,
        f"user:Oslo?;assistant:{CALL};tool:4 C;",
    ),
    "would take a system message for the end of the loop": (
        {
            "check": refuses(LATE),
            "reasoning": "{{ m.reasoning_content if " + AFTER_LAST_USER + " }}",
        },
        [*REASONED, system("Hurry.")],
        f"user:Oslo?;assistant:Hm.{CALL};tool:4 C\n\nHurry.;",
    ),
}


@pytest.mark.parametrize("quirk", QUIRKS)
def test_a_conversation_is_fitted_to_a_template_that(quirk):
    changed, messages, text = QUIRKS[quirk]
    assert render(template(**changed), messages) == text


def test_tools_are_described_with_the_templates_own_form_of_call():
    text = render(template(head=""), [system("A"), user("Q")], tools=[tool()])
    assert text.startswith('system:A\n\nYou can call these functions:\n\n{"name": "weather"')
    assert text.endswith('To call one, reply with only:\nFUNCTION{"PARAMETER": "VALUE"};user:Q;')


FLAT = (
    "{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
    "{% for k, v in t.function.parameters.properties.items() %}[{{ k + ':' + v.type }}]{% endfor %}"
    "{% endfor %}"
)


def test_a_bare_tool_gets_what_the_template_takes_for_granted():
    tools = [tool("ping", "", None), tool("echo", "", {"properties": {"a": {}}})]
    assert render(template(head=FLAT), [user("Q")], tools=tools) == "pingecho[a:string]user:Q;"


def test_a_schema_too_rich_for_the_template_goes_into_the_description():
    schema = {
        "properties": {"to": {"$ref": "#/$defs/P"}, "n": {"type": ["integer", "null"]}},
        "$defs": {"P": {"properties": {"postcode": {"type": "string"}}}},
    }
    text = render(template(head=FLAT), [user("Q")], tools=[tool(parameters=schema)])
    assert "postcode" in text and "[to:object][n:integer]" in text


# As Gemma 4's: it takes some names for keywords, and shows the values of strings alone.
SELECTIVE = (
    "{% macro show(schema) %}{% for k, v in schema.properties | items"
    " if k not in ['type', 'description'] %}"
    "[{{ k }}{{ '!' if k in schema.required }}:{{ v.type }}"
    "{{ ' ' ~ v.description if v.description }}{{ v.enum if v.type == 'string' }}"
    "{{ show(v) }}{{ show(v['items']) if v.type == 'array' }}]{% endfor %}{% endmacro %}"
    "{% for t in tools or [] %}{{ t.function.description }}{{ show(t.function.parameters) }}"
    "{% endfor %}"
)


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"description": {"description": "Why."}}, "[description!:string Why.]"),
        ({"a": {"items": {"properties": {"type": {}}}}}, "[a!:array[type:string]]"),
        ({"a": {"enum": ["x"]}}, "[a!:string['x']]"),
        ({"a": {"enum": [1, 2], "description": "N."}}, "[a!:integer N. Allowed values: 1, 2.]"),
        ({"a": {"const": "x"}}, '[a!:string Allowed values: "x".]'),
        ({"a": {"anyOf": [{"const": True}, {"type": "null"}]}}, "boolean Allowed values: true.]"),
        ({"a": {"required": True, "properties": {"b": {}}}}, "[a!:object[b:string]]"),
    ],
)
def test_a_template_that_skips_parts_of_a_schema_is_made_to_show_them(fields, shown):
    offered = tool(parameters={"properties": fields, "required": list(fields)})
    assert render(template(head=SELECTIVE), [user("Q")], tools=[offered]).endswith(
        f"{shown}user:Q;"
    )


def test_an_object_gets_a_type_for_its_values_if_the_template_needs_one():
    head = FLAT.replace("v.type", "(v.additionalProperties.type if v.type == 'object' else '')")
    offered = tool(parameters={"properties": {"a": {"type": "object"}}})
    assert "[a:string]" in render(template(head=head), [user("Q")], tools=[offered])


def render_calls(source, call_format):
    return renderer_for(source, call_format=call_format).render(chat(*LOOP)).text


def test_a_template_without_calls_gets_the_models_own_form_of_them():
    assert render_calls(template(calls=""), "lfm2") == (
        'user:Oslo?;assistant:<|tool_call_start|>[weather(city="Oslo")]<|tool_call_end|>;tool:4 C;'
    )


def test_a_result_keeps_the_form_that_the_model_was_trained_on():
    """SmolLM3's template writes it as a user's turn, with no label."""
    source = template(calls="").replace("m.role", "m.role | replace('tool', 'user')")
    assert render_calls(source, "hermes").endswith("</tool_call>;user:4 C;")


def test_kimi_k2_gets_ids_of_its_own_form():
    source = template(reasoning="{{ m.tool_call_id }}{{ m.tool_calls[0].id if m.tool_calls }}")
    assert render_calls(source, "kimi-k2").count("functions.weather:0") == 2


def test_a_template_that_takes_tools_as_text_gets_them():
    text = render(template(head="{{ functions + datetime }}"), [user("Q")], tools=[tool()])
    assert text.startswith('[{"type": "function"') and text.count("The weather.") == 1

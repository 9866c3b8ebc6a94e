import json

import pytest

from tests.support.clients import PATH, function, user
from tests.support.fake_worker import call
from tutti_proto.generation_pb2 import TOOL_CHOICE_AUTO, TOOL_CHOICE_NONE, TOOL_CHOICE_REQUIRED

LARK = 'start: "*** Begin" LINE+'
PATCH = {
    "type": "custom",
    "name": "patch",
    "description": "Edit files.",
    "format": {"type": "grammar", "syntax": "lark", "definition": LARK},
}
CRM = {
    "type": "namespace",
    "name": "crm",
    "description": "Customers.",
    "tools": [function("find", description="Find one."), function("list"), PATCH],
}
SHOP = {"type": "namespace", "name": "mcp__shop__", "tools": [function("list")]}


def offered(api):
    return [tool.name for tool in api.request.tools]


def test_a_custom_tool_goes_round(api, stream):
    text = '*** Begin\n+"quoted" \\ é'
    api.will([call("patch", json.dumps({"input": text}))])
    [asked] = api.create(stream=stream, tools=[PATCH])["output"]
    assert (asked["type"], asked["name"], asked["input"]) == ("custom_tool_call", "patch", text)
    [tool] = api.request.tools
    assert LARK in json.loads(tool.parameters)["properties"]["input"]["description"]

    done = {"type": "custom_tool_call_output", "call_id": asked["call_id"], "output": "Done."}
    api.create([user("Edit."), asked, done], tools=[PATCH])
    assert json.loads(api.request.chat.messages[1].calls[0].arguments) == {"input": text}
    assert api.messages()[2] == ("tool", "patch", "Done.")


@pytest.mark.parametrize(
    ("written", "text"),
    [
        ('{"patch": "a"}', "a"),
        ('{"why": "b", "input": "a"}', "a"),
        ('"a"', "a"),
        ("*** Begin {", "*** Begin {"),
        ('{"a": 1, "b": 2}', '{"a": 1, "b": 2}'),
        ("42", "42"),
    ],
)
def test_a_custom_tools_text_however_the_model_wraps_it(api, written, text):
    api.will([call("patch", written)])
    assert api.create(tools=[PATCH])["output"][0]["input"] == text


@pytest.mark.parametrize(
    ("written", "kind", "namespace", "name"),
    [
        ("crm__find", "function_call", "crm", "find"),
        ("crm.list", "function_call", "crm", "list"),
        ("find", "function_call", "crm", "find"),
        ("mcp__shop__list", "function_call", "mcp__shop__", "list"),
        ("crm__patch", "custom_tool_call", "crm", "patch"),
        ("list", "function_call", None, "list"),  # which could be either
        ("invented", "function_call", None, "invented"),
    ],
)
def test_a_namespaced_call(api, written, kind, namespace, name):
    api.will([call(written, '{"input": "x"}')])
    [asked] = api.create(stream=True, tools=[CRM, SHOP])["output"]
    assert (asked["type"], asked.get("namespace"), asked["name"]) == (kind, namespace, name)


def test_a_namespace_is_offered_and_replayed_under_the_same_names(api):
    past = {"type": "function_call", "call_id": "a", "namespace": "crm", "name": "find"}
    done = {"type": "function_call_output", "call_id": "a", "output": "Ada"}
    api.create([user("Who?"), past, done], tools=[CRM, SHOP])
    assert offered(api) == ["crm__find", "crm__list", "crm__patch", "mcp__shop__list"]
    assert api.request.tools[0].description == "Customers.\n\nFind one."
    assert api.messages()[1:] == [("assistant", "crm__find({})"), ("tool", "crm__find", "Ada")]


def test_a_clients_tool_search_adds_what_it_finds(api, stream):
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    api.will([call("tool_search", '{"query": "shop"}')], [call("mcp__shop__list", "{}")])
    first = api.create(stream=stream, tools=[search])
    [asked] = first["output"]
    assert (asked["type"], asked["arguments"]) == ("tool_search_call", {"query": "shop"})

    found = {"type": "tool_search_output", "call_id": asked["call_id"], "tools": [SHOP]}
    second = api.create([found], stream, tools=[search], previous_response_id=first["id"])
    assert offered(api) == ["tool_search", "mcp__shop__list"]
    assert "mcp__shop__list" in api.request.chat.messages[-1].content
    assert second["output"][0]["namespace"] == "mcp__shop__"


EVERY = ["f", "patch", "crm__find", "crm__list", "crm__patch"]
SOME = [function("f"), {"type": "namespace", "name": "crm"}]


@pytest.mark.parametrize(
    ("choice", "mode", "forced", "tools"),
    [
        ("none", TOOL_CHOICE_NONE, "", EVERY),
        ("required", TOOL_CHOICE_REQUIRED, "", EVERY),
        (function("f"), TOOL_CHOICE_REQUIRED, "f", EVERY),
        (function("find"), TOOL_CHOICE_REQUIRED, "crm__find", EVERY),
        (function("list", namespace="crm"), TOOL_CHOICE_REQUIRED, "crm__list", EVERY),
        ({"type": "custom", "name": "patch"}, TOOL_CHOICE_REQUIRED, "patch", EVERY),
        (SOME[1], TOOL_CHOICE_REQUIRED, "", EVERY[2:]),
        ({"type": "allowed_tools", "tools": SOME}, TOOL_CHOICE_AUTO, "", ["f", *EVERY[2:]]),
    ],
)
def test_tool_choice(api, choice, mode, forced, tools):
    api.create(tools=[function("f"), PATCH, CRM], tool_choice=choice)
    assert (api.request.tool_choice, api.request.tool_name, offered(api)) == (mode, forced, tools)


def test_a_call_outside_allowed_tools_is_dropped(api, stream):
    api.will([call("patch", '{"input": "x"}'), call("f", "{}")])
    choice = {"type": "allowed_tools", "tools": [function("f")]}
    response = api.create(stream=stream, tools=[function("f"), PATCH], tool_choice=choice)
    assert [item["name"] for item in response["output"]] == ["f"]
    assert response["warnings"] == ["tool_choice: a call to 'patch' was dropped, as not allowed."]


HOSTED = ("file_search", "code_interpreter", "mcp", "image_generation", "tool_search", "computer")


@pytest.mark.parametrize("kind", HOSTED)
def test_a_hosted_tool_is_left_out_unless_it_is_forced(api, refusal, kind):
    tools = [function("f"), {"type": kind}]
    response = api.create(tools=tools)
    assert offered(api) == ["f"]
    assert response["warnings"] == [f"tools[1]: {kind} was left out, because Tutti cannot run it."]
    assert response["tutti"]["warnings"] == response["warnings"]
    message = refusal(PATH, input="Hello", tools=tools, tool_choice={"type": kind})
    assert f"tool_choice.type: the hosted tool {kind!r}" in message


@pytest.mark.parametrize("kind", ["web_search", "web_search_preview", "web_search_2025_08_26"])
def test_search_without_its_flag_is_left_out_unless_it_is_forced(api, refusal, kind):
    search = {"type": kind}
    allowed = {"type": "allowed_tools", "tools": [search]}
    for choice in ("auto", allowed):
        [warning] = api.create(tools=[search], tool_choice=choice)["tutti"]["warnings"]
        assert ("--hosted-search" in warning, offered(api)) == (True, [])
    for choice in (search, "required", allowed | {"mode": "required"}):
        assert "--hosted-search" in refusal(PATH, input="Hello", tools=[search], tool_choice=choice)


def test_a_function_without_strict_is_enforced_if_possible(api):
    schema = {"parameters": {"type": "object"}}
    flags = {"a": {}, "b": {"strict": True}, "c": {"strict": False}}
    api.create(tools=[*(function(name, **schema, **flag) for name, flag in flags.items()), PATCH])
    assert [tool.name for tool in api.request.tools if tool.strict] == ["b"]
    assert [tool.name for tool in api.request.tools if tool.strict_if_possible] == ["a"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"tools": [{"type": "funtcion"}]}, "tools[0].type: the hosted tool 'funtcion'"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0].name: this field"),
        ({"tools": [CRM | {"tools": [CRM]}]}, "tools[0].tools[0].type"),
        ({"tools": [CRM, function("crm__find")]}, "two tools are named 'crm__find'"),
        ({"tools": [PATCH | {"format": {"type": "grammar"}}]}, "tools[0].format.definition"),
        ({"tools": [PATCH], "tool_choice": function("g")}, "'g' is not among the tools (patch)"),
        ({"tools": [PATCH], "tool_choice": {"type": "web_search"}}, "tool_choice: no tool on"),
        ({"tool_choice": "required"}, "the request offers no tools"),
    ],
)
def test_refusals(refusal, body, words):
    assert words in refusal(PATH, input="Hello", **body)

import pytest

from parsers import Format, TextParser


def typed_arguments(values, parameters):
    parser = TextParser(Format(calls="glm"), {"f": parameters})
    pairs = (f"<arg_key>{key}</arg_key><arg_value>{raw}</arg_value>" for key, raw in values.items())
    [call] = parser.feed(f"<tool_call>f{''.join(pairs)}</tool_call>")
    return call.arguments


DEFINITIONS = {
    "text": {"type": "string"},
    "either": {"anyOf": [{"type": "integer"}, {"type": "string"}]},
    "a/b": {"type": "string"},
    "loop": {"$ref": "#/$defs/loop"},
}


@pytest.mark.parametrize(
    ("schema", "raw", "written"),
    [
        ({"type": "string"}, "true", '"true"'),
        ({"type": "string"}, '{"a": 1}', r'"{\"a\": 1}"'),
        ({"type": "string"}, '"a"', r'"\"a\""'),
        ({"type": "string"}, " é ", '" é "'),
        ({"type": "integer"}, " -12 ", "-12"),
        ({"type": "integer"}, "9" * 5000, "9" * 5000),
        ({"type": "integer"}, "007", '"007"'),
        ({"type": "integer"}, "", '""'),
        ({"type": "number"}, "1.50", "1.50"),
        ({"type": "number"}, "NaN", '"NaN"'),
        ({"type": "boolean"}, "False", "false"),
        ({"type": "array"}, "[1,", '"[1,"'),
        ({"type": ["string", "null"]}, "None", "null"),
        ({"type": ["string", "null"]}, "5", '"5"'),
        ({"type": ["string", "number"]}, "5", "5"),
        ({"type": ["string", "integer"]}, "5.5", '"5.5"'),
        ({"type": "string", "nullable": True}, "null", "null"),
        ({"anyOf": [{"type": "string"}, {"type": "object"}]}, "{}", "{}"),
        ({"enum": ["1", "None", None]}, "None", '"None"'),
        ({"enum": [1, "a"]}, "1", "1"),
        ({"const": "1"}, "1", '"1"'),
        ({"allOf": [{"$ref": "#/$defs/text"}]}, "1", '"1"'),
        ({"$ref": "#/$defs/a~1b"}, "1", '"1"'),
        ({"$ref": "#/$defs/either/anyOf/1"}, "1", '"1"'),
        ({"$ref": "#/$defs/loop"}, "1", "1"),
        ({"$ref": "other.json"}, "1", "1"),
        ({}, "[1]", "[1]"),
        ({}, "True", '"True"'),
        (True, "words", '"words"'),
        ({"type": [{}], "enum": 3, "anyOf": "x", "$ref": 1}, "1", "1"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_raw_value_takes_its_type_from_the_schema(schema, raw, written):
    parameters = {"properties": {"a": schema}, "$defs": DEFINITIONS}
    assert typed_arguments({"a": raw}, parameters) == f'{{"a": {written}}}'


@pytest.mark.parametrize(
    "parameters",
    [
        {"additionalProperties": {"type": "string"}},
        {"oneOf": [{"properties": {"b": {}}}, {"properties": {"a": {"type": "string"}}}]},
        {"$ref": "#/$defs/all", "$defs": {"all": {"properties": {"a": {"type": "string"}}}}},
    ],
)
def test_a_property_is_found_wherever_it_is_declared(parameters):
    assert typed_arguments({"a": "1"}, parameters) == '{"a": "1"}'


@pytest.mark.parametrize("parameters", [None, [], "x", {"properties": 3}])
def test_a_tool_needs_no_schema(parameters):
    assert typed_arguments({"a": "1", 'b"': "x"}, parameters) == r'{"a": 1, "b\"": "x"}'

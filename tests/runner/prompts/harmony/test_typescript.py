from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.models.template.chat_template import SchemaSupport, TemplateCapabilities
from runner.prompts.conversation import Tool
from runner.prompts.harmony.typescript import TypeScript
from runner.prompts.template.tools import disguise_keywords, fit_tool
from tests.support.prompts import wide_limits

TEXT, NUMBER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}


def record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields)}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def declare(schema):
    return TypeScript(wide_limits()).namespace("functions", [Tool("f", "", schema)])


@pytest.mark.parametrize(
    ("schema", "written"),
    [
        ({"type": ["string", "null"]}, "a: string | null,"),
        ({"type": ["integer", "number"]}, "a: number,"),
        ({"anyOf": [TEXT, NULL], "default": None}, "a: string | null, // default: null"),
        ({"type": "array", "items": {"anyOf": [TEXT, NUMBER]}}, "a: (string | number)[],"),
        ({"type": "array"}, "a: Array<any>,"),
        ({"prefixItems": [TEXT, NUMBER]}, "a: [string, number],"),
        ({"enum": ["x", 1, None], "default": "x"}, 'a: "x" | 1 | null, // default: x'),
        ({"const": 'é"'}, 'a: "é\\"",'),
        ({"oneOf": [TEXT, NUMBER]}, "a:\n | string\n | number\n,"),
        (TEXT | {"description": "One.\nTwo."}, "// One.\n// Two.\na: string,"),
        ({"type": "object", "additionalProperties": NUMBER}, "[key: string]: number,"),
        ({"allOf": [record(x=TEXT), record(y=TEXT)]}, "a: {\n    x: string,\n    y: string,\n"),
        (ref("Place"), "a: {\n    zip: string,\n    },"),
        ({"anyOf": [ref("Place"), NULL]}, "zip: string,\n    } | null,"),
        ({"$ref": "#/$defs/a~1b%20c/anyOf/1"}, "a: number,"),
        ({"$ref": "https://example.com/Far"}, "a: Far,"),
        (True, "a: any,"),
    ],
)
def test_a_field(schema, written):
    definitions = {"Place": record(zip=TEXT), "a/b c": {"anyOf": [TEXT, NUMBER]}}
    assert written in declare(record(a=schema) | {"$defs": definitions})


@pytest.mark.parametrize("schema", [None, {}, {"type": "object"}, record()])
def test_a_function_without_parameters(schema):
    assert "type f = () => any;" in declare(schema)


def test_a_recursive_type_is_declared_by_name():
    node = record(children={"type": "array", "items": ref("Node")})
    text = declare(ref("Node") | {"$defs": {"Node": node}})
    assert "type Node = {\nchildren: Node[],\n};\n\ntype f = (_: {\nchildren: Node[],\n})" in text


def test_types_that_all_refer_to_each_other_stay_short():
    names = [f"T{i}" for i in range(12)]
    definitions = {name: record(**{other: ref(other) for other in names}) for name in names}
    text = declare(record(a=ref("T0")) | {"$defs": definitions})
    assert all(f"type {name} = " in text for name in names) and len(text) < 20_000


def test_references_that_double_at_each_level_stay_short():
    definitions = {f"T{i}": record(a=ref(f"T{i + 1}"), b=ref(f"T{i + 1}")) for i in range(40)}
    text = declare(ref("T0") | {"$defs": definitions | {"T40": record(leaf=TEXT)}})
    assert "leaf: string" in text and len(text) < 200_000


KEYWORDS = ["type", "properties", "items", "prefixItems", "required", "enum", "const", "default"]
KEYWORDS += ["anyOf", "oneOf", "allOf", "$ref", "$defs", "description", "additionalProperties"]
WORDS = ["object", "array", "string", "null", "#", "#/properties", "#/$defs/items", "#/anyOf/0"]
NONSENSE = st.recursive(
    st.sampled_from([*WORDS, None, True, 3]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYWORDS), inner),
    max_leaves=15,
)


@given(st.dictionaries(st.sampled_from(KEYWORDS), NONSENSE))
def test_any_schema_can_be_written(schema):
    for whole in (schema, record(a=schema)):
        assert "type f = " in declare(whole)
        strict = TemplateCapabilities(schemas=SchemaSupport.FLAT, minimal_tools=False)
        strict = replace(strict, string_enums=False, other_enums=False, untyped_values=False)
        fitted = fit_tool(Tool("f", "", whole), strict, wide_limits()).parameters
        assert isinstance(disguise_keywords(fitted)["type"], str)

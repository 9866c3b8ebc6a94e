import json

import jsonschema
import pytest

from runner.errors import InvalidRequest
from runner.generation.grammar import sandbox
from runner.generation.grammar.constraints import read_constraints
from runner.generation.grammar.schemas import MAX_CHARACTERS
from runner.generation.grammar.structure import MAX_DEPTH, MAX_FIXED_TEXT, MAX_REFERENCE_DEPTH
from tests.support.generation import chat, closed, fake_model, play, tool
from tests.support.schemas import SCHEMAS
from tutti_proto import generation_pb2 as pb

TEXT = {"type": "string", "maxLength": 12}
TOLERATED = {
    "set": {"type": "array", "items": {"type": "integer"}, "maxItems": 1, "uniqueItems": True},
    "format": TEXT | {"format": "password"},
    "lookahead beside a format": TEXT | {"format": "email", "pattern": r"^(?!\.)[^@]+@.+$"},
    "decimal": {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"},
    "optional": {"anyOf": [{"not": {}}, TEXT]},
    "float64": {"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.79e308},
    "uint64": {"type": "integer", "minimum": 0, "maximum": 2**64 - 1},
    "record": {"type": "object", "propertyNames": {"type": "string"}, "maxProperties": 0},
    "huge limits": {"type": "array", "maxItems": 2**31, "items": {"const": 1}},
    "keywords as names": closed(**{"not": {"const": {"format": "x"}}, "pattern": TEXT}),
    "definitions elsewhere": {
        "$id": "urn:example",
        "$ref": "#/components/name",
        "components": {"name": TEXT | {"format": "password"}},
    },
    "draft 4": {
        "$schema": "http://json-schema.org/draft-04/schema#",
        "type": "integer",
        "minimum": 0,
        "exclusiveMinimum": True,
        "maximum": 1,
    },
    "options of ours": closed() | {"x-guidance": {"whitespace_pattern": " {900}"}},
}


def nested(depth):
    return closed(inner=nested(depth - 1)) if depth > 1 else {"type": "null"}


@pytest.mark.parametrize("name", [*SCHEMAS, *TOLERATED, "deep"])
def test_random_choices_within_the_masks_validate(name):
    schema = (SCHEMAS | TOLERATED | {"deep": nested(MAX_DEPTH)})[name]
    for seed in range(2):
        answer = play(fake_model(), "", schema=schema, seed=seed)
        jsonschema.validate(json.loads(answer.content), schema)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"$ref": "#/$defs/Missing"}, "`$ref` at #/properties/a points to #/$defs/Missing"),
        ({"$ref": "other.json"}, "`$ref` at #/properties/a points outside"),
        ({"not": {"type": "null"}}, "`not` at #/properties/a"),
        ({"if": {"type": "null"}, "then": False}, "`if` at"),
        ({"type": "text"}, '`type` at #/properties/a has the value "text"'),
        ({"type": "string", "pattern": "(["}, "`pattern` at"),
        ({"type": "string", "pattern": "^(?=.*x).+$"}, "`pattern` at"),
        ({"type": "string", "minLength": "3"}, "`minLength` at"),
        ({"type": "object", "required": "a"}, "`required` at"),
        ({"type": "object", "properties": []}, "`properties` at"),
        ({"type": "integer", "minimum": 5, "maximum": 1}, "minimum"),
        ({"type": "object", "required": {"ka": "é" * 200}}, "`required` at"),
        ({"enum": []}, "`enum` at"),
        ({"$ref": "#/properties/a"}, "`$ref`"),
        ({"$ref": "#"}, "`$ref`"),
        ({"type": "string", "pattern": "^(a{9999}){9999}$"}, "`pattern` at"),
        ({"type": "array", "minItems": 10**9}, "`minItems` at"),
        ({"properties": dict.fromkeys(map(str, range(2000)), True)}, "2000 keys > 1000"),
        ({"type": "array", "minItems": 999, "items": {"const": "x" * 99}}, f"> {MAX_FIXED_TEXT}"),
        (nested(MAX_DEPTH), f"maximum depth of {MAX_DEPTH}"),
        ({"description": "x" * MAX_CHARACTERS}, f"> {MAX_CHARACTERS} maximum"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field_and_the_keyword(schema, words):
    schema = closed(a=schema)
    for field, request in (
        ("response_format", chat("", schema=schema)),
        ("tools", chat("", tools=[tool("f", schema, strict=True)])),
    ):
        with pytest.raises(InvalidRequest) as refusal:
            read_constraints(request)
        assert refusal.value.field == field
        assert field in str(refusal.value)
        assert words in str(refusal.value)


@pytest.mark.parametrize(
    "link", [dict, lambda ref: {"allOf": [ref], "minimum": 0}, lambda ref: {"items": ref}]
)
def test_a_chain_of_references_cannot_overflow_the_stack(link):
    def chain(length):
        links = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
        return chat("", schema={"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {}}})

    assert read_constraints(chain(MAX_REFERENCE_DEPTH // 2 - 1))[0].constrains_answer
    with pytest.raises(InvalidRequest, match="fewer definitions"):
        read_constraints(chain(4000))


def test_only_a_strict_tool_needs_a_schema_that_can_be_enforced_in_full():
    tools = [tool("f", closed(a={"type": "string", "not": {"const": ""}, "pattern": "(?!x)"}))]
    assert not read_constraints(chat("", tools=tools))[0].constrains_calls
    forced, _ = read_constraints(chat("", tools=tools, tool_choice=pb.TOOL_CHOICE_REQUIRED))
    assert forced.functions["f"].schema == closed(a={"type": "string"})


def test_arguments_must_be_an_object():
    with pytest.raises(InvalidRequest, match="'f' in tools must have the `type`"):
        read_constraints(chat("", tools=[tool("f", TEXT, strict=True)]))


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("not", TEXT | {"not": {"const": ""}}),
        ("dependencies", closed(b=TEXT) | {"dependencies": {"b": ["c"]}}),
        ("pattern", TEXT | {"pattern": "^(?=.*x).+$"}),
        ("pattern", TEXT | {"pattern": r"^(a)\1$"}),
        ("pattern", TEXT | {"pattern": "a^b|c"}),
        ("$ref", TEXT | {"$ref": "other.json"}),
        ("minProperties", closed(b=TEXT, c=TEXT, d=TEXT) | {"required": [], "minProperties": 2}),
        ("patternProperties", closed() | {"patternProperties": {"^a": TEXT, "b$": TEXT}}),
    ],
)
def test_a_schema_that_is_not_strict_loses_what_cannot_be_enforced(keyword, schema):
    schema = closed(a=schema, kept={"const": 7})
    with pytest.raises(InvalidRequest):
        read_constraints(chat("", schema=schema))
    _, [warning] = read_constraints(chat("", schema=schema, lenient_schema=True))
    assert f"response_format has `{keyword}` at #/properties/a," in warning
    answer = play(fake_model(), "", schema=schema, lenient_schema=True)
    assert answer.seen["content_json"]["kept"] == 7


@pytest.mark.parametrize(
    "broken", [{"$ref": "#/$defs/Missing"}, {"pattern": "(["}, {"minProperties": "3"}]
)
def test_a_broken_schema_is_refused_even_if_it_is_not_strict(broken):
    with pytest.raises(InvalidRequest, match="response_format"):
        read_constraints(chat("", schema=closed(a=broken), lenient_schema=True))


def test_what_is_only_tolerated_gets_a_warning():
    def warnings(schema):
        return " ".join(read_constraints(chat("", schema=schema))[1])

    assert "`uniqueItems` at #," in warnings(TOLERATED["set"])
    assert "`format` at #," in warnings(TOLERATED["format"])
    assert not warnings(closed(a=TOLERATED["record"], b={"type": "integer", "format": "int32"}))


def test_a_panic_prints_none_of_the_request(capfd):
    sandbox._POOL.close()  # so that the next child would inherit the captured stderr
    for start in ("private", "private!"):  # one of the two is cut in the middle of a character
        with pytest.raises(InvalidRequest, match="`minLength` at"):
            read_constraints(chat("", schema={"minLength": start + "é" * 100}))
    assert capfd.readouterr() == ("", "")


def test_references_cannot_multiply_a_constant():
    twice = {
        f"d{n}": closed(**{key: {"$ref": f"#/$defs/d{n + 1}"} for key in "ab"}) for n in range(9)
    }
    schema = {"$ref": "#/$defs/d0", "$defs": twice | {"d9": {"const": "x" * 999}}}
    with pytest.raises(InvalidRequest, match="prescribes too much"):
        read_constraints(chat("", schema=schema))

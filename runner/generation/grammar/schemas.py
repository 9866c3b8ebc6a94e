"""Reads a client's JSON Schema into one that compiles, or says what is wrong with it."""

import json
from functools import lru_cache
from itertools import islice

from llguidance import LLMatcher

from runner.generation.grammar.compiler import LIMITS
from runner.generation.grammar.keywords import UNENFORCEABLE, children, relax
from runner.generation.grammar.structure import SchemaError, check_recursion, too_deep, walk
from runner.prompts.grammar.lark import Lark, Schema

MAX_CHARACTERS = 256 * 1024
_MAX_DIAGNOSED = 500  # subschemas compiled alone to find an error, so that a refusal is quick
_UNSATISFIABLE = "Unsatisfiable"
_NOT_ALONE = ("$ref", "$defs", "definitions", "title", "description")
_CLOSERS = (("additionalProperties", False), ("items", False))  # only mean something beside others


@lru_cache(256)
def read_schema(text: str, *, arguments: bool = False, lenient: bool = False) -> Schema:
    """The result is shared, and must not be changed. `arguments` must be an object."""
    schema = _parse(text)
    if arguments:
        types = schema.get("type", "object")
        if "object" not in (types if isinstance(types, list) else [types]):
            raise SchemaError('must have the `type` "object", as arguments are named.')
        schema["type"] = "object"
    for path, part in walk(schema):
        relax(part, schema, lenient=lenient)
        if keyword := next((key for key in part if key in UNENFORCEABLE), None):
            raise SchemaError.at(
                keyword, path, "cannot be enforced while text is generated. Remove it"
            )
    if error := _compile_error(schema):
        raise _diagnosis(schema, error)
    check_recursion(schema)
    return schema


def _parse(text: str) -> Schema:
    if len(text) > MAX_CHARACTERS:
        raise SchemaError(f"is too large: {len(text)} characters > {MAX_CHARACTERS} maximum.")
    try:
        schema = json.loads(text)
    except RecursionError:
        raise too_deep("#") from None
    except ValueError as error:
        raise SchemaError(f"is not JSON: {error}.") from None
    if schema is not True and not isinstance(schema, dict):
        raise SchemaError("must be a JSON object.")
    return {} if schema is True else schema


def _compile_error(schema: Schema) -> str:
    lark = Lark({})
    source = lark.source(lark.free_json(schema))
    try:
        error = LLMatcher.validate_grammar(source, limits=LIMITS)
    except BaseException as panic:  # as when it cuts a wrong value mid-character, to quote it
        if type(panic).__name__ != "PanicException":  # which cannot be imported
            raise
        error = "not what this keyword takes"
    return error.partition("\n")[0].rpartition("JSON schema: ")[2][:200].rstrip(".: ")


def _diagnosis(root: Schema, error: str) -> SchemaError:
    """llguidance does not say where an error is, nor always which keyword has it."""
    for path, schema in islice(walk(root), _MAX_DIAGNOSED):
        own = {
            keyword: value
            for keyword, value in schema.items()
            if keyword not in _NOT_ALONE and not any(children({keyword: value}))
            if (keyword, value) not in _CLOSERS
        }
        found = _compile_error(own)
        # A part that nothing satisfies is no error, unless the whole needs it.
        if not found or (_UNSATISFIABLE in found and _UNSATISFIABLE not in error):
            continue
        for keyword, value in own.items():
            if alone := _compile_error({keyword: value}):
                problem = f"has the value {json.dumps(value):.80} ({alone}). Change it"
                return SchemaError.at(keyword, path, problem)
        return SchemaError(f"cannot be compiled at {path:.120}: {found}. Change it.")
    return SchemaError(f"cannot be compiled: {error}. Simplify it.")

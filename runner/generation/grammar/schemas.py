"""Turns a client's JSON Schema into one that compiles, or says what is wrong with it.

Its functions run in the child process of `sandbox`.
"""

import json
import re
import sys
from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLParserLimits

from runner.errors import InvalidRequest
from runner.generation.grammar.gbnf import translate
from runner.generation.grammar.gbnf_parser import GbnfError, Tokens
from runner.generation.grammar.keywords import UNENFORCEABLE, children, relax
from runner.generation.grammar.structure import (
    MAX_REFERENCE_DEPTH,
    SchemaError,
    check_fixed_text,
    check_recursion,
    too_deep,
    walk,
)
from runner.prompts.grammar import Key, ReplyGrammar, Rule
from runner.prompts.grammar.lark import Lark, Schema, either

LIMITS = LLParserLimits(max_items_in_row=10_000, initial_lexer_fuel=4_000_000, verbose_errors=False)
MAX_CHARACTERS = 256 * 1024
_MAX_DIAGNOSED = 500  # subschemas compiled alone to find an error, so that a refusal is quick
_UNSATISFIABLE = "Unsatisfiable"
_NOT_ALONE = ("$ref", "$defs", "definitions", "title", "description")
_CLOSERS = (("additionalProperties", False), ("items", False))  # only mean something beside others
# llguidance enforces these only with some values, or only beside some other keywords.
_PARTLY_SUPPORTED = ("pattern", "patternProperties", "minProperties", "maxProperties", "multipleOf")


class SchemaText(NamedTuple):
    text: str
    arguments: bool  # it must describe an object
    lenient: bool  # drop what cannot be enforced, instead of refusing it


class CheckedSchema(NamedTuple):
    schema: Schema
    ignored: dict[str, str]  # each keyword that is not enforced, with its first path
    error: str  # completes a sentence that begins with the schema's name


def check_schemas(texts: list[SchemaText]) -> str:
    """A `CheckedSchema` for each, as JSON, which unlike MessagePack has integers of any size."""
    sys.setrecursionlimit(8 * MAX_REFERENCE_DEPTH)
    checked = []
    for text in texts:
        try:
            checked.append(_check(*text))
        except SchemaError as error:
            checked.append(CheckedSchema({}, {}, str(error)))
    return json.dumps(checked)


def check_gbnf(text: str, tokens: Tokens) -> str:
    """As JSON: the `Gbnf`, or else the end of a sentence on what is wrong with it."""
    try:
        return json.dumps(translate(text, tokens))
    except GbnfError as error:
        return json.dumps(str(error))
    except RecursionError:
        return json.dumps("nests its parentheses too deeply. Move the inner parts to rules.")


def grammar_error(grammar: ReplyGrammar) -> str:
    """Why a whole reply's grammar does not compile, or nothing."""
    try:
        return _source_error(numbered_source(grammar.lark, grammar.rules()))
    except (InvalidRequest, KeyError):
        return ""  # left to the worker: a refusal, or a family that was declared at run time


def numbered_source(lark: Lark, rules: Mapping[Key, Rule]) -> str:
    """One grammar for all of the rules, in which the prefix `N;` selects the Nth."""
    return lark.source(either(f'"{n};" {rule.body}' for n, rule in enumerate(rules.values())))


def _check(text: str, arguments: bool, lenient: bool) -> CheckedSchema:
    schema = _parse(text)
    if arguments:
        types = schema.get("type", "object")
        if "object" not in (types if isinstance(types, list) else [types]):
            raise SchemaError('must have the `type` "object", as arguments are named.')
        schema["type"] = "object"
    ignored: dict[str, str] = {}
    for path, part in walk(schema):
        for keyword in relax(part, schema, lenient=lenient):
            ignored.setdefault(keyword, path)
        if refused := next((key for key in part if key in UNENFORCEABLE), None):
            problem = "cannot be enforced while text is generated. Remove it"
            raise SchemaError.at(refused, path, problem)
    if (error := _schema_error(schema)) and lenient:
        for path, part in walk(schema):
            for keyword in _drop_unsupported(part):
                ignored.setdefault(keyword, path)
        error = _schema_error(schema)
    if error:
        raise _diagnosis(schema, error)
    check_recursion(schema)
    check_fixed_text(schema)
    return CheckedSchema(schema, ignored, "")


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


def _schema_error(schema: Schema) -> str:
    lark = Lark({})
    return _source_error(lark.source(lark.free_json(schema)))


def _source_error(source: str) -> str:
    try:
        error = LLMatcher.validate_grammar(source, limits=LIMITS)
    except BaseException as panic:  # as when it cuts a wrong value mid-character, to quote it
        if type(panic).__name__ != "PanicException":  # which cannot be imported
            raise
        error = "not what this keyword takes"
    return error.partition("\n")[0].rpartition("JSON schema: ")[2][:200].rstrip(".: ")


def _drop_unsupported(schema: Schema) -> list[str]:
    """Drop the valid keywords of one subschema that llguidance refuses, and return them."""
    keys = {
        keyword: _shallow(value)
        for keyword in ("properties", "required")
        if isinstance(value := schema.get(keyword), dict | list)
    }
    dropped = []
    for keyword in _PARTLY_SUPPORTED:
        if keyword in schema and _is_valid(keyword, schema[keyword]):
            error = _schema_error(keys | {keyword: _shallow(schema[keyword])})
            if error and _UNSATISFIABLE not in error:
                dropped.append(keyword)
                del schema[keyword]
    if "patternProperties" in dropped:
        schema.pop("additionalProperties", None)  # it would now apply to the matching keys
    return dropped


def _shallow(value: Any) -> Any:
    return dict.fromkeys(value, True) if isinstance(value, dict) else value


def _is_valid(keyword: str, value: Any) -> bool:
    if keyword != "pattern":
        return isinstance(value, dict if keyword == "patternProperties" else int | float)
    try:
        return bool(re.compile(value))
    except (re.error, TypeError, OverflowError):
        return False


def _diagnosis(root: Schema, error: str) -> SchemaError:
    """llguidance does not say where an error is, nor always which keyword has it."""
    for path, schema in islice(walk(root), _MAX_DIAGNOSED):
        own = {
            keyword: value
            for keyword, value in schema.items()
            if keyword not in _NOT_ALONE and not any(children({keyword: value}))
            if (keyword, value) not in _CLOSERS
        }
        found = _schema_error(own)
        # A part that nothing satisfies is no error, unless the whole needs it.
        if not found or (_UNSATISFIABLE in found and _UNSATISFIABLE not in error):
            continue
        for keyword, value in own.items():
            if alone := _schema_error({keyword: value}):
                problem = f"has the value {json.dumps(value):.80} ({alone}). Change it"
                return SchemaError.at(keyword, path, problem)
        return SchemaError(f"cannot be compiled at {path:.120}: {found}. Change it.")
    return SchemaError(f"cannot be compiled: {error}. Simplify it.")

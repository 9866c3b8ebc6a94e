"""Reads a client's JSON Schema into one that compiles, or says what is wrong with it."""

import json
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

from llguidance import LLMatcher

from runner.errors import InvalidRequest
from runner.generation.grammar.compiler import LIMITS
from runner.generation.grammar.keywords import UNENFORCEABLE, children, relax
from runner.prompts.framing.lark import Lark, Schema
from runner.prompts.framing.shapes import follow

MAX_CHARACTERS = 256 * 1024
MAX_DEPTH = 32
_MAX_SUSPECTS = 2000  # schemas that are tried alone to find a fault, so that a refusal is quick


class SchemaError(Exception):
    """The message completes a sentence that begins with the schema's name."""

    def refusal(self, subject: str, field: str) -> InvalidRequest:
        return InvalidRequest(f"{subject} {self}", field)


@lru_cache(256)
def read_schema(text: str, *, arguments: bool = False, lenient: bool = False) -> Schema:
    """The result is shared, and must not be changed. `arguments` must be an object."""
    schema = _parse(text)
    if arguments:
        types = schema.get("type", "object")
        if "object" not in (types if isinstance(types, list) else [types]):
            raise SchemaError('must have the `type` "object", as arguments are named.')
        schema["type"] = "object"
    for _, part in _walk(schema):
        relax(part, schema, lenient=lenient)
    if error := _compile_error(schema):
        raise SchemaError(_diagnosis(schema) or f"cannot be compiled: {error}. Simplify it.")
    return schema


def _parse(text: str) -> Schema:
    if len(text) > MAX_CHARACTERS:
        raise SchemaError(f"is too large: {len(text)} characters > {MAX_CHARACTERS} maximum.")
    try:
        schema = json.loads(text)
    except RecursionError:
        raise _too_deep("#") from None
    except ValueError as error:
        raise SchemaError(f"is not JSON: {error}.") from None
    if schema is not True and not isinstance(schema, dict):
        raise SchemaError("must be a JSON object.")
    return {} if schema is True else schema


def _walk(schema: Schema, path: str = "#", depth: int = 1) -> Iterator[tuple[str, Schema]]:
    if depth > MAX_DEPTH:
        raise _too_deep(path)
    yield path, schema
    for steps, child in children(schema):
        yield from _walk(child, f"{path}/{steps}", depth + 1)


def _too_deep(path: str) -> SchemaError:
    return SchemaError(
        f"is nested past the maximum depth of {MAX_DEPTH}, at {path:.120}. "
        "Move the inner parts to `$defs`."
    )


def _compile_error(schema: Schema) -> str:
    grammar = Lark({})
    error = LLMatcher.validate_grammar(grammar.source(grammar.free_json(schema)), limits=LIMITS)
    return error.partition("\n")[0].rpartition("): ")[2][:200].rstrip(".: ")


def _diagnosis(root: Schema) -> str:
    """llguidance does not say where a fault is, nor always which keyword has it."""
    for path, schema in islice(_walk(root), _MAX_SUSPECTS):
        for keyword, value in schema.items():
            if fault := _fault(root, keyword, value):
                return f"cannot be compiled: `{keyword}` at {path:.120} {fault}."
    return ""


def _fault(root: Schema, keyword: str, value: object) -> str:
    if keyword in UNENFORCEABLE:
        return "cannot be enforced while text is generated. Remove it"
    if keyword == "$ref":
        if not (isinstance(value, str) and value.startswith("#")):
            return "points outside the schema. Copy its target into `$defs`"
        try:
            follow(root, value)
        except (LookupError, TypeError, ValueError):
            return f"points to {value:.120}, which does not exist. Define it"
        return ""
    if keyword in ("title", "description") or any(children({keyword: value})):
        return ""
    error = _compile_error({keyword: value})
    return error and f"has the value {json.dumps(value):.80} ({error}). Change it"

"""Reads a request's tools, tool choice and response schema into constraints."""

import json
from collections.abc import Container, Sequence

from runner.errors import InvalidRequest
from runner.generation.grammar import sandbox
from runner.generation.grammar.matcher import GrammarError
from runner.generation.grammar.schemas import MAX_CHARACTERS, CheckedSchema, SchemaText
from runner.prompts.grammar import Constraints, Function
from runner.prompts.grammar.lark import Schema
from tutti_proto import generation_pb2 as pb

MAX_TOOL_CHARACTERS = 4 * MAX_CHARACTERS
_MAX_WARNINGS = 16
_NO_PARAMETERS = '{"additionalProperties": false}'


def read_constraints(
    request: pb.Request, optional: Container[str] = ()
) -> tuple[Constraints, list[str]]:
    """Also returns warnings. The `optional` tools are enforced if their schemas compile."""
    required = request.tool_choice == pb.TOOL_CHOICE_REQUIRED
    forbidden = request.tool_choice == pb.TOOL_CHOICE_NONE
    named = request.tool_name if required else ""
    tools = [] if forbidden else [tool for tool in request.tools if named in ("", tool.name)]
    if required and not tools:
        raise InvalidRequest(
            "tool_choice requires a call to a function that is not in tools. Add it.", "tool_choice"
        )
    warnings: list[str] = []
    content = None
    if request.response_schema:
        text = SchemaText(request.response_schema, arguments=False, lenient=request.lenient_schema)
        [checked] = _check([text], "response_format")
        content = _schema(checked, "The schema in response_format", "response_format", warnings)

    strict = [tool for tool in tools if required or tool.strict]
    enforced = {
        tool.name: _schema(checked, f"The schema of {tool.name!r:.80} in tools", "tools", warnings)
        for tool, checked in zip(strict, _check_tools(strict, forced=required), strict=True)
    }
    tried = [tool for tool in tools if tool.name in optional and tool.name not in enforced]
    for tool, checked in zip(tried, _check_tools(tried, forced=False), strict=True):
        if not checked.error:
            enforced[tool.name] = checked.schema

    functions = {
        tool.name: Function(enforced[tool.name], constrained=True)
        if tool.name in enforced
        else Function(json.loads(tool.parameters or "{}"), constrained=False)
        for tool in tools
    }
    if tools and not required:
        unlisted = (name for name in request.unlisted_tools if name not in functions)
        functions |= dict.fromkeys(unlisted, Function({}, constrained=False))
    single = request.single_call or bool(named)
    constraints = Constraints(None if required else content, functions, required, forbidden, single)
    return constraints, warnings[:_MAX_WARNINGS]


def unenforceable(field: str, error: Exception) -> InvalidRequest:
    return InvalidRequest(f"A schema in {field} cannot be enforced ({error}). Simplify it.", field)


def _check_tools(tools: Sequence[pb.Tool], *, forced: bool) -> list[CheckedSchema]:
    if (size := sum(len(tool.parameters) for tool in tools)) > MAX_TOOL_CHARACTERS:
        raise InvalidRequest(
            f"tools: the schemas to enforce are too large: {size} characters > "
            f"{MAX_TOOL_CHARACTERS} maximum. Make fewer tools strict, or name one in tool_choice.",
            "tools",
        )
    texts = [
        SchemaText(t.parameters or _NO_PARAMETERS, arguments=True, lenient=forced and not t.strict)
        for t in tools
    ]
    return _check(texts, "tools") if texts else []


def _check(texts: list[SchemaText], field: str) -> list[CheckedSchema]:
    try:
        return [CheckedSchema(*each) for each in json.loads(sandbox.call("check_schemas", texts))]
    except GrammarError as error:
        raise unenforceable(field, error) from None


def _schema(checked: CheckedSchema, subject: str, field: str, warnings: list[str]) -> Schema:
    if checked.error:
        raise InvalidRequest(f"{subject} {checked.error}", field)
    for keyword, path in checked.ignored.items():
        warnings.append(f"{subject} has `{keyword}` at {path:.120}, which is not enforced.")
    return checked.schema

"""Reads a request's tools, tool choice and response schema into constraints."""

import json
from collections.abc import Container, Sequence

from runner.errors import InvalidRequest
from runner.generation.grammar import sandbox
from runner.generation.grammar.gbnf_parser import Tokens
from runner.generation.grammar.matcher import GrammarError
from runner.generation.grammar.schemas import MAX_CHARACTERS, CheckedSchema, SchemaText
from runner.prompts.grammar import Constraints, Function
from runner.prompts.grammar.lark import Gbnf, Schema
from tutti_proto import generation_pb2 as pb

MAX_TOOL_CHARACTERS = 4 * MAX_CHARACTERS
_MAX_WARNINGS = 16
_NO_PARAMETERS = '{"additionalProperties": false}'
_NO_TOKENS = Tokens({}, 0, ())


def read_constraints(
    request: pb.Request, optional: Container[str] = (), tokens: Tokens = _NO_TOKENS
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
    content: Schema | Gbnf | None = None
    if request.grammar:
        content = _read_gbnf(request, tokens)
    elif request.response_schema:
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
    subject = "The grammar" if field == "grammar" else f"A schema in {field}"
    return InvalidRequest(f"{subject} cannot be enforced ({error}). Simplify it.", field)


def _read_gbnf(request: pb.Request, tokens: Tokens) -> Gbnf:
    if request.response_schema:
        raise InvalidRequest("Send either a grammar or a JSON schema, not both.", "grammar")
    if (size := len(request.grammar)) > MAX_CHARACTERS:
        message = f"The grammar is too large: {size} characters > {MAX_CHARACTERS} maximum."
        raise InvalidRequest(message, "grammar")
    try:
        checked = json.loads(sandbox.call("check_gbnf", request.grammar, tokens))
    except GrammarError as error:
        raise unenforceable("grammar", error) from None
    if isinstance(checked, str):
        raise InvalidRequest(f"The grammar {checked}", "grammar")
    return Gbnf(*checked)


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

"""Reads a request's tools, tool choice and response schema into constraints."""

import json

from runner.errors import InvalidRequest
from runner.generation.grammar.schemas import MAX_CHARACTERS, read_schema
from runner.generation.grammar.structure import SchemaError
from runner.prompts.grammar import Constraints, Function
from tutti_proto import generation_pb2 as pb

MAX_TOOL_CHARACTERS = 4 * MAX_CHARACTERS
_NO_PARAMETERS = '{"additionalProperties": false}'


def read_constraints(request: pb.Request) -> Constraints:
    required = request.tool_choice == pb.TOOL_CHOICE_REQUIRED
    forbidden = request.tool_choice == pb.TOOL_CHOICE_NONE
    named = request.tool_name if required else ""
    tools = [] if forbidden else [tool for tool in request.tools if named in ("", tool.name)]
    if required and not tools:
        raise InvalidRequest(
            "tool_choice requires a call to a function that is not in tools. Add it.", "tool_choice"
        )
    size = sum(len(tool.parameters) for tool in tools if required or tool.strict)
    if size > MAX_TOOL_CHARACTERS:
        raise InvalidRequest(
            f"tools: the schemas to enforce are too large: {size} characters > "
            f"{MAX_TOOL_CHARACTERS} maximum. Make fewer tools strict, or name one in tool_choice.",
            "tools",
        )
    try:
        content = read_schema(request.response_schema) if request.response_schema else None
    except SchemaError as error:
        raise error.refusal("The schema in response_format", "response_format") from None
    return Constraints(
        content=None if required else content,
        functions={tool.name: _function(tool, required) for tool in tools},
        required=required,
        forbidden=forbidden,
        single=request.single_call or bool(named),
    )


def _function(tool: pb.Tool, required: bool) -> Function:
    if not (required or tool.strict):
        return Function(json.loads(tool.parameters or "{}"), constrained=False)
    try:
        text = tool.parameters or _NO_PARAMETERS
        return Function(
            read_schema(text, arguments=True, lenient=not tool.strict), constrained=True
        )
    except SchemaError as error:
        raise error.refusal(f"The schema of {tool.name!r} in tools", "tools") from None

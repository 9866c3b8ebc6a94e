"""Tools as the TypeScript that gpt-oss was trained on, odd spacing included."""

import json
import re
from typing import Any

from runner.prompts.conversation import Json, Tool
from runner.prompts.schemas import Inliner, listed, properties, types

SCALARS = {
    "string": "string",
    "number": "number",
    "integer": "number",
    "boolean": "boolean",
    "null": "null",
}


def namespace(name: str, tools: list[Tool], description: str = "") -> str:
    # A type that several tools share is declared once.
    declarations = dict.fromkeys(text for tool in tools for text in _declarations(tool))
    body = "".join(f"{text}\n\n" for text in declarations)
    return (
        f"## {name}\n\n{_comment(description)}namespace {name} {{\n\n{body}}} // namespace {name}"
    )


def _declarations(tool: Tool) -> list[str]:
    inlined = Inliner(tool.parameters or {})
    named = [f"type {_name(ref)} = {_type(schema, '')};" for ref, schema in inlined.named.items()]
    argument = _type(inlined.schema, "")
    signature = "()" if argument in ("any", "{\n}") else f"(_: {argument})"
    return [*named, f"{_comment(tool.description)}type {tool.name} = {signature} => any;"]


def _type(schema: Json, indent: str) -> str:
    if listed(schema, "oneOf") and not properties(schema):
        return _variants(schema, indent)
    return " | ".join(_choices(schema, indent))


def _choices(schema: Json, indent: str) -> list[str]:
    if isinstance(schema.get("$ref"), str):
        choices = [_name(schema["$ref"])]
    elif "const" in schema:
        choices = [_json(schema["const"])]
    elif values := listed(schema, "enum"):
        choices = [_json(value) for value in values]
    elif not properties(schema) and (union := listed(schema, "anyOf") or listed(schema, "oneOf")):
        choices = [choice for variant in union for choice in _choices(variant, indent)]
    else:
        choices = [_of_kind(kind, schema, indent) for kind in types(schema)] or ["any"]
    if schema.get("nullable") is True:
        choices.append("null")
    return list(dict.fromkeys(choices))


def _of_kind(kind: str, schema: Json, indent: str) -> str:
    if kind == "object":
        return _object(schema, indent)
    if kind != "array":
        return SCALARS.get(kind, "any")
    if members := listed(schema, "prefixItems") or listed(schema, "items"):
        return f"[{', '.join(' | '.join(_choices(member, indent)) for member in members)}]"
    if not isinstance(schema.get("items"), dict):
        return "Array<any>"
    choices = _choices(schema["items"], indent)
    return f"{choices[0]}[]" if len(choices) == 1 else f"({' | '.join(choices)})[]"


def _object(schema: Json, indent: str) -> str:
    required = {name for name in listed(schema, "required") if isinstance(name, str)}
    fields = [
        _field(name if name in required else f"{name}?", child, indent)
        for name, child in properties(schema).items()
    ]
    if (others := schema.get("additionalProperties")) and isinstance(others, dict):
        fields.append(_field("[key: string]", others, indent))
    return f"{_comment(schema.get('description'), indent)}{{\n{''.join(fields)}{indent}}}"


def _field(label: str, schema: Json, indent: str) -> str:
    notes = f"{title}{indent}//\n" if (title := _comment(schema.get("title"), indent)) else ""
    notes += _comment(schema.get("description"), indent)
    if examples := listed(schema, "examples"):
        notes += _comment("Examples:" + "".join(f"\n- {_json(e)}" for e in examples), indent)
    default = _default(schema)
    if listed(schema, "oneOf") and not properties(schema):
        notes += _comment(default, indent)
        return f"{notes}{indent}{label}:{_variants(schema, indent)}\n{indent},\n"
    return f"{notes}{indent}{label}: {_type(schema, indent + '    ')},{_remark(default)}\n"


def _variants(schema: Json, indent: str) -> str:
    lines = []
    for place, variant in enumerate(schema["oneOf"]):
        description = variant.get("description")
        # The first variant's description gives way to that of the whole.
        shown = isinstance(description, str) and (place or "description" not in schema)
        remark = _remark(description if shown else "", _default(variant))
        lines.append(f"\n{indent} | {_type(variant, indent + '   ')}{remark}")
    return "".join(lines)


def _default(schema: Json) -> str:
    if "default" not in schema:
        return ""
    value = schema["default"]
    return f"default: {value if isinstance(value, str) and 'enum' in schema else _json(value)}"


def _comment(text: Any, indent: str = "") -> str:
    lines = text.splitlines() if isinstance(text, str) else []
    return "".join(f"{indent}// {line}\n" for line in lines)


def _remark(*texts: str) -> str:
    joined = " ".join(line for text in texts for line in text.splitlines())
    return f" // {joined}" if joined else ""


def _name(ref: str) -> str:
    return re.sub(r"\W", "", ref.rpartition("/")[2]) or "Arguments"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))

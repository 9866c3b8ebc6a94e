"""Tools as the TypeScript that gpt-oss was trained on, odd spacing included."""

import json
import re
from typing import Any

from runner.prompts.conversation import Json, Tool
from runner.prompts.limits import PromptLimits
from runner.prompts.schemas import Inliner, listed, properties, types

SCALARS = {
    "string": "string",
    "number": "number",
    "integer": "number",
    "boolean": "boolean",
    "null": "null",
}


class TypeScript:
    """Every indented line counts toward the request's limit, as depth multiplies its length."""

    def __init__(self, limits: PromptLimits) -> None:
        self._limits = limits

    def namespace(self, name: str, tools: list[Tool], description: str = "") -> str:
        # A type that several tools share is declared once.
        declarations = dict.fromkeys(text for tool in tools for text in self._declarations(tool))
        body = "".join(f"{text}\n\n" for text in declarations)
        heading = f"## {name}\n\n{self._comment(description)}"
        return f"{heading}namespace {name} {{\n\n{body}}} // namespace {name}"

    def _declarations(self, tool: Tool) -> list[str]:
        inlined = Inliner(tool.parameters or {}, self._limits)
        named = [
            f"type {_name(ref)} = {self._type(schema, '')};"
            for ref, schema in inlined.named.items()
        ]
        argument = self._type(inlined.schema, "")
        signature = "()" if argument in ("any", "{\n}") else f"(_: {argument})"
        return [*named, f"{self._comment(tool.description)}type {tool.name} = {signature} => any;"]

    def _type(self, schema: Json, indent: str) -> str:
        if listed(schema, "oneOf") and not properties(schema):
            return self._variants(schema, indent)
        return " | ".join(self._choices(schema, indent))

    def _choices(self, schema: Json, indent: str) -> list[str]:
        if isinstance(schema.get("$ref"), str):
            choices = [_name(schema["$ref"])]
        elif "const" in schema:
            choices = [_json(schema["const"])]
        elif values := listed(schema, "enum"):
            choices = [_json(value) for value in values]
        elif not properties(schema) and (
            union := listed(schema, "anyOf") or listed(schema, "oneOf")
        ):
            choices = [choice for variant in union for choice in self._choices(variant, indent)]
        else:
            choices = [self._of_kind(kind, schema, indent) for kind in types(schema)] or ["any"]
        if schema.get("nullable") is True:
            choices.append("null")
        return list(dict.fromkeys(choices))

    def _of_kind(self, kind: str, schema: Json, indent: str) -> str:
        if kind == "object":
            return self._object(schema, indent)
        if kind != "array":
            return SCALARS.get(kind, "any")
        if members := listed(schema, "prefixItems") or listed(schema, "items"):
            return f"[{', '.join(' | '.join(self._choices(member, indent)) for member in members)}]"
        if not isinstance(schema.get("items"), dict):
            return "Array<any>"
        choices = self._choices(schema["items"], indent)
        return f"{choices[0]}[]" if len(choices) == 1 else f"({' | '.join(choices)})[]"

    def _object(self, schema: Json, indent: str) -> str:
        self._limits.expand(len(indent))
        required = {name for name in listed(schema, "required") if isinstance(name, str)}
        fields = [
            self._field(name if name in required else f"{name}?", child, indent)
            for name, child in properties(schema).items()
        ]
        if (others := schema.get("additionalProperties")) and isinstance(others, dict):
            fields.append(self._field("[key: string]", others, indent))
        return f"{self._comment(schema.get('description'), indent)}{{\n{''.join(fields)}{indent}}}"

    def _field(self, label: str, schema: Json, indent: str) -> str:
        self._limits.expand(len(indent))
        notes = (
            f"{title}{indent}//\n" if (title := self._comment(schema.get("title"), indent)) else ""
        )
        notes += self._comment(schema.get("description"), indent)
        if examples := listed(schema, "examples"):
            notes += self._comment(
                "Examples:" + "".join(f"\n- {_json(e)}" for e in examples), indent
            )
        default = _default(schema)
        if listed(schema, "oneOf") and not properties(schema):
            notes += self._comment(default, indent)
            return f"{notes}{indent}{label}:{self._variants(schema, indent)}\n{indent},\n"
        return f"{notes}{indent}{label}: {self._type(schema, indent + '    ')},{_remark(default)}\n"

    def _variants(self, schema: Json, indent: str) -> str:
        lines = []
        for place, variant in enumerate(schema["oneOf"]):
            self._limits.expand(len(indent))
            description = variant.get("description")
            # The first variant's description gives way to that of the whole.
            shown = isinstance(description, str) and (place or "description" not in schema)
            remark = _remark(description if shown else "", _default(variant))
            lines.append(f"\n{indent} | {self._type(variant, indent + '   ')}{remark}")
        return "".join(lines)

    def _comment(self, text: Any, indent: str = "") -> str:
        lines = text.splitlines() if isinstance(text, str) else []
        self._limits.expand(len(indent) * len(lines))
        return "".join(f"{indent}// {line}\n" for line in lines)


def _default(schema: Json) -> str:
    if "default" not in schema:
        return ""
    value = schema["default"]
    return f"default: {value if isinstance(value, str) and 'enum' in schema else _json(value)}"


def _remark(*texts: str) -> str:
    joined = " ".join(line for text in texts for line in text.splitlines())
    return f" // {joined}" if joined else ""


def _name(ref: str) -> str:
    return re.sub(r"\W", "", ref.rpartition("/")[2]) or "Arguments"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))

"""Tools, in a form that a template can show."""

from dataclasses import replace

from runner.models.template.chat_template import SchemaSupport, TemplateCapabilities, to_json
from runner.prompts.conversation import Json, Tool, paragraphs
from runner.prompts.schemas import Inliner, listed, properties, types


def fit_tool(tool: Tool, caps: TemplateCapabilities) -> Tool:
    if not caps.tools or (caps.schemas is SchemaSupport.ANY and caps.minimal_tools):
        return tool
    inlined = Inliner(tool.parameters or {})
    schema = _simplify({"type": "object", "properties": {}} | inlined.schema, caps)
    hidden = inlined.named or _has_union(inlined.schema)
    if hidden or (caps.schemas is SchemaSupport.FLAT and _nests(schema)):
        whole = f"Parameters, as JSON Schema: {to_json(tool.parameters)}"
        tool = replace(tool, description=paragraphs(tool.description, whole))
    return replace(tool, parameters=schema)


def tool_json(tool: Tool, caps: TemplateCapabilities) -> Json:
    function: Json = {"name": tool.name}
    if tool.description or not caps.minimal_tools:
        function["description"] = tool.description
    if tool.parameters is not None:
        function["parameters"] = tool.parameters
    return function


def _simplify(schema: Json, caps: TemplateCapabilities, top: bool = True) -> Json:
    """Give every schema one type, and the other keywords that strict templates assume."""
    simple = {k: v for k, v in schema.items() if k not in ("anyOf", "oneOf", "$ref")}
    if variants := _variants(schema):
        simple = _simplify(variants[0], caps, top) | simple
    kinds = [kind for kind in types(simple) if kind != "null"]
    simple["type"] = kinds[0] if kinds else "object" if "$ref" in schema else "string"
    if "null" in types(schema) or len(variants) < len(_union(schema)):
        simple["nullable"] = True
    if "properties" in simple:
        simple["properties"] = {k: _simplify(v, caps, False) for k, v in properties(simple).items()}
    if simple["type"] == "array":
        items = simple.get("items")
        simple["items"] = _simplify(items if isinstance(items, dict) else {}, caps, False)
    if not caps.minimal_tools:
        simple |= {"required": listed(simple, "required")} if simple["type"] == "object" else {}
        simple |= {} if top else {"description": simple.get("description") or ""}
    return simple


def _union(schema: Json) -> list[Json]:
    return listed(schema, "anyOf") or listed(schema, "oneOf")


def _variants(schema: Json) -> list[Json]:
    return [variant for variant in _union(schema) if types(variant) != ["null"]]


def _children(schema: Json) -> list[Json]:
    children = [*properties(schema).values(), schema.get("items"), *_union(schema)]
    return [child for child in children if isinstance(child, dict)]


def _has_union(schema: Json) -> bool:
    choices = len(_variants(schema)) + len(set(types(schema)) - {"null"})
    return choices > 1 or any(map(_has_union, _children(schema)))


def _nests(schema: Json) -> bool:
    return any(properties(child) or _nests(child) for child in _children(schema))

"""Tools, in a form that a template can show."""

from dataclasses import replace

from runner.models.template.chat_template import SchemaSupport, TemplateCapabilities, to_json
from runner.prompts.conversation import Json, Tool, paragraphs
from runner.prompts.limits import PromptLimits
from runner.prompts.schemas import Inliner, listed, properties, types
from runner.prompts.template.escaping import SEPARATOR

SKIPPED_NAMES = ("description", "nullable", "properties", "required", "type")
JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def fit_tool(tool: Tool, caps: TemplateCapabilities, limits: PromptLimits) -> Tool:
    shows_all = caps.schemas is SchemaSupport.ANY and caps.minimal_tools and caps.other_enums
    if shows_all or not caps.tools:
        return tool
    inlined = Inliner(tool.parameters or {}, limits)
    schema = _simplify({"type": "object", "properties": {}} | inlined.schema, caps)
    hidden = inlined.named or _has_union(inlined.schema)
    if hidden or (caps.schemas is SchemaSupport.FLAT and _nests(schema)):
        whole = f"Parameters, as JSON Schema: {to_json(tool.parameters)}"
        tool = replace(tool, description=paragraphs(tool.description, whole))
    return replace(tool, parameters=schema)


def disguise_keywords(schema: Json) -> Json:
    """Escape the names of parameters that a template would skip as keywords of the schema."""

    def name(key: object) -> object:
        return f"{key}{SEPARATOR}" if key in SKIPPED_NAMES else key

    disguised = dict(schema)
    if fields := properties(schema):
        disguised["properties"] = {name(k): disguise_keywords(v) for k, v in fields.items()}
    if required := listed(schema, "required"):
        disguised["required"] = [name(key) for key in required]
    if isinstance(items := schema.get("items"), dict):
        disguised["items"] = disguise_keywords(items)
    return disguised


def tool_json(tool: Tool, caps: TemplateCapabilities) -> Json:
    function: Json = {"name": tool.name}
    if tool.description or not caps.minimal_tools:
        function["description"] = tool.description
    if tool.parameters is not None:
        function["parameters"] = tool.parameters
    return function


def _simplify(schema: Json, caps: TemplateCapabilities, top: bool = True) -> Json:
    """Give every schema one type, and the other keywords that strict templates assume."""
    simple = _first_variant(schema)
    kinds = [kind for kind in types(simple) if kind != "null"]
    kinds += [JSON_TYPES.get(type(value), "string") for value in _values(simple)[:1]]
    simple["type"] = kinds[0] if kinds else "string"
    if simple["type"] == "object" or "properties" in simple:
        simple["properties"] = {k: _simplify(v, caps, False) for k, v in properties(simple).items()}
    if simple["type"] == "array":
        items = simple.get("items")
        simple["items"] = _simplify(items if isinstance(items, dict) else {}, caps, False)
    if "required" in simple or (simple["type"] == "object" and not caps.minimal_tools):
        simple["required"] = listed(simple, "required")
    if simple["type"] == "object" and not (top or caps.untyped_values):
        others = simple.get("additionalProperties")
        others = others if isinstance(others, dict) else {}
        simple["additionalProperties"] = _simplify(others, caps, False)
    if not top and ((note := _hidden_values(simple, caps)) or not caps.minimal_tools):
        simple["description"] = f"{simple.get('description') or ''} {note}".strip(" ")
    return simple


def _first_variant(schema: Json) -> Json:
    """A union as its first variant, with `nullable` in the place of null."""
    merged = {k: v for k, v in schema.items() if k not in ("anyOf", "oneOf", "$ref")}
    if variants := _variants(schema):
        merged = _first_variant(variants[0]) | merged
    if "null" in types(schema) or len(variants) < len(_union(schema)):
        merged["nullable"] = True
    return {"type": "object"} | merged if "$ref" in schema else merged


def _values(schema: Json) -> list[object]:
    return [schema["const"]] if "const" in schema else listed(schema, "enum")


def _hidden_values(schema: Json, caps: TemplateCapabilities) -> str:
    """The allowed values as a sentence, if the template would not show them."""
    if schema["type"] == "array" and caps.schemas is SchemaSupport.FLAT:
        schema = schema["items"]
    strings = schema["type"] == "string" and "const" not in schema
    if not (values := _values(schema)) or (caps.string_enums if strings else caps.other_enums):
        return ""
    return f"Allowed values: {', '.join(map(to_json, values))}."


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

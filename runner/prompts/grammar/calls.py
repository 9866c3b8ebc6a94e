"""The grammar of a turn's calls, from a family's declared syntax."""

from parsers.syntax import BareKeys, CallSyntax, Elements, JsonObject, Keywords, Slot, Tags
from runner.prompts.grammar.interface import Constraints
from runner.prompts.grammar.lark import GAP, Lark, Schema, either, literal
from runner.prompts.grammar.nested import BareKeyValues, ElementValues, KeywordValues
from runner.prompts.grammar.tags import tag_pairs

_ID, _INDEX = "/[A-Za-z0-9_-]{1,32}/", "/[0-9]{1,4}/"


def call_block(lark: Lark, syntax: CallSyntax, constraints: Constraints) -> str:
    """One call, or all of a turn's calls where the syntax wraps them together."""
    options = []
    for name, function in constraints.functions.items():
        body = _body(lark, syntax, name, function.schema)
        slots = {Slot.NAME: literal(name), Slot.BODY: body, Slot.ID: _ID, Slot.INDEX: _INDEX}
        options.append(lark.sequence(syntax.call, slots))
    calls = lark.rule(either(options))
    if syntax.separator is not None and not (constraints.single or syntax.single):
        calls = f"{calls} ({lark.sequence(syntax.separator, {})} {calls})*"
    return lark.rule(lark.sequence(syntax.section or (Slot.CALLS,), {Slot.CALLS: calls}))


def all_calls(lark: Lark, syntax: CallSyntax, constraints: Constraints, lead: str) -> str:
    """`lead` is what may precede each block."""
    block = f"{lead} {call_block(lark, syntax, constraints)}"
    several = syntax.separator is None and not (constraints.single or syntax.single)
    return f"{GAP} ({block} {GAP})+" if several else f"{GAP} {block}"


def _body(lark: Lark, syntax: CallSyntax, name: str, schema: Schema) -> str:
    match syntax.body:
        case Tags() as tags:
            return tag_pairs(lark, tags, schema)
        case BareKeys(quote):
            return BareKeyValues(lark, schema, quote).value(schema)
        case Keywords():
            return KeywordValues(lark, schema).arguments()
        case Elements() as elements:
            return ElementValues(lark, schema, elements).arguments()
        case JsonObject() as keys:
            return _object(keys, literal(literal(name)), lark.json(schema))
    return lark.json(schema)


def _object(keys: JsonObject, name: str, arguments: str) -> str:
    space = r"[ \n]{0,12}"
    if not keys.name:
        return f'"{{" {name} /: ?/ {arguments} "}}"'
    index = f'"{keys.index}": ?"{_INDEX[1:-1]}",{space}' if keys.index else ""
    head = rf'/\{{{space}{index}"{keys.name}": ?/ {name} /,{space}"{keys.arguments}": ?/'
    call_id = f'/, ?"{keys.id}": ?"{_ID[1:-1]}"/?' if keys.id else ""
    return rf"{head} {arguments} {call_id} /(\n {{0,4}})?\}}/"

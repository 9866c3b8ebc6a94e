"""How each family but Harmony writes a call."""

from collections.abc import Callable
from dataclasses import dataclass

from runner.prompts.framing import gemma
from runner.prompts.framing.lark import GAP, Lark, Schema, literal
from runner.prompts.framing.parameters import Tags


@dataclass(frozen=True)
class CallSyntax:
    opener: str  # the marker that begins a call; empty if one can only begin the answer
    body: Callable[[Lark, str, Schema], str]  # the rest of a call, given its name and schema
    section: tuple[str, str] | None = None  # the markers around all of a turn's calls
    listed: bool = False  # the bodies are the items of one JSON array, behind one opener
    single: bool = False  # a turn holds one call
    proof: int = 0  # with no opener, how many bytes tell a call from an answer


def _json_call(grammar: Lark, name: str, schema: Schema, key: str = "arguments") -> str:
    head = rf'/\{{[ \n]{{0,4}}"name": ?/ {literal(literal(name))} /,[ \n]{{0,4}}"{key}": ?/'
    return f"{head} {grammar.json(schema)}"


def _hermes(grammar: Lark, name: str, schema: Schema) -> str:
    call = _json_call(grammar, name, schema)
    return f'{GAP} {call} "\\n"? "}}" {GAP} {grammar.mark("</tool_call>")}'


def _llama3(grammar: Lark, name: str, schema: Schema) -> str:
    return _json_call(grammar, name, schema, "parameters") + ' "}"'


def _nemo(grammar: Lark, name: str, schema: Schema) -> str:
    return _json_call(grammar, name, schema) + r' /, ?"id": ?"[A-Za-z0-9]{9}"/? "}"'


def _mistral(grammar: Lark, name: str, schema: Schema, call_id: str = "") -> str:
    return f"{literal(name)} {call_id} {grammar.mark('[ARGS]')} {grammar.json(schema)}"


def _mistral_small(grammar: Lark, name: str, schema: Schema) -> str:
    return _mistral(grammar, name, schema, f"({grammar.mark('[CALL_ID]')} /[A-Za-z0-9]{{9}}/)?")


def _deepseek_r1(grammar: Lark, name: str, schema: Schema) -> str:
    head = f'"function" {grammar.mark("<｜tool▁sep｜>")} {literal(name)} "\\n```json\\n"'
    return f'{head} {grammar.json(schema)} "\\n```" {grammar.mark("<｜tool▁call▁end｜>")}'


def _deepseek_v3(grammar: Lark, name: str, schema: Schema) -> str:
    head = f"{literal(name)} {grammar.mark('<｜tool▁sep｜>')}"
    return f"{head} {grammar.json(schema)} {grammar.mark('<｜tool▁call▁end｜>')}"


def _gemma(grammar: Lark, name: str, schema: Schema) -> str:
    arguments = gemma.arguments(grammar, schema)
    return f"{literal('call:' + name)} {arguments} {grammar.mark('<tool_call|>')}"


def _qwen_key(grammar: Lark, key: str) -> str:
    return f'"\\n" {grammar.mark("<parameter=")} {key} ">\\n"'


def _qwen_xml(grammar: Lark, name: str, schema: Schema) -> str:
    mark = grammar.mark
    arguments = Tags(_qwen_key, "</parameter>", "\n").arguments(grammar, schema)
    tail = f'"\\n" {mark("</function>")} "\\n" {mark("</tool_call>")}'
    return f'"\\n" {mark("<function=")} {literal(name + ">")} {arguments} {tail}'


def _glm_key(grammar: Lark, key: str) -> str:
    mark = grammar.mark
    return f'"\\n"? {mark("<arg_key>")} {key} {mark("</arg_key>")} "\\n"? {mark("<arg_value>")}'


def _glm(grammar: Lark, name: str, schema: Schema) -> str:
    arguments = Tags(_glm_key, "</arg_value>", "").arguments(grammar, schema)
    return f'{literal(name)} {arguments} "\\n"? {grammar.mark("</tool_call>")}'


_DEEPSEEK_CALL = "<｜tool▁call▁begin｜>"
_DEEPSEEK_SECTION = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")

SYNTAXES = {
    "hermes": CallSyntax("<tool_call>", _hermes),
    "qwen-xml": CallSyntax("<tool_call>", _qwen_xml),
    "glm": CallSyntax("<tool_call>", _glm),
    "gemma": CallSyntax("<|tool_call>", _gemma),
    "deepseek-r1": CallSyntax(_DEEPSEEK_CALL, _deepseek_r1, _DEEPSEEK_SECTION),
    "deepseek-v3": CallSyntax(_DEEPSEEK_CALL, _deepseek_v3, _DEEPSEEK_SECTION),
    "llama3": CallSyntax("", _llama3, single=True, proof=len('{"name":"x')),
    "mistral": CallSyntax("[TOOL_CALLS]", _mistral),
    "mistral-small": CallSyntax("[TOOL_CALLS]", _mistral_small),
    "mistral-nemo": CallSyntax("[TOOL_CALLS]", _nemo, listed=True),
}

"""Every family's declaration, by name. `detect` takes the first whose signs a template has."""

from collections.abc import Mapping
from dataclasses import replace
from re import escape

from parsers.harmony_header import CHANNEL, CONSTRAIN, END, MESSAGE, START
from parsers.llama_builtins import read_builtin
from parsers.syntax import (
    BareKeys,
    CallFormat,
    CallSyntax,
    JsonObject,
    Maybe,
    ReasoningFormat,
    Slot,
    Tags,
)

CALLS, NAME, BODY, ID, INDEX, KEY, TYPE, VALUE, SPACE = Slot
_LINE = Maybe("\n")
_COMMA = (",", Maybe(" "))

_HARMONY = ReasoningFormat(
    signs=tuple(map(escape, (START, CHANNEL, MESSAGE))),
    tokens=(START, END, CHANNEL, MESSAGE, "<|return|>", "<|call|>"),
    open=f"{CHANNEL}analysis{MESSAGE}",
    close=END,
    markers=(START, END, CHANNEL, CONSTRAIN, MESSAGE),
    control=True,
    stops=("<|return|>", "<|call|>"),
)
_GEMMA_STOPS = ("<turn|>", "<|tool_response>")

REASONING_FORMATS: Mapping[str, ReasoningFormat] = {
    "harmony": _HARMONY,
    "gemma": ReasoningFormat(
        signs=(escape("<|channel>"), escape("<channel|>")),
        tokens=("<|channel>", "<channel|>"),
        open="<|channel>",
        label="thought",
        close="<channel|>",
        spelled=("<channel|>",),
        control=True,
        stops=_GEMMA_STOPS,
    ),
    "mistral": ReasoningFormat(
        signs=(escape("[THINK]"), escape("[/THINK]")),
        open="[THINK]",
        close="[/THINK]",
        spelled=("[/THINK]",),
        control=True,
    ),
    "think": ReasoningFormat(
        signs=("</?think>",), open="<think>", close="</think>", spelled=("</think>",)
    ),
}

_HERMES = CallSyntax(("<tool_call>", SPACE, BODY, SPACE, "</tool_call>"), JsonObject())
_QWEN = CallSyntax(
    section=("<tool_call>", "\n", CALLS, "\n", "</tool_call>"),
    call=("<function=", NAME, ">", BODY, "\n", "</function>"),
    body=Tags(("\n", "<parameter=", KEY, ">", "\n", VALUE, "\n", "</parameter>")),
)

_BEGIN, _SEPARATOR, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_DEEPSEEK_V3 = CallSyntax(
    section=("<｜tool▁calls▁begin｜>", CALLS, _LINE, "<｜tool▁calls▁end｜>"),
    call=(_BEGIN, NAME, _SEPARATOR, BODY, _END),
    separator=(_LINE,),
)
_DEEPSEEK_R1 = replace(
    _DEEPSEEK_V3,
    call=(_BEGIN, "function", _SEPARATOR, NAME, "\n", "```json", "\n", BODY, "\n", "```", _END),
)
_DEEPSEEK = CallFormat(
    signs=(_BEGIN, _SEPARATOR),
    syntax=_DEEPSEEK_V3,
    accepts=(_DEEPSEEK_R1, _DEEPSEEK_V3),
    control=True,
    stops=("<｜end▁of▁sentence｜>",),
)

_MISTRAL_SMALL = CallSyntax(("[TOOL_CALLS]", NAME, Maybe("[CALL_ID]", ID), "[ARGS]", BODY))
_MISTRAL_NEMO = CallSyntax(
    section=("[TOOL_CALLS]", Maybe(" "), "[", CALLS, "]"),
    call=(BODY,),
    body=JsonObject(id="id"),
    separator=_COMMA,
)
_MISTRAL = CallFormat(
    signs=(escape("[TOOL_CALLS]"), escape("[ARGS]")),
    syntax=CallSyntax(("[TOOL_CALLS]", NAME, "[ARGS]", BODY)),
    accepts=(_MISTRAL_SMALL, _MISTRAL_NEMO),
    control=True,
    stops=("</s>",),
)

_LLAMA = CallSyntax((BODY,), JsonObject(arguments="parameters"), separator=(";",), single=True)

CALL_FORMATS: Mapping[str, CallFormat] = {
    "harmony": CallFormat(signs=_HARMONY.signs, tokens=_HARMONY.tokens, stops=_HARMONY.stops),
    "gemma": CallFormat(
        signs=(escape("<|tool_call>call:"),),
        tokens=("<|tool_call>", "<tool_call|>", '<|"|>'),
        syntax=CallSyntax(("<|tool_call>", "call:", NAME, BODY, "<tool_call|>"), BareKeys('<|"|>')),
        control=True,
        stops=_GEMMA_STOPS,
    ),
    "qwen-xml": CallFormat(
        signs=("<tool_call>", "<function=", "<parameter="),
        syntax=_QWEN,
        accepts=(_QWEN, _HERMES),
        markers=("<tool_call>", "</tool_call>"),
        spelled=("</tool_call>", "<function=", "</function>", "<parameter=", "</parameter>"),
        stops=("<|im_end|>",),
    ),
    "glm": CallFormat(
        signs=("<tool_call>", "<arg_key>", "<arg_value>"),
        syntax=CallSyntax(
            ("<tool_call>", NAME, BODY, _LINE, "</tool_call>"),
            Tags(
                (_LINE, "<arg_key>", KEY, "</arg_key>", _LINE, "<arg_value>", VALUE, "</arg_value>")
            ),
        ),
        spelled=("</tool_call>",),
        stops=("<|user|>", "<|observation|>"),
    ),
    "hermes": CallFormat(
        signs=(r'(?s)<tool_call>(?!</).{0,120}\{\\?"(?:name|arguments)\\?"', "</tool_call>"),
        syntax=_HERMES,
        spelled=("</tool_call>",),
        stops=("<|im_end|>",),
    ),
    "deepseek-r1": replace(_DEEPSEEK, signs=(*_DEEPSEEK.signs, "```json"), syntax=_DEEPSEEK_R1),
    "deepseek-v3": _DEEPSEEK,
    "mistral-small": replace(
        _MISTRAL, signs=(*_MISTRAL.signs, escape("[CALL_ID]")), syntax=_MISTRAL_SMALL
    ),
    "mistral": _MISTRAL,
    "mistral-nemo": replace(_MISTRAL, signs=_MISTRAL.signs[:1], syntax=_MISTRAL_NEMO),
    "llama3": CallFormat(
        signs=(r"<\|start_header_id\|>", r'\{"name": ', '"parameters": '),
        syntax=_LLAMA,
        accepts=(replace(_LLAMA, section=("<|python_tag|>", CALLS)), _LLAMA),
        bare="{",
        read=read_builtin,
        control=True,
        stops=("<|eot_id|>", "<|eom_id|>"),
    ),
}

"""How each family writes its calls."""

from collections.abc import Mapping
from dataclasses import replace
from re import escape
from typing import Any

from parsers.families.reasoning import REASONING_FORMATS
from parsers.families.signs import all_of, hunyuan_tag
from parsers.llama_builtins import read_builtin
from parsers.syntax import (
    BareKeys,
    CallFormat,
    CallSyntax,
    Elements,
    JsonObject,
    Keywords,
    Maybe,
    Part,
    Parts,
    Slot,
    Tags,
)

CALLS, NAME, BODY, ID, INDEX, KEY, TYPE, VALUE, SPACE = Slot
_LINE = Maybe("\n")
_COMMA = (",", Maybe(" "))


def _json_list(before: Parts, after: Parts = (), **keys: str) -> CallSyntax:
    section = (*before, "[", CALLS, "]", *after)
    return CallSyntax((BODY,), JsonObject(**keys), section, separator=_COMMA)


def _invokes(section: str, prefix: str = "", *attributes: Part, **fields: Any) -> CallSyntax:
    """`<invoke name="NAME"><parameter name="KEY">`, in a namespace."""
    key = (f'<{prefix}parameter name="', KEY, '"', *attributes, ">")
    return CallSyntax(
        section=(f"<{section}>", "\n", CALLS, "\n", f"</{section}>"),
        call=(f'<{prefix}invoke name="', NAME, '">', BODY, "\n", f"</{prefix}invoke>"),
        body=Tags(("\n", *key, VALUE, f"</{prefix}parameter>"), **fields),
        separator=("\n",),
    )


def _keys_and_values(tag: str, *between: Part) -> Tags:
    """GLM's pairs. `tag` is a pattern, such as `ifm|{}`."""
    key, value = tag.format("arg_key"), tag.format("arg_value")
    head = (_LINE, f"<{key}>", KEY, f"</{key}>", _LINE, *between, f"<{value}>")
    return Tags((*head, VALUE, f"</{value}>"))


_HARMONY = REASONING_FORMATS["harmony"]
_HERMES = CallSyntax(("<tool_call>", SPACE, BODY, SPACE, "</tool_call>"), JsonObject())
_XML_TAGS = ("<function=", "</function>", "<parameter=", "</parameter>")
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
    signs=all_of("[TOOL_CALLS]", "[ARGS]"),
    syntax=CallSyntax(("[TOOL_CALLS]", NAME, "[ARGS]", BODY)),
    accepts=(_MISTRAL_SMALL, _MISTRAL_NEMO),
    control=True,
    stops=("</s>",),
)

_LLAMA_STOPS = ("<|eot_id|>", "<|eom_id|>")
_LLAMA = CallSyntax((BODY,), JsonObject(arguments="parameters"), separator=(";",), single=True)
_LFM2 = CallSyntax(
    section=("<|tool_call_start|>", "[", CALLS, "]", "<|tool_call_end|>"),
    call=(NAME, BODY),
    body=Keywords(escaped=False),
    separator=_COMMA,
)
_FUNCTIONARY = CallSyntax((NAME, "\n", BODY), separator=(">>>",))  # the prompt ends with `>>>`
_HORIZON = CallSyntax(
    section=("<ifm|tool_calls>", "\n", CALLS, "\n", "</ifm|tool_calls>"),
    call=("<ifm|tool_call>", NAME, BODY, "\n", "</ifm|tool_call>"),
    body=_keys_and_values("ifm|{}", Maybe("<ifm|arg_type>", TYPE, "</ifm|arg_type>", _LINE)),
    separator=("\n",),
)
_DSML_TYPE = Maybe(' string="', TYPE, '"')
_M3 = "]<]minimax[>["
_INDENT = Maybe("\n    ")

CALL_FORMATS: Mapping[str, CallFormat] = {
    "harmony": CallFormat(signs=_HARMONY.signs, tokens=_HARMONY.tokens, stops=_HARMONY.stops),
    "gemma": CallFormat(
        signs=all_of("<|tool_call>call:"),
        tokens=("<|tool_call>", "<tool_call|>", '<|"|>'),
        syntax=CallSyntax(("<|tool_call>", "call:", NAME, BODY, "<tool_call|>"), BareKeys('<|"|>')),
        control=True,
        stops=REASONING_FORMATS["gemma"].stops,
    ),
    "seed": CallFormat(
        signs=("<seed:tool_call>",),
        syntax=CallSyntax(
            section=("<seed:tool_call>", "\n", CALLS, "\n", "</seed:tool_call>"),
            call=_QWEN.call,
            body=Tags(("\n", "<parameter=", KEY, ">", VALUE, "</parameter>")),
        ),
        markers=("<seed:tool_call>", "</seed:tool_call>"),
        spelled=("</seed:tool_call>", *_XML_TAGS),
    ),
    "hunyuan": CallFormat(
        signs=hunyuan_tag("tool_sep"),
        syntax=CallSyntax(
            section=("<tool_calls:opensource>", "\n", CALLS, "\n", "</tool_calls:opensource>"),
            call=(
                *("<tool_call:opensource>", NAME, "<tool_sep:opensource>"),
                *(BODY, _LINE, "</tool_call:opensource>"),
            ),
            body=_keys_and_values("{}:opensource"),
            separator=("\n",),
        ),
        stops=("<｜hy_eos:opensource｜>",),
    ),
    "k2-horizon": CallFormat(
        signs=all_of("<ifm|tool_call>"),
        syntax=_HORIZON,
        accepts=(
            _HORIZON,
            replace(_HORIZON, call=(_HORIZON.call[0], *_HORIZON.call[2:]), body=JsonObject()),
        ),
    ),
    "deepseek-v3.2": CallFormat(
        signs=("｜DSML｜", "function_calls>"),
        syntax=_invokes("｜DSML｜function_calls", "｜DSML｜", _DSML_TYPE, types=("true", "false")),
        stops=_DEEPSEEK.stops,
    ),
    "deepseek-v4": CallFormat(
        signs=("｜DSML｜",),
        syntax=_invokes("｜DSML｜tool_calls", "｜DSML｜", _DSML_TYPE, types=("true", "false")),
        stops=_DEEPSEEK.stops,
    ),
    "minimax-m1": CallFormat(
        signs=("<beginning_of_sentence>", "<tool_calls>"),
        syntax=CallSyntax(
            (BODY,), JsonObject(), ("<tool_calls>", "\n", CALLS, "\n", "</tool_calls>"), ("\n",)
        ),
        stops=("<end_of_sentence>",),
    ),
    "minimax-m2": CallFormat(
        signs=("<minimax:tool_call>",), syntax=_invokes("minimax:tool_call"), stops=("[e~[",)
    ),
    "minimax-m3": CallFormat(
        signs=all_of(_M3),
        syntax=CallSyntax(
            section=(f"{_M3}<tool_call>", "\n", CALLS, "\n", f"{_M3}</tool_call>"),
            call=(f'{_M3}<invoke name="', NAME, '">', BODY, f"{_M3}</invoke>"),
            body=Elements(f"{_M3}<", f"{_M3}</"),
            separator=("\n",),
        ),
        stops=("[e~[",),
    ),
    "muse": CallFormat(signs=("<atem:invoke",), syntax=_invokes("atem:function_calls", "atem:")),
    "minicpm5": CallFormat(
        signs=("<function name=", "<param name="),
        syntax=CallSyntax(
            ('<function name="', NAME, '">', BODY, "</function>"),
            Tags(('<param name="', KEY, '">', VALUE, "</param>"), cdata=True),
            offered_only=True,
        ),
        stops=("<|im_end|>",),
    ),
    "kimi-k2": CallFormat(
        signs=all_of("<|tool_call_argument_begin|>"),
        syntax=CallSyntax(
            section=("<|tool_calls_section_begin|>", CALLS, "<|tool_calls_section_end|>"),
            call=(
                *("<|tool_call_begin|>", "functions.", NAME, ":", INDEX),
                *("<|tool_call_argument_begin|>", BODY, "<|tool_call_end|>"),
            ),
            separator=(),
        ),
        control=True,
        stops=("<|im_end|>",),
    ),
    "kimi-k3": CallFormat(
        signs=REASONING_FORMATS["kimi-k3"].signs,
        syntax=CallSyntax(
            section=("<|open|>tools<|sep|>", CALLS, "<|close|>tools<|sep|>"),
            call=(
                *('<|open|>call tool="', NAME, '"', Maybe(' index="', INDEX, '"'), "<|sep|>"),
                *(BODY, "<|close|>call<|sep|>"),
            ),
            body=Tags(
                (
                    *('<|open|>argument key="', KEY, '"', Maybe(' type="', TYPE, '"'), "<|sep|>"),
                    *(VALUE, "<|close|>argument<|sep|>"),
                )
            ),
            separator=(),
        ),
        control=True,
    ),
    "solar": CallFormat(
        signs=all_of("<|tool_call:begin|>"),
        syntax=CallSyntax(
            section=("<|tool_calls|>", CALLS),
            call=(
                *("<|tool_call:begin|>", ID, "<|tool_call:name|>", NAME),
                *("<|tool_call:args|>", BODY, "<|tool_call:end|>"),
            ),
            separator=(),
        ),
        control=True,
    ),
    "inkling": CallFormat(
        signs=all_of("<|content_invoke_tool_json|>"),
        syntax=CallSyntax(
            ("<|content_invoke_tool_json|>", BODY, "<|end_message|>"), JsonObject(arguments="args")
        ),
        control=True,
    ),
    "cohere": CallFormat(
        signs=all_of("<|START_ACTION|>"),
        syntax=CallSyntax(
            section=("<|START_ACTION|>", "[", _INDENT, CALLS, _LINE, "]", "<|END_ACTION|>"),
            call=(BODY,),
            body=JsonObject("tool_name", "parameters", index="tool_call_id"),
            separator=(",", _INDENT),
        ),
        control=True,
        stops=("<|END_OF_TURN_TOKEN|>",),
    ),
    "command-r": CallFormat(
        signs=("Action:", "tool_name", "directly-answer"),
        syntax=CallSyntax(
            section=(
                "Action:",
                SPACE,
                "```json",
                "\n",
                "[",
                _INDENT,
                CALLS,
                _LINE,
                "]",
                _LINE,
                "```",
            ),
            call=(BODY,),
            body=JsonObject("tool_name", "parameters"),
            separator=(",", _INDENT),
        ),
        spelled=("Action:",),
        stops=("<|END_OF_TURN_TOKEN|>",),
    ),
    "nemotron-v2": CallFormat(
        signs=("<TOOLCALL>",),
        syntax=_json_list(("<TOOLCALL>",), ("</TOOLCALL>",)),
        spelled=("</TOOLCALL>",),
        stops=("<SPECIAL_12>",),
    ),
    "apriel": CallFormat(
        signs=all_of("<tool_calls>", "[BEGIN FINAL RESPONSE]"),
        syntax=_json_list(("<tool_calls>",), ("</tool_calls>",)),
        spelled=("</tool_calls>",),
    ),
    "apertus": CallFormat(
        signs=all_of("<|tools_prefix|>"),
        syntax=_json_list(("<|tools_prefix|>",), name=""),
        control=True,
        stops=("<|tools_suffix|>", "<|assistant_end|>"),
    ),
    "firefunction": CallFormat(
        signs=all_of("functools["),
        syntax=CallSyntax((BODY,), JsonObject(), ("functools[", CALLS, "]"), _COMMA),
        spelled=("functools[",),
    ),
    "functionary-v3.1": CallFormat(
        signs=("<function=", "</function>", "start_header_id"),
        syntax=CallSyntax(("<function=", NAME, ">", BODY, "</function>")),
        spelled=("<function=", "</function>"),
        stops=_LLAMA_STOPS,
    ),
    "functionary-v3.2": CallFormat(
        signs=(">>>all",),
        syntax=_FUNCTIONARY,
        accepts=(_FUNCTIONARY, replace(_FUNCTIONARY, section=(">>>", CALLS))),
        spelled=(">>>",),
        answer=("all\n", BODY),
        stops=_LLAMA_STOPS,
    ),
    "gigachat-3.1": CallFormat(
        signs=all_of("<|function_call|>"),
        syntax=CallSyntax(("<|function_call|>", BODY), JsonObject(), single=True),
        control=True,
    ),
    "gigachat-3": CallFormat(
        signs=("function call", escape("<|role_sep|>")),
        syntax=CallSyntax(("function call<|role_sep|>\n", BODY), JsonObject(), single=True),
        # A call is a message of its own, so the separator does not end the turn.
        answer=(BODY, "<|message_sep|>"),
        before_calls=(Maybe("<|message_sep|>\n\n"),),
        control=True,
    ),
    "qwen-xml": CallFormat(
        signs=("<tool_call>", "<function=", "<parameter="),
        syntax=_QWEN,
        accepts=(_QWEN, _HERMES),
        markers=("<tool_call>", "</tool_call>"),
        spelled=("</tool_call>", *_XML_TAGS),
        stops=("<|im_end|>",),
    ),
    "glm": CallFormat(
        signs=("<tool_call>", "<arg_key>", "<arg_value>"),
        syntax=CallSyntax(
            ("<tool_call>", NAME, BODY, _LINE, "</tool_call>"), _keys_and_values("{}")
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
        accepts=(
            replace(_LLAMA, section=("<|python_tag|>", CALLS)),
            replace(
                _LFM2,
                section=("<|python_tag|>", Maybe("["), CALLS, Maybe("]")),
                body=Keywords(),
                offered_only=True,
            ),
            _LLAMA,
        ),
        bare="{",
        read=read_builtin,
        control=True,
        stops=_LLAMA_STOPS,
    ),
    "granite": CallFormat(
        signs=all_of("<|tool_call|>", "<|start_of_role|>"),
        syntax=_json_list(("<|tool_call|>", Maybe(" "))),
        answer=(Maybe("<response>"), BODY, "</response>"),
        markers=("<|tool_call|>",),
        spelled=("<response>", "</response>"),
    ),
    "lfm2": CallFormat(
        signs=(r"<\|tool_call_start\|>|List of tools: (<\|tool_list_start\|>)?\[",),
        syntax=_LFM2,
        accepts=(_LFM2, _json_list(("<|tool_call_start|>",), ("<|tool_call_end|>",))),
        control=True,
        stops=("<|im_end|>",),
    ),
}

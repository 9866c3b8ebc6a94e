"""How each family writes its reasoning."""

from collections.abc import Mapping
from typing import Any

from parsers.families.signs import all_of, hunyuan_tag
from parsers.harmony_header import CHANNEL, CONSTRAIN, END, MESSAGE, START
from parsers.syntax import (
    Maybe,
    ReasoningFormat,
    Slot,
)

NAME, BODY, SPACE = Slot.NAME, Slot.BODY, Slot.SPACE


def _tags(opener: str, closer: str, **fields: Any) -> ReasoningFormat:
    fields.setdefault("signs", all_of(opener, closer))
    return ReasoningFormat(open=opener, close=closer, spelled=(closer,), **fields)


_K3_ANSWER, _K3_ANSWER_END = "<|open|>response<|sep|>", "<|close|>response<|sep|>"
_MUSE_HEADER = (Maybe("<|start|>", "assistant"), SPACE, "to=")
_HARMONY = ReasoningFormat(
    signs=all_of(START, CHANNEL, MESSAGE),
    tokens=(START, END, CHANNEL, MESSAGE, "<|return|>", "<|call|>"),
    open=f"{CHANNEL}analysis{MESSAGE}",
    close=END,
    markers=(START, END, CHANNEL, CONSTRAIN, MESSAGE),
    control=True,
    stops=("<|return|>", "<|call|>"),
)

REASONING_FORMATS: Mapping[str, ReasoningFormat] = {
    "harmony": _HARMONY,
    "gemma": ReasoningFormat(
        signs=all_of("<|channel>", "<channel|>"),
        tokens=("<|channel>", "<channel|>"),
        open="<|channel>",
        label="thought",
        close="<channel|>",
        spelled=("<channel|>",),
        control=True,
        stops=("<turn|>", "<|tool_response>"),
    ),
    "mistral": _tags("[THINK]", "[/THINK]", control=True),
    "kimi-k3": ReasoningFormat(
        signs=all_of("<|open|>", "<|close|>", "<|sep|>"),
        open="<|open|>think<|sep|>",
        close="<|close|>think<|sep|>",
        other_closes=(_K3_ANSWER,),
        answer=(Maybe(_K3_ANSWER), BODY, _K3_ANSWER_END, "<|close|>message<|sep|>"),
        before_calls=(Maybe(_K3_ANSWER), Maybe(_K3_ANSWER_END)),
        control=True,
        stops=("<|end_of_msg|>",),
    ),
    "cohere": ReasoningFormat(
        signs=all_of("<|START_THINKING|>"),
        open="<|START_THINKING|>",
        close="<|END_THINKING|>",
        answer=(
            *(Maybe("<|START_RESPONSE|>"), Maybe("<|START_TEXT|>")),
            *(BODY, "<|END_RESPONSE|>", "<|END_TEXT|>"),
        ),
        control=True,
    ),
    "solar": ReasoningFormat(
        signs=all_of("<|begin|>", "<|think|>"),
        header="<|begin|>",
        open="<|think|>",
        close="<|end|>",
        answer=(Maybe(Maybe("<|begin|>", "assistant"), "<|content|>"), BODY, "<|end|>"),
        before_calls=(Maybe("<|begin|>", "assistant"),),
        control=True,
        stops=("<|flush|>", "<|calls|>"),
    ),
    "inkling": ReasoningFormat(
        signs=all_of("<|content_thinking|>"),
        header="<|message_model|>",
        open="<|content_thinking|>",
        close="<|end_message|>",
        answer=(Maybe(Maybe("<|message_model|>"), "<|content_text|>"), BODY, "<|end_message|>"),
        before_calls=(Maybe("<|message_model|>"), Maybe(NAME)),
        control=True,
        stops=("<|content_model_end_sampling|>",),
    ),
    "muse": ReasoningFormat(
        signs=all_of("to=self<|message|>"),
        header="<|start|>",
        open="to=self<|message|>",
        close="<|eom|>",
        answer=(Maybe(*_MUSE_HEADER, "user", "<|message|>"), BODY, "<|eom|>"),
        before_calls=(Maybe(*_MUSE_HEADER, NAME, "<|message|>"),),
        control=True,
        stops=("<|eot|>",),
    ),
    "apriel": ReasoningFormat(
        signs=all_of("[BEGIN FINAL RESPONSE]"),
        open="Here are my reasoning steps:",
        close="[BEGIN FINAL RESPONSE]",
        answer=(BODY, "[END FINAL RESPONSE]"),
        markers=("[BEGIN FINAL RESPONSE]", "[END FINAL RESPONSE]"),
        spelled=("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
        control=True,
        stops=("<|end|>",),
    ),
    "apertus": _tags("<|inner_prefix|>", "<|inner_suffix|>", control=True),
    "seed": _tags("<seed:think>", "</seed:think>"),
    "hunyuan": _tags("<think:opensource>", "</think:opensource>", signs=hunyuan_tag("think")),
    # A turn with no reasoning begins with the closing tag alone.
    "minimax-m3": _tags("<mm:think>", "</mm:think>", control=True),
    "k2-horizon": _tags(
        "<ifm|think>",
        "</ifm|think>",
        signs=all_of("ifm|think"),
        other_opens=("<ifm|think_fast>", "<ifm|think_faster>"),
        other_closes=("</ifm|think_fast>", "</ifm|think_faster>"),
    ),
    # MiniMax M1 and MiMo-VL reason in these tags, though their templates never name them.
    "think": _tags(
        "<think>", "</think>", signs=("</?think>|<beginning_of_sentence>|You are MiMo",)
    ),
}

"""A chat template, and the form in which it takes messages."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from enum import Enum, auto
from typing import Any

from parsers import ReasoningFormat
from runner.models.template.sandbox import MAX_LENGTH, SANDBOX

Json = dict[str, Any]

# Reasoning may have no field, and be a part of the content or lead it between its markers.
IN_PARTS, INLINE = "in parts", "inline"


class Preamble(Enum):
    """Where a template puts the text of a turn that also has calls."""

    BEFORE_CALLS = auto()
    AFTER_RESULTS = auto()
    ELSEWHERE = auto()  # or nowhere


class SchemaSupport(Enum):
    """The richest form of parameters that a template shows in full."""

    ANY = auto()
    NESTED = auto()  # no references or unions
    FLAT = auto()


@dataclass(frozen=True)
class TemplateCapabilities:
    """What a template can show. The defaults change nothing in a request."""

    standard_variables: bool = True  # or it needs `functions` and `datetime`, as FireFunction's
    string_content: bool = True  # or only lists of text parts
    optional_reasoning: bool = True  # or an assistant must have `reasoning_content`, if only empty

    system: bool = True
    system_in_loop: bool = True  # also when a user does not speak last
    system_alone: bool = True
    late_system: bool = True
    any_order: bool = True  # or user and assistant must alternate
    assistant_first: bool = True
    without_user: bool = True
    empty_answers: bool = True
    named_roles: tuple[str, ...] = ("system", "user", "assistant", "tool")  # whose `name` is shown

    tools: bool = True
    null_tools: bool = True  # or `tools` must be an empty list when there are none
    minimal_tools: bool = True  # without descriptions, types or parameters
    schemas: SchemaSupport = SchemaSupport.ANY
    string_enums: bool = True
    other_enums: bool = True  # of numbers, and `const`
    keyword_names: bool = True  # parameters that are named `type` or `description`
    untyped_values: bool = True  # or an object must have `additionalProperties`
    call_example: str = ""  # for a template that shows calls but not tools

    calls: bool = True
    object_arguments: bool = True  # or JSON text
    any_ids: bool = True  # or only those of 9 letters and digits
    parallel_calls: bool = True
    empty_content: str | None = ""  # of a turn with calls and no text
    preamble: Preamble = Preamble.BEFORE_CALLS
    reasoning_field: str = "reasoning_content"  # or IN_PARTS, or INLINE; empty if never shown
    reasoning_before_system: bool = True  # or a late system message ends the tool loop
    results: bool = True
    orphan_results: bool = True  # those whose call is missing


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    tokens: Mapping[str, str]  # bos_token, eos_token, ...
    style: ReasoningFormat | None = None

    def render(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json],
        caps: TemplateCapabilities,
        variables: Json,
        now: float = 0,
        max_length: int = MAX_LENGTH,
    ) -> str:
        """Each of a message's `tool_calls` is an `id`, a `name` and parsed `arguments`."""
        variables = {"documents": None, "add_generation_prompt": True, **variables, **self.tokens}
        variables["messages"] = [self._convert(dict(message), caps) for message in messages]
        listed = [{"type": "function", "function": function} for function in tools]
        variables["tools"] = listed if tools or not caps.null_tools else None
        if not caps.standard_variables:
            variables |= {"functions": to_json(listed), "datetime": f"{date.today():%b %d %Y}"}
        text = SANDBOX.render(self.source, variables, now, max_length)
        if caps.reasoning_field == INLINE and (style := self.style):
            # Inline reasoning replaces the empty block with which a template may begin a turn.
            start, end = re.escape(style.open + style.label), re.escape(style.close)
            text = re.sub(rf"{start}\s*{end}\s*(?={start})", "", text)
        return text

    def _convert(self, message: Json, caps: TemplateCapabilities) -> Json:
        text, reasoning = message["content"], message.pop("reasoning_content", "")
        if message["role"] == "assistant" and not caps.optional_reasoning:
            message["reasoning_content"] = ""
        if reasoning and caps.reasoning_field == INLINE and (style := self.style):
            text = f"{style.open}{style.label}\n{reasoning}\n{style.close}\n\n{text}"
        parts = [{"type": "text", "text": text}]
        message["content"] = text if caps.string_content else parts
        if "tool_call_id" in message:
            message["tool_call_id"] = _call_id(message["tool_call_id"], caps)
        if "tool_calls" in message:
            message["tool_calls"] = [_call(call, caps) for call in message["tool_calls"]]
            if not text and caps.empty_content is None:
                message["content"] = None
        if reasoning and caps.reasoning_field == IN_PARTS:
            message["content"] = [{"type": "thinking", "thinking": reasoning}, *parts]
        elif reasoning and caps.reasoning_field != INLINE:
            message[caps.reasoning_field] = reasoning
        return message


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _call(call: Json, caps: TemplateCapabilities) -> Json:
    arguments = call["arguments"] if caps.object_arguments else to_json(call["arguments"])
    function = {"name": call["name"], "arguments": arguments}
    return {"id": _call_id(call["id"], caps), "type": "function", "function": function}


def _call_id(call_id: str, caps: TemplateCapabilities) -> str:
    if caps.any_ids or (len(call_id) == 9 and call_id.isascii() and call_id.isalnum()):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]

"""Finds what a template supports, by rendering small conversations and searching the output."""

import re
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

from runner.models.card import EFFORTS, OFF
from runner.models.template.chat_template import (
    IN_PARTS,
    INLINE,
    ChatTemplate,
    Json,
    Preamble,
    SchemaSupport,
    TemplateCapabilities,
)
from tutti_proto.ipc import JobError, LimitExceeded


def _message(role: str, content: str, **fields: Any) -> Json:
    return {"role": role, "content": content, **fields}


def _object(**fields: Json) -> Json:
    described = {name: field | {"description": "Text."} for name, field in fields.items()}
    return {"type": "object", "properties": described, "required": list(fields)}


REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")
USUAL_EFFORTS = ("medium", "high", "low")
THINKING_ON: Json = {"enable_thinking": True, "thinking": True}
THINKING_OFF: Json = dict.fromkeys(THINKING_ON, False)
# How the templates that have none of the usual switches turn thinking off.
OTHER_SWITCHES: tuple[Json, ...] = (
    {"reasoning_effort": "no_think"},
    {"reasoning_effort": "none"},
    {"thinking_mode": "disabled"},
    {"thinking_budget": 0},
)
ONLY_TURNS_OFF = re.compile(r"if not enable_thinking *-?%\}")

# Each word that begins with Q is searched for in the output.
SYSTEM, LATE = _message("system", "Qsystem"), _message("system", "Qlate")
USER, AGAIN = _message("user", "Quser"), _message("user", "Qagain")
ANSWER = _message("assistant", "Qanswer")
CALL = {"id": "Qid000001", "name": "Qname", "arguments": {"Qkey": "Qvalue"}}
OTHER_CALL = CALL | {"id": "Qid000002", "arguments": {"Qkey": "Qother"}}
TEXT = {"type": "string"}
TOOL = {"name": "Qname", "description": "Qtool", "parameters": _object(Qkey=TEXT)}
MINIMAL_TOOLS: list[Json] = [
    {"name": "Qbare"},
    {"name": "Qempty", "parameters": {"type": "object"}},
    {"name": "Qa", "parameters": {"type": "object", "properties": {"a": {}}, "required": ["a"]}},
]
ITEMS = {"type": "array", "items": _object(Qitem=TEXT)}
SCHEMAS = {
    SchemaSupport.ANY: _object(
        a={"$ref": "#/$defs/A"},
        b={"anyOf": [_object(Qunion=TEXT), {"type": "null"}]},
        c=ITEMS,
        d={"type": ["string", "null"]},
    )
    | {"$defs": {"A": _object(Qnested=TEXT)}},
    SchemaSupport.NESTED: _object(a=_object(Qnested=TEXT), b=_object(Qunion=TEXT), c=ITEMS),
}


class TemplateProbe:
    """Each trial uses the findings before it, so that one weakness is not taken for another.

    A failed trial gives no text: the template's error belongs to the request that meets it.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._runnable = bool(template.source)
        self._now = time.time()  # fixed, or a clock in the prompt would make any two differ
        self._caps = TemplateCapabilities()
        self._choose("standard_variables", [USER], "Quser")
        self._choose("string_content", [USER], "Quser")
        self._choose("null_tools", [USER], "Quser", tools=())
        self._choose("optional_reasoning", [USER, ANSWER, AGAIN], "Qanswer")

    @cached_property
    def capabilities(self) -> TemplateCapabilities:
        # A template that needs a request's own variables would seem to support nothing.
        if "Quser" not in self._render([USER]) + self._render([USER], ()):
            return TemplateCapabilities()
        self._probe_roles()
        self._probe_calls()
        self._probe_tool_loop()
        self._probe_names()
        self._probe_tools()
        return self._caps if self._runnable else TemplateCapabilities()

    @cached_property
    def thinking_off(self) -> Json:
        """The variables that switch thinking off."""
        closes = self._template.style.closes if self._template.style else ()

        def skips(switches: Json) -> bool:
            return self._prompt(switches).rstrip().endswith(closes)

        high = {"reasoning_effort": "high"}
        if not closes or skips(THINKING_ON | high) or skips(THINKING_OFF | high):
            return THINKING_OFF
        return next(filter(skips, (THINKING_OFF | other for other in OTHER_SWITCHES)), THINKING_OFF)

    @cached_property
    def toggleable(self) -> bool:
        on, off = self._prompt(THINKING_ON), self._prompt(THINKING_OFF)
        return self.thinking_off != THINKING_OFF or bool(on and off and on != off)

    @cached_property
    def efforts(self) -> tuple[str, ...]:
        """One level for each prompt that `reasoning_effort` can give."""
        quoted = re.findall(r"""['"](\w+)(?=['"])""", self._template.source)
        named = [effort for effort in (*USUAL_EFFORTS, *EFFORTS[1:]) if effort in quoted]
        prompts: dict[str, str] = {}
        for effort in dict.fromkeys([*named, *USUAL_EFFORTS]):
            if prompt := self._prompt(THINKING_ON, reasoning_effort=effort):
                prompts.setdefault(prompt, effort)
        return tuple(e for e in EFFORTS if e in prompts.values()) if len(prompts) > 1 else ()

    @cached_property
    def default_effort(self) -> str:
        # Copies edited for llama.cpp count on it to set the switch, and so have no default.
        source = self._template.source
        edited = 0 < len(ONLY_TURNS_OFF.findall(source)) == source.count("enable_thinking")
        if self.toggleable and not edited and self._prompt({}) == self._prompt(self.thinking_off):
            return OFF
        same = [
            e
            for e in self.efforts
            if self._prompt(THINKING_ON, reasoning_effort=e) == self._prompt(THINKING_ON)
        ]
        return usual_effort(self.efforts, *same)

    def turn_end(self, markers: Collection[str], stops: Collection[str]) -> str | None:
        """The marker that follows an answer, if none of the known stops does."""
        gap = _between(self._render([USER, ANSWER, AGAIN], (), {}), "Qanswer", "Qagain")
        if any(stop in gap for stop in stops):
            return None
        marker = max(filter(gap.lstrip().startswith, markers), key=len, default=None)
        # Some formats end their reasoning with the same marker, and go on.
        turn = self._render([USER, ANSWER | dict.fromkeys(REASONING_FIELDS, "Qthought")], (), {})
        return None if marker and marker in _between(turn, "Qthought", "Qanswer") else marker

    def _probe_roles(self) -> None:
        self._check("system", [SYSTEM, USER], "Qsystem", "Quser")
        self._check("system_in_loop", [SYSTEM, USER, ANSWER], "Qsystem")
        self._check("system_alone", [SYSTEM], "Qsystem")
        self._check("any_order", [USER, AGAIN], "Quser", "Qagain")
        self._check("empty_answers", [USER, _message("assistant", ""), AGAIN], "Qagain")
        late = self._render([SYSTEM, USER, ANSWER, AGAIN, LATE])
        self._set(late_system=_in_order(late, "Qsystem", "Qagain", "Qlate"))

    def _probe_calls(self) -> None:
        loop = [USER, *self._calls(CALL)]
        for objects, empty in product((True, False), ("", None)):
            text = self._render(loop, object_arguments=objects, empty_content=empty)
            # An object that is printed without `tojson` comes out as Python writes it.
            if "Qvalue" in text and "{'Qkey'" not in text:
                self._set(object_arguments=objects, empty_content=empty)
                break
        with_none = self._render(loop, empty_content=None)
        if "Qvalue" in with_none and len(with_none) < len(self._render(loop)):
            self._set(empty_content=None)  # an empty string gave a turn of its own
        self._check("calls", loop, "Qvalue")
        self._check("results", loop, "Qresult0")
        orphan = _message("tool", "Qorphan", tool_call_id=OTHER_CALL["id"])
        places = ([orphan, ANSWER, AGAIN], [*loop, orphan], [USER, ANSWER, orphan])
        texts = [self._render(place) for place in places]
        # Some templates close a run of results only when it has as many as there were calls.
        closed = texts[-1].endswith(self._render(loop).partition("Qresult0")[2])
        self._set(orphan_results=closed and all("Qorphan" in text for text in texts))
        long_id = self._calls(CALL | {"id": "call_of_any_length"})
        self._choose("any_ids", [USER, *long_id], "Qvalue")
        both = self._calls(CALL, OTHER_CALL)
        self._check("parallel_calls", [USER, *both], "Qvalue", "Qother", "Qresult1")

    def _probe_tool_loop(self) -> None:
        text = self._render([USER, *self._calls(CALL, text="Qpreamble")])
        if _in_order(text, "Qresult0", "Qpreamble"):
            self._set(preamble=Preamble.AFTER_RESULTS)
        elif not _in_order(text, "Qpreamble", "Qvalue"):
            self._set(preamble=Preamble.ELSEWHERE)
        calls = self._calls(CALL)
        if not self._render([USER, *calls, AGAIN]):
            self._set(any_order=False)
        late = self._render([USER, *calls, LATE])
        # A template that counts turns may count a system message too.
        if not self._caps.any_order or not _in_order(late, "Qresult0", "Qlate"):
            self._set(late_system=False)
        self._check("assistant_first", [*calls, AGAIN], "Qvalue")
        self._check("without_user", calls, "Qvalue")

        loop = [USER, *self._calls(CALL, reasoning_content="Qthought")]
        places = (*REASONING_FIELDS, IN_PARTS, INLINE)
        shown = (p for p in places if _shows_reasoning(self._render(loop, reasoning_field=p), p))
        self._set(reasoning_field=next(shown, ""))
        if self._caps.reasoning_field:
            last = LATE if self._caps.late_system else AGAIN
            self._check("reasoning_before_system", [*loop, last], "Qthought")

    def _probe_names(self) -> None:
        # Messages that are joined or moved for the template's sake would lose their names.
        caps = self._caps
        kept = [SYSTEM] if caps.late_system else []
        kept += [USER, ANSWER] if caps.any_order else []
        kept += [_message("tool", "", tool_call_id=CALL["id"])] if caps.orphan_results else []
        text = self._render([message | {"name": f"Qnamed{message['role']}"} for message in kept])
        self._set(named_roles=tuple(role for role in caps.named_roles if f"Qnamed{role}" in text))

    def _probe_tools(self) -> None:
        if "Qtool" not in self._render([USER]):
            self._set(tools=False, call_example=self._call_example())
            return
        self._set(minimal_tools="Qbare" in self._render([USER], MINIMAL_TOOLS))
        self._set(untyped_values=self._shows_schema(_object(a=_object()), "Qtool"))
        self._set(string_enums=self._shows_schema(_object(a=TEXT | {"enum": ["Qenum"]}), "Qenum"))
        numbers = _object(a={"type": "integer", "enum": [70701]}, b=TEXT | {"const": "Qconst"})
        self._set(other_enums=self._shows_schema(numbers, "70701", "Qconst"))
        keyword = {"type": "object", "properties": {"type": TEXT | {"description": "Qnote"}}}
        self._set(keyword_names=self._shows_schema(keyword | {"required": []}, "Qnote"))
        words = ("Qnested", "Qunion", "Qitem")
        shown = (level for level, schema in SCHEMAS.items() if self._shows_schema(schema, *words))
        self._set(schemas=next(shown, SchemaSupport.FLAT))

    def _shows_schema(self, schema: Json, *words: str) -> bool:
        text = self._render([USER], [TOOL | {"parameters": schema}])
        return all(word in text for word in words)

    def _call_example(self) -> str:
        """What the template writes for a call in the place of an answer."""
        before, _, after = self._render([USER, ANSWER, AGAIN], ()).partition("Qanswer")
        example, _ = self._calls(CALL | {"name": "FUNCTION", "arguments": {"PARAMETER": "VALUE"}})
        text = self._render([USER, example, AGAIN], ())
        if not self._caps.calls or not text.startswith(before):
            return ""
        # Some templates do not end a turn of calls as they end an answer.
        endings = (after[tag.start() :] for tag in re.finditer(r"^|[<\[]", after))
        return text.removeprefix(before).removesuffix(next(filter(text.endswith, endings), ""))

    def _calls(self, *calls: Json, text: str = "", **fields: str) -> list[Json]:
        """A turn of calls and its results, each as plain text if the template cannot show it."""
        turn = _message("assistant", text, tool_calls=calls, **fields)
        if not self._caps.calls:
            turn = _message("assistant", f"{text}{calls}", **fields)
        if not (self._caps.calls and self._caps.results):
            return [turn, _message("user", "Qresult0 Qresult1")]
        return [turn] + [
            _message("tool", f"Qresult{i}", tool_call_id=call["id"], name=call["name"])
            for i, call in enumerate(calls)
        ]

    def _check(self, name: str, messages: list[Json], *words: str) -> None:
        text = self._render(messages)
        self._set(**{name: all(word in text for word in words)})

    def _choose(self, name: str, messages: list[Json], word: str, **inputs: Any) -> None:
        """Switch a capability off if the word is shown only in the other form of messages."""
        if word not in self._render(messages, **inputs):
            inputs[name] = False
            self._set(**{name: word not in self._render(messages, **inputs)})

    def _set(self, **found: Any) -> None:
        self._caps = replace(self._caps, **found)

    def _prompt(self, switches: Json, **variables: str) -> str:
        return self._render([USER], (), switches | variables)

    def _render(
        self,
        messages: list[Json],
        tools: Sequence[Json] = (TOOL,),
        variables: Json = THINKING_ON,
        **trial: Any,
    ) -> str:
        try:
            if self._runnable:
                caps = replace(self._caps, **trial)
                return self._template.render(messages, tools, caps, variables, self._now)
        except JobError as error:
            # After a limit, every further trial would take as long.
            self._runnable = not isinstance(error, LimitExceeded)
        return ""


def usual_effort(efforts: Sequence[str], *wanted: str) -> str:
    """The level at which a model thinks: a wanted one if it has that, or else a middling one."""
    offered = efforts or EFFORTS[1:]
    return next(effort for effort in (*wanted, *USUAL_EFFORTS, *offered) if effort in offered)


def _shows_reasoning(text: str, place: str) -> bool:
    """Whether the reasoning is shown before the call, as the model would have written it."""
    before, _, after = text.partition("Quser")[2].partition("Qthought")
    if place == INLINE and re.search(r"(<\w+>).*\1", before, re.DOTALL):
        return False  # the template has written a block of its own
    return "Qvalue" in after and after[0] not in "'\""  # or it printed the parts as data


def _between(text: str, first: str, second: str) -> str:
    return text.partition(first)[2].partition(second)[0]


def _in_order(text: str, *words: str) -> bool:
    places = [text.find(word) for word in words]
    return -1 not in places and places == sorted(places)

"""Learns a template's abilities, by rendering small conversations and seeing what comes out."""

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any

from runner.models.sandbox import Overrun, TemplateFailed
from runner.prompts.conversation import Call, Conversation, Effort, Json, Tool, Turn
from runner.prompts.template.abilities import IN_PARTS, INLINE, Abilities, Preamble, Schemas

Fill = Callable[[Conversation, Abilities], str]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")
REASONING_PLACES = (*REASONING_FIELDS, IN_PARTS, INLINE)

SYSTEM, REMINDER = Turn("system", "Qsystem"), Turn("system", "Qreminder")
USER, ANSWER, AGAIN = Turn("user", "Quser"), Turn("assistant", "Qanswer"), Turn("user", "Qagain")
CALL = Call("Qid000001", "Qname", {"Qkey": "Qvalue"}, "", "Qresult")
OTHER_CALL = Call("Qid000002", "Qname", {"Qkey": "Qother"}, "", "Qsecond")
CALLING = Turn("assistant", calls=(CALL,))
EXAMPLE = Turn("assistant", calls=(Call(CALL.id, "FUNCTION", {"PARAMETER": "VALUE"}, ""),))


def _object(**fields: Json) -> Json:
    return {"type": "object", "properties": fields, "required": list(fields)}


TEXT = {"type": "string", "description": "Text."}
TOOL = Tool("Qname", "Qtool", _object(Qkey=TEXT))
BARE_TOOLS = (Tool("Qbare"), Tool("Qempty", "", {"type": "object"}), Tool("Qa", "", _object(a={})))
RICH_SCHEMA = _object(
    a={"$ref": "#/$defs/A"},
    b={"anyOf": [_object(Qunion=TEXT), {"type": "null"}]},
    c={"type": "array", "items": _object(Qitem=TEXT)},
    d={"type": ["string", "null"]},
) | {"$defs": {"A": _object(Qnested=TEXT)}}


def probe(fill: Fill) -> Abilities:
    try:
        return Probe(fill).can
    except Overrun:  # each further trial would take as long
        return Abilities()


class Probe:
    """Each finding is used by the trials after it, so one weakness is not taken for another."""

    def __init__(self, fill: Fill) -> None:
        self._fill = fill
        self.can = Abilities()
        self._choose("string_content", (True, False), [USER], "Quser")
        if "Quser" not in self._render([USER]) + self._render([USER], ()):
            return  # it may need a request's own variables, and would seem to be able to do nothing
        self._choose("no_tools", (None, ()), [USER], "Quser", tools=())
        self._choose("bare_answers", (True, False), [USER, ANSWER, AGAIN], "Qanswer")
        self._roles()
        self._calls()
        self._around_calls()
        self._tools()

    def _roles(self) -> None:
        self._choose("system", (True, False), [SYSTEM, USER], "Qsystem", "Quser")
        self._choose("system_in_loop", (True, False), [SYSTEM, USER, ANSWER], "Qsystem")
        self._choose("system_alone", (True, False), [SYSTEM], "Qsystem")
        self._choose("any_order", (True, False), [USER, AGAIN], "Quser", "Qagain")
        late = self._render([SYSTEM, USER, ANSWER, AGAIN, REMINDER])
        self._learn(late_system=_in_order(late, "Qsystem", "Qagain", "Qreminder"))

    def _calls(self) -> None:
        loop = [USER, CALLING]
        for objects, empty in product((True, False), ("", None)):
            text = self._render(loop, object_arguments=objects, empty_content=empty)
            # An object that is printed without `tojson` comes out as Python writes it.
            if "Qvalue" in text and "{'Qkey'" not in text:
                self._learn(object_arguments=objects, empty_content=empty)
                break
        with_none = self._render(loop, empty_content=None)
        if "Qvalue" in with_none and len(with_none) < len(self._render(loop)):
            self._learn(empty_content=None)  # an empty string gave a turn of its own
        self._choose("calls", (True, False), loop, "Qvalue")
        self._choose("results", (True, False), loop, "Qresult")
        stray = Turn("tool", "Qresult", call_id=CALL.id, name=CALL.name)
        self._choose("stray_results", (True, False), [USER, ANSWER, stray], "Qresult")

        long_id = replace(CALLING, calls=(replace(CALL, id="call_of_any_length"),))
        self._choose("any_ids", (True, False), [USER, long_id], "Qvalue")
        both = replace(CALLING, calls=(CALL, OTHER_CALL))
        self._choose("parallel_calls", (True, False), [USER, both], "Qvalue", "Qother", "Qsecond")

    def _around_calls(self) -> None:
        text = self._render([USER, replace(CALLING, content="Qpreamble")])
        if _in_order(text, "Qresult", "Qpreamble"):
            self._learn(preamble=Preamble.AFTER_RESULTS)
        elif not _in_order(text, "Qpreamble", "Qvalue"):
            self._learn(preamble=Preamble.ELSEWHERE)
        if not self._render([USER, CALLING, AGAIN]):
            self._learn(any_order=False)
        reminded = self._render([USER, CALLING, REMINDER])
        # A template that counts turns may count a reminder too.
        if not self.can.any_order or not _in_order(reminded, "Qresult", "Qreminder"):
            self._learn(late_system=False)
        self._choose("assistant_first", (True, False), [CALLING, AGAIN], "Qvalue")
        self._choose("without_user", (True, False), [CALLING], "Qvalue")
        self._choose("empty_answers", (True, False), [USER, Turn("assistant"), AGAIN], "Qagain")

        loop = [USER, replace(CALLING, reasoning="Qthought")]
        shown = (p for p in REASONING_PLACES if _thinks(self._render(loop, reasoning_field=p), p))
        self._learn(reasoning_field=next(shown, ""))
        self._learn(reasoning_past_reminders="Qthought" in self._render([*loop, REMINDER]))

    def _tools(self) -> None:
        if "Qtool" not in self._render([USER]):
            self._learn(tools=False, call_example=self._call_example())
            return
        self._choose("bare_tools", (True, False), [USER], "Qbare", tools=BARE_TOOLS)
        rich = (Tool("Qrich", "Rich.", RICH_SCHEMA),)
        for schemas in Schemas:
            text = self._render([USER], rich, schemas=schemas)
            if schemas is Schemas.FLAT or all(w in text for w in ("Qnested", "Qunion", "Qitem")):
                self._learn(schemas=schemas)
                return

    def _call_example(self) -> str:
        """What the template writes for a call in the place of an answer."""
        before, _, after = self._render([USER, ANSWER, AGAIN], ()).partition("Qanswer")
        text = self._render([USER, EXAMPLE, AGAIN], (), any_order=True)
        if not self.can.calls or not text.startswith(before):
            return ""
        # Some templates do not end a turn of calls as they end an answer.
        endings = (after[tag.start() :] for tag in re.finditer(r"^|[<\[]", after))
        return text.removeprefix(before).removesuffix(next(filter(text.endswith, endings), ""))

    def _choose(
        self,
        ability: str,
        values: tuple[Any, ...],
        turns: list[Turn],
        *words: str,
        tools: tuple[Tool, ...] = (TOOL,),
    ) -> None:
        """Take the first value with which all of the words are shown, if there is one."""
        for value in values:
            text = self._render(turns, tools, **{ability: value})
            if all(word in text for word in words):
                self._learn(**{ability: value})
                return

    def _learn(self, **found: Any) -> None:
        self.can = replace(self.can, **found)

    def _render(self, turns: list[Turn], tools: tuple[Tool, ...] = (TOOL,), **trial: Any) -> str:
        conversation = Conversation(tuple(turns), tools, effort=Effort(thinking=True))
        try:
            return self._fill(conversation, replace(self.can, **trial))
        except Overrun:
            raise
        except TemplateFailed:
            return ""


def _thinks(text: str, place: str) -> bool:
    """Whether the reasoning is shown before the call, as the model would have written it."""
    before, _, after = text.partition("Quser")[2].partition("Qthought")
    if place == INLINE and re.search(r"(<\w+>).*\1", before, re.DOTALL):
        return False  # the template has written a block of its own
    return "Qvalue" in after and after[0] not in "'\""  # or it printed the parts as data


def _in_order(text: str, *words: str) -> bool:
    places = [text.find(word) for word in words]
    return -1 not in places and places == sorted(places)

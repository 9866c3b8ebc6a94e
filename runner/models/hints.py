"""What a chat template shows of its model, when tiny conversations are rendered with it."""

import re
import time
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

from runner.models.card import EFFORTS, OFF
from runner.models.sandbox import SANDBOX, Overrun, TemplateFailed

SWITCHES = ("enable_thinking", "thinking")  # the template variables that switch thinking
_USUAL_EFFORTS = ("medium", "high", "low")
_QUESTION = {"role": "user", "content": "Qquestion"}
_ANSWER = {"role": "assistant", "content": "Qanswer"}
_THOUGHT, _THOUGHT_FIELDS = "Qthought", ("reasoning_content", "reasoning", "thinking")
_ONLY_TURNS_OFF = re.compile(r"if not enable_thinking *-?%\}")


def usual_effort(efforts: Sequence[str], *wanted: str) -> str:
    """The level at which a model thinks: a wanted one if it has that, or else a middling one."""
    offered = efforts or EFFORTS[1:]
    return next(effort for effort in (*wanted, *_USUAL_EFFORTS, *offered) if effort in offered)


class TemplateHints:
    """A template that fails shows nothing: its error belongs to the request that meets it."""

    def __init__(self, source: str, tokens: Mapping[str, str]) -> None:
        self._source = source
        self._tokens = tokens
        # One moment for all trials, or a clock in the prompt would make any two differ.
        self._now = time.time()

    @cached_property
    def toggleable(self) -> bool:
        on, off = self._prompt(thinking=True), self._prompt(thinking=False)
        return bool(on and off and on != off)

    @cached_property
    def efforts(self) -> tuple[str, ...]:
        """One level for each prompt that `reasoning_effort` can give."""
        named = [
            e for e in (*_USUAL_EFFORTS, *EFFORTS[1:]) if re.search(f"['\"]{e}['\"]", self._source)
        ]
        prompts: dict[str, str] = {}
        for effort in dict.fromkeys([*named, *_USUAL_EFFORTS]):
            if prompt := self._prompt(thinking=True, reasoning_effort=effort):
                prompts.setdefault(prompt, effort)
        return tuple(e for e in EFFORTS if e in prompts.values()) if len(prompts) > 1 else ()

    @cached_property
    def default_effort(self) -> str:
        if self.toggleable and self._off_by_default():
            return OFF
        unasked = self._prompt(thinking=True)
        same = [
            e for e in self.efforts if self._prompt(thinking=True, reasoning_effort=e) == unasked
        ]
        return usual_effort(self.efforts, *same)

    def turn_end(self, markers: Collection[str], stops: Collection[str]) -> str | None:
        """The marker that follows an answer, if none of the known stops does."""
        history = self._render([_QUESTION, _ANSWER, _QUESTION])
        gap = _between(history, _ANSWER["content"], _QUESTION["content"])
        if any(stop in gap for stop in stops):
            return None
        marker = max(filter(gap.lstrip().startswith, markers), key=len, default=None)
        # Some formats end their reasoning with the same marker, and go on.
        turn = self._render([_QUESTION, _ANSWER | dict.fromkeys(_THOUGHT_FIELDS, _THOUGHT)])
        return None if marker and marker in _between(turn, _THOUGHT, _ANSWER["content"]) else marker

    def _off_by_default(self) -> bool:
        # Copies edited for llama.cpp count on it to set the switch, and so have no default.
        if "enable_thinking" in self._source:
            unedited = _ONLY_TURNS_OFF.sub("", self._source)
            if "enable_thinking" not in unedited:
                return False
        return self._render([_QUESTION]) == self._prompt(thinking=False)

    def _prompt(self, thinking: bool, **variables: str) -> str:
        return self._render([_QUESTION], **dict.fromkeys(SWITCHES, thinking), **variables)

    def _render(self, messages: list[dict[str, str]], **variables: Any) -> str:
        variables |= {**self._tokens, "messages": messages, "add_generation_prompt": True}
        try:
            return SANDBOX.render(self._source, variables, self._now) if self._source else ""
        except Overrun:
            self._source = ""  # every further trial would take as long
            return ""
        except TemplateFailed:
            return ""


def _between(text: str, first: str, second: str) -> str:
    return text.partition(first)[2].partition(second)[0]

"""What a chat template shows of its model, when tiny conversations are rendered with it."""

import re
from collections.abc import Collection, Mapping
from datetime import datetime
from functools import cached_property
from typing import Any

import jinja2

from runner.models.card import EFFORTS, OFF
from runner.models.jinja import sandbox

SWITCHES = ("enable_thinking", "thinking")  # the template variables that switch thinking
_USUAL_EFFORTS = ("medium", "high", "low")
_QUESTION = {"role": "user", "content": "Qquestion"}
_ANSWER = {"role": "assistant", "content": "Qanswer"}
_ONLY_TURNS_OFF = re.compile(r"if not enable_thinking *-?%\}")


class TemplateHints:
    """A template that fails shows nothing: its error belongs to the request that meets it."""

    def __init__(self, source: str, tokens: Mapping[str, str]) -> None:
        self._source = source
        # One moment for all trials, or a clock in the prompt would make any two differ.
        self._variables = {**tokens, "strftime_now": datetime.now().strftime}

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
        usual = [effort for effort in _USUAL_EFFORTS if effort in self.efforts]
        return [*same, *usual, *self.efforts, "medium"][0]

    def turn_end(self, markers: Collection[str]) -> str | None:
        """The marker that follows an answer."""
        after = self._render([_QUESTION, _ANSWER, _QUESTION]).partition(_ANSWER["content"])[2]
        return max(filter(after.lstrip().startswith, markers), key=len, default=None)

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
        try:
            return self._template.render(
                self._variables, messages=messages, add_generation_prompt=True, **variables
            )
        except Exception:
            return ""

    @cached_property
    def _template(self) -> jinja2.Template:
        try:
            return sandbox().from_string(self._source)
        except Exception:
            return sandbox().from_string("")

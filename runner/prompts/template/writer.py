"""A conversation, written by the model's own template."""

import re
from dataclasses import replace

from parsers import REASONING_FORMATS, Opening
from runner.engines.tokenizer import Span, Tokenizer
from runner.errors import InvalidRequest
from runner.models.hints import SWITCHES
from runner.models.profile import Profile
from runner.models.sandbox import SANDBOX, TemplateFailed
from runner.prompts.conversation import Conversation, Effort, Json, Prefill, Turn, paragraphs
from runner.prompts.prompt import Draft
from runner.prompts.template.abilities import Abilities
from runner.prompts.template.messages import to_messages
from runner.prompts.template.probe import probe
from runner.prompts.template.shield import CUT, Shield, unguard
from runner.prompts.template.tools import fit_tool, tool_json
from runner.prompts.template.turns import fit_turns
from runner.prompts.thoughts import split_opening

COMPARED = re.compile(r"""[=!]=\s*['"](\w+)['"]""", re.ASCII)
NO_TEMPLATE = (
    "This model has no chat template, so it cannot take messages. "
    "Send a prompt to /v1/completions, or serve the model's instruction-tuned variant."
)


class TemplateWriter:
    def __init__(self, profile: Profile, tokenizer: Tokenizer) -> None:
        self._profile = profile
        self._style = style = REASONING_FORMATS.get(profile.reasoning_format or "")
        # Where the reasoning tags are no tokens, a request's must still not pass for a template's.
        self._shield = Shield({*tokenizer.markers, *((style.open, style.close) if style else ())})
        # A guard would hide an option's value, such as `think`, from a template that tests for it.
        self._compared = [
            w for w in COMPARED.findall(profile.template) if w not in tokenizer.markers
        ]
        self._can = probe(self._fill) if profile.template else Abilities()

    def write(self, conversation: Conversation) -> Draft:
        if not self._profile.template:
            raise InvalidRequest(NO_TEMPLATE, "model")
        try:
            if conversation.prefill:
                settled, text, opening = self._continue(conversation, conversation.prefill)
            else:
                text = self._fill(conversation, self._can)
                settled, opening = split_opening(text, self._style)
        except TemplateFailed as error:
            raise InvalidRequest(
                f"The model's chat template failed on this request: {unguard(str(error))}",
                "messages",
            ) from None
        spans = self._shield.spans(text)
        return Draft(spans, opening, (_head_length(conversation, spans), len(unguard(settled))))

    def _continue(self, conversation: Conversation, prefill: Prefill) -> tuple[str, str, Opening]:
        """The prompt before the message that is continued, the whole of it, and its opening."""
        if not self._style:
            prefill = Prefill("", paragraphs(prefill.reasoning, prefill.content), False)
        if prefill.reasoning or prefill.within_reasoning:
            conversation = replace(conversation, effort=replace(conversation.effort, thinking=True))
        guarded = self._shield.guard(prefill)
        text = self._cut_message(conversation, guarded) or self._append(conversation, guarded)
        opening = Opening.WITHIN_REASONING if prefill.within_reasoning else Opening.WITHIN_CONTENT
        said = text.rfind(guarded.reasoning.strip() or guarded.content.strip())
        return split_opening(text[:said], self._style)[0], text, opening

    def _cut_message(self, conversation: Conversation, prefill: Prefill) -> str:
        """Let the template write the message, and cut at its end. Empty if it leaves text out."""
        thinks = prefill.reasoning or prefill.within_reasoning
        if thinks and not self._can.reasoning_field:
            return ""
        if prefill.within_reasoning:
            last = Turn("assistant", reasoning=prefill.reasoning + CUT)
        else:
            last = Turn("assistant", prefill.content + CUT, prefill.reasoning)
        try:
            text, cut, _ = self._fill(conversation, self._can, last).partition(CUT)
        except TemplateFailed:
            return ""
        return text if cut and prefill.reasoning.strip() in text else ""

    def _append(self, conversation: Conversation, prefill: Prefill) -> str:
        """Write the message after the generation prompt, as the model would have."""
        text = self._fill(conversation, self._can)
        settled, opening = split_opening(text, style := self._style)
        if style and (
            prefill.reasoning or prefill.within_reasoning or opening is Opening.REASONING
        ):
            if opening is not Opening.REASONING:
                text = f"{settled}{style.open}{style.label}\n"
            text += prefill.reasoning + ("" if prefill.within_reasoning else f"\n{style.close}\n\n")
        return text + prefill.content

    def _fill(self, conversation: Conversation, can: Abilities, last: Turn | None = None) -> str:
        """The template's output, guards and all. `last` is guarded already, and ends the prompt."""
        guard = self._shield.guard
        turns = guard(conversation.turns) + ((last,) if last else ())
        tools = guard(tuple(fit_tool(tool, can) for tool in conversation.tools))
        fitted = fit_turns(turns, tools, can, call_tags=self._profile.call_format == "hermes")
        variables: Json = {"documents": None}
        for name, value in conversation.options.items():
            variables[name] = value if value in self._compared else guard(value)
        variables |= _effort_variables(conversation.effort)
        variables |= {
            **self._profile.template_tokens,
            "messages": to_messages(fitted, can, self._style),
            "add_generation_prompt": last is None,
            "tools": [tool_json(tool, can) for tool in tools if can.tools] or can.no_tools,
        }
        return SANDBOX.render(self._profile.template, variables)


def _effort_variables(effort: Effort) -> Json:
    variables: Json = {"reasoning_effort": effort.level} if effort.level else {}
    if effort.thinking is not None:
        variables |= dict.fromkeys(SWITCHES, effort.thinking)
    return variables


def _head_length(conversation: Conversation, spans: list[Span]) -> int:
    """Where the first message after the instructions and tools is written, or 0."""
    start = len(conversation.instructions)
    if not (start or conversation.tools) or start == len(conversation.turns):
        return 0
    said, offset = conversation.turns[start].content.strip(), 0
    for text, literal in spans:
        if literal and said and (text.rstrip().endswith(said) or text.lstrip().startswith(said)):
            return offset
        offset += len(text)
    return 0

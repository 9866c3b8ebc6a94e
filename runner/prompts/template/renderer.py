"""A conversation, rendered by the model's own template."""

import re
from dataclasses import replace

from parsers import REASONING_FORMATS, Opening
from runner.engines.tokenizer import Span, Tokenizer
from runner.errors import InvalidRequest
from runner.models.profile import Profile
from runner.models.template.chat_template import ChatTemplate
from runner.models.template.named import NAMED_TEMPLATES
from runner.models.template.probe import THINKING_ON, TemplateProbe
from runner.prompts.conversation import Continuation, Conversation, Turn, paragraphs, with_speaker
from runner.prompts.limits import PromptLimits
from runner.prompts.prompt import PromptText
from runner.prompts.reasoning import split_opening
from runner.prompts.template.escaping import CUT, SEPARATOR, Escaper, unescape
from runner.prompts.template.tools import disguise_keywords, fit_tool, tool_json
from runner.prompts.template.turns import fit_turns, show_response_format, to_messages
from tutti_proto.ipc import JobError

COMPARED = re.compile(r"""[=!]=\s*['"](\w+)['"]""", re.ASCII)
SWITCH = re.compile(r"""['"](/\w+)['"] in """, re.ASCII)  # such as `/think` in a system message
NO_TEMPLATE = (
    "This model has no chat template, so it cannot take messages. "
    "Send a prompt to /v1/completions, or serve the model's instruction-tuned variant."
)
UNKNOWN_NAME = (
    "This model's chat template is only the text {!r:.60}, and the formats known by name are "
    f"{', '.join(NAMED_TEMPLATES)}. "
    "Send a prompt to /v1/completions, or serve a copy of the model that has its Jinja template."
)


class TemplateRenderer:
    def __init__(self, source: str, profile: Profile, tokenizer: Tokenizer) -> None:
        self._call_format = profile.call_format
        self._style = style = REASONING_FORMATS.get(profile.reasoning_format or "")
        # Where the reasoning tags are no tokens, a request's must still not pass for a template's.
        tags = (*style.opens, *style.closes) if style else ()
        spelled = [tag for tag in tags if not any(marker in tag for marker in tokenizer.markers)]
        self._escaper = Escaper({*tokenizer.markers, *spelled})
        # Escaping would hide an option's value, such as `think`, from a template that tests for it.
        self._compared = [w for w in COMPARED.findall(source) if w not in tokenizer.markers]
        self._switches = SWITCH.findall(source)
        self._template = ChatTemplate(source, profile.template_tokens, style)
        probe = TemplateProbe(self._template)
        self._caps, self._thinking_off = probe.capabilities, probe.thinking_off

    def render(self, conversation: Conversation, limits: PromptLimits) -> PromptText:
        if not re.search(r"\{[{%]", source := self._template.source.strip()):
            raise InvalidRequest(UNKNOWN_NAME.format(source) if source else NO_TEMPLATE, "model")
        conversation = self._fit(conversation, limits)
        try:
            if conversation.continuation:
                text, stable, opening = self._continue(
                    conversation, conversation.continuation, limits
                )
            else:
                text = self._fill(conversation, limits, conversation.generation_prompt)
                stable, opening = split_opening(text, self._style)
        except JobError as error:
            raise InvalidRequest(
                f"The model's chat template failed on this request: {unescape(str(error))}",
                "messages",
            ) from None
        spans = self._escaper.spans(text)
        checkpoints = (_head_length(conversation, spans), len(unescape(stable)))
        return PromptText(spans, opening, checkpoints)

    def _fit(self, conversation: Conversation, limits: PromptLimits) -> Conversation:
        """Write into the text what the template has no place for, and escape all of it."""
        escape, caps = self._escaper.escape, self._caps
        named = (*caps.named_roles, "tool")
        turns = [turn if turn.role in named else with_speaker(turn) for turn in conversation.turns]
        if conversation.response_format:
            turns = show_response_format(turns, conversation.response_format)
        tools = escape([fit_tool(tool, caps, limits) for tool in conversation.tools])
        if not caps.keyword_names:
            tools = [replace(t, parameters=disguise_keywords(t.parameters or {})) for t in tools]
        options = {
            name: value if value in self._compared else escape(value)
            for name, value in conversation.options.items()
        }
        escaped = tuple(map(self._escape_turn, turns))
        return replace(conversation, turns=escaped, tools=tuple(tools), options=options)

    def _escape_turn(self, turn: Turn) -> Turn:
        escaped = self._escaper.escape(turn)
        # The template removes a switch, and would take the separator that is left for instructions.
        is_switch = turn.role == "system" and turn.content.strip() in self._switches
        return replace(escaped, content=turn.content) if is_switch else escaped

    def _continue(
        self, conversation: Conversation, reply: Continuation, limits: PromptLimits
    ) -> tuple[str, str, Opening]:
        """The prompt, the part of it before the message that is continued, and its opening."""
        if not self._style:
            reply = Continuation("", paragraphs(reply.reasoning, reply.content), False)
        if reply.reasoning or reply.within_reasoning:
            conversation = replace(conversation, effort=replace(conversation.effort, thinking=True))
        reply = self._escaper.escape(reply)
        if reply.empty_block and not reply.reasoning:
            reply = replace(reply, reasoning=SEPARATOR)  # it is removed, and leaves its block
        text = self._cut_message(conversation, reply, limits)
        text = text or self._append(self._fill(conversation, limits), reply)
        start = text.rfind(reply.reasoning.strip() or reply.content.strip())
        stable, _ = split_opening(text[:start], self._style)
        if reply.within_reasoning:
            return text, stable, Opening.WITHIN_REASONING
        return text, stable, Opening.WITHIN_CONTENT if reply.content else Opening.ANSWER

    def _cut_message(
        self, conversation: Conversation, reply: Continuation, limits: PromptLimits
    ) -> str:
        """Let the template write the message, and cut at its end. Empty if it leaves text out."""
        has_reasoning = reply.reasoning or reply.within_reasoning
        if has_reasoning and not self._caps.reasoning_field:
            return ""
        if reply.within_reasoning:
            last = Turn("assistant", reasoning=reply.reasoning + CUT)
        else:
            last = Turn("assistant", reply.content + CUT, reply.reasoning)
        whole = replace(conversation, turns=(*conversation.turns, last))
        try:
            text, cut, _ = self._fill(whole, limits, generation_prompt=False).partition(CUT)
        except JobError:
            return ""
        return text if cut and reply.reasoning.strip() in text else ""

    def _append(self, prompt: str, reply: Continuation) -> str:
        """Write the message after the generation prompt, as the model would have."""
        stable, opening = split_opening(prompt, style := self._style)
        if reply.reasoning == SEPARATOR and opening is Opening.ANSWER:
            return prompt + reply.content
        if style and (reply.reasoning or reply.within_reasoning or opening is Opening.REASONING):
            if opening is not Opening.REASONING:
                prompt = f"{stable}{style.open}{style.label}\n"
            prompt += reply.reasoning + ("" if reply.within_reasoning else f"\n{style.close}\n\n")
        return prompt + reply.content

    def _fill(
        self, conversation: Conversation, limits: PromptLimits, generation_prompt: bool = True
    ) -> str:
        """The template's output, still escaped."""
        caps, effort, tools = self._caps, conversation.effort, conversation.tools
        turns = fit_turns(conversation.turns, tools, caps, self._call_format)
        variables = conversation.options | {"add_generation_prompt": generation_prompt}
        if effort.level:
            variables["reasoning_effort"] = effort.level
        if effort.thinking is not None:
            variables |= THINKING_ON if effort.thinking else self._thinking_off
        messages = [message for turn in turns for message in to_messages(turn, caps)]
        functions = [tool_json(tool, caps) for tool in tools if caps.tools]
        return self._template.render(
            messages, functions, caps, variables, max_length=limits.template_output
        )


def _head_length(conversation: Conversation, spans: list[Span]) -> int:
    """Where the first message after the instructions and tools is written, or 0."""
    start = len(conversation.instructions)
    if not (start or conversation.tools) or start == len(conversation.turns):
        return 0
    first, offset = unescape(conversation.turns[start].content).strip(), 0
    for text, literal in spans:
        if literal and first and (text.rstrip().endswith(first) or text.lstrip().startswith(first)):
            return offset
        offset += len(text)
    return 0

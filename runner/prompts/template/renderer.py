"""A conversation, rendered by the model's own template."""

import re
from dataclasses import replace

from parsers import REASONING_FORMATS, Opening
from runner.engines.tokenizer import Span, Tokenizer
from runner.errors import InvalidRequest
from runner.models.profile import Profile
from runner.models.template.chat_template import THINKING_SWITCHES, ChatTemplate
from runner.models.template.probe import TemplateProbe
from runner.prompts.conversation import Continuation, Conversation, Turn, paragraphs
from runner.prompts.prompt import PromptText
from runner.prompts.reasoning import split_opening
from runner.prompts.template.escaping import CUT, Escaper, unescape
from runner.prompts.template.tools import fit_tool, tool_json
from runner.prompts.template.turns import fit_turns, to_messages
from tutti_proto.ipc import JobError

COMPARED = re.compile(r"""[=!]=\s*['"](\w+)['"]""", re.ASCII)
SWITCH = re.compile(r"""['"](/\w+)['"] in """, re.ASCII)  # such as `/think` in a system message
NO_TEMPLATE = (
    "This model has no chat template, so it cannot take messages. "
    "Send a prompt to /v1/completions, or serve the model's instruction-tuned variant."
)


class TemplateRenderer:
    def __init__(self, profile: Profile, tokenizer: Tokenizer) -> None:
        self._profile = profile
        self._style = style = REASONING_FORMATS.get(profile.reasoning_format or "")
        # Where the reasoning tags are no tokens, a request's must still not pass for a template's.
        self._escaper = Escaper({*tokenizer.markers, *((style.open, style.close) if style else ())})
        # Escaping would hide an option's value, such as `think`, from a template that tests for it.
        self._compared = [
            w for w in COMPARED.findall(profile.template) if w not in tokenizer.markers
        ]
        self._switches = SWITCH.findall(profile.template)
        self._template = ChatTemplate(profile.template, profile.template_tokens, style)
        self._caps = TemplateProbe(self._template).capabilities

    def render(self, conversation: Conversation) -> PromptText:
        if not self._profile.template:
            raise InvalidRequest(NO_TEMPLATE, "model")
        try:
            if conversation.continuation:
                stable, text, opening = self._continue(conversation, conversation.continuation)
            else:
                text = self._fill(conversation)
                stable, opening = split_opening(text, self._style)
        except JobError as error:
            raise InvalidRequest(
                f"The model's chat template failed on this request: {unescape(str(error))}",
                "messages",
            ) from None
        spans = self._escaper.spans(text)
        checkpoints = (_head_length(conversation, spans), len(unescape(stable)))
        return PromptText(spans, opening, checkpoints)

    def _continue(
        self, conversation: Conversation, reply: Continuation
    ) -> tuple[str, str, Opening]:
        """The prompt before the message that is continued, the whole of it, and its opening."""
        if not self._style:
            reply = Continuation("", paragraphs(reply.reasoning, reply.content), False)
        if reply.reasoning or reply.within_reasoning:
            conversation = replace(conversation, effort=replace(conversation.effort, thinking=True))
        escaped = self._escaper.escape(reply)
        text = self._cut_message(conversation, escaped) or self._append(conversation, escaped)
        opening = Opening.WITHIN_REASONING if reply.within_reasoning else Opening.WITHIN_CONTENT
        start = text.rfind(escaped.reasoning.strip() or escaped.content.strip())
        return split_opening(text[:start], self._style)[0], text, opening

    def _cut_message(self, conversation: Conversation, reply: Continuation) -> str:
        """Let the template write the message, and cut at its end. Empty if it leaves text out."""
        has_reasoning = reply.reasoning or reply.within_reasoning
        if has_reasoning and not self._caps.reasoning_field:
            return ""
        if reply.within_reasoning:
            last = Turn("assistant", reasoning=reply.reasoning + CUT)
        else:
            last = Turn("assistant", reply.content + CUT, reply.reasoning)
        try:
            text, cut, _ = self._fill(conversation, last).partition(CUT)
        except JobError:
            return ""
        return text if cut and reply.reasoning.strip() in text else ""

    def _append(self, conversation: Conversation, reply: Continuation) -> str:
        """Write the message after the generation prompt, as the model would have."""
        text = self._fill(conversation)
        stable, opening = split_opening(text, style := self._style)
        if style and (reply.reasoning or reply.within_reasoning or opening is Opening.REASONING):
            if opening is not Opening.REASONING:
                text = f"{stable}{style.open}{style.label}\n"
            text += reply.reasoning + ("" if reply.within_reasoning else f"\n{style.close}\n\n")
        return text + reply.content

    def _fill(self, conversation: Conversation, last: Turn | None = None) -> str:
        """The template's output, still escaped. `last` is escaped already, and ends the prompt."""
        escape, caps, effort = self._escaper.escape, self._caps, conversation.effort
        turns = [*map(self._escape_turn, conversation.turns), *([last] if last else [])]
        tools = escape(tuple(fit_tool(tool, caps) for tool in conversation.tools))
        fitted = fit_turns(turns, tools, caps, call_tags=self._profile.call_format == "hermes")
        variables = {
            name: value if value in self._compared else escape(value)
            for name, value in conversation.options.items()
        }
        if effort.level:
            variables["reasoning_effort"] = effort.level
        if effort.thinking is not None:
            variables |= dict.fromkeys(THINKING_SWITCHES, effort.thinking)
        return self._template.render(
            [message for turn in fitted for message in to_messages(turn, caps)],
            [tool_json(tool, caps) for tool in tools if caps.tools],
            caps,
            variables | {"add_generation_prompt": last is None},
        )

    def _escape_turn(self, turn: Turn) -> Turn:
        escaped = self._escaper.escape(turn)
        # The template removes a switch, and would take the separator that is left for instructions.
        is_switch = turn.role == "system" and turn.content.strip() in self._switches
        return replace(escaped, content=turn.content) if is_switch else escaped


def _head_length(conversation: Conversation, spans: list[Span]) -> int:
    """Where the first message after the instructions and tools is written, or 0."""
    start = len(conversation.instructions)
    if not (start or conversation.tools) or start == len(conversation.turns):
        return 0
    first, offset = conversation.turns[start].content.strip(), 0
    for text, literal in spans:
        if literal and first and (text.rstrip().endswith(first) or text.lstrip().startswith(first)):
            return offset
        offset += len(text)
    return 0

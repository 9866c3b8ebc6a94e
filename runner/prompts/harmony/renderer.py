"""A conversation as Harmony messages."""

from collections.abc import Iterator
from datetime import date

from parsers.events import Opening
from runner.engines.tokenizer import Span
from runner.prompts.conversation import (
    Continuation,
    Conversation,
    Tool,
    Turn,
    paragraphs,
    with_speaker,
)
from runner.prompts.harmony.builtins import is_native, native_sections
from runner.prompts.harmony.typescript import TypeScript
from runner.prompts.limits import PromptLimits
from runner.prompts.prompt import PromptText

START, CHANNEL, CONSTRAIN = Span("<|start|>"), Span("<|channel|>"), Span("<|constrain|>")
MESSAGE, END, CALL = Span("<|message|>"), Span("<|end|>"), Span("<|call|>")

IDENTITY = "You are ChatGPT, a large language model trained by OpenAI."
CHANNELS = "analysis, commentary, final"
FUNCTIONS_CHANNEL = "\nCalls to these tools must go to the commentary channel: 'functions'."

Parts = list[Span | str]  # a string is text, and never a marker


def render_harmony(conversation: Conversation, limits: PromptLimits) -> PromptText:
    typescript = TypeScript(limits)
    functions = [tool for tool in conversation.tools if not is_native(tool)]
    native = native_sections(conversation.tools, typescript)
    declared = typescript.namespace("functions", functions) if functions else ""
    head = _message("system", _system(conversation, native, bool(functions)))
    if developer := _developer(conversation, declared):
        head += _message("developer", developer)

    offered = {tool.name: tool for tool in conversation.tools}
    turns = conversation.turns[len(conversation.instructions) :]
    history = head + [part for turn in turns for item in _turn(turn, offered) for part in item]
    tail, opening = _reply(conversation.continuation)
    if not conversation.generation_prompt:
        tail = []
    return PromptText(
        spans=[Span(part, True) if isinstance(part, str) else part for part in history + tail],
        opening=opening,
        checkpoints=(_length([*head, START]), _length([*history, START])),
    )


def _system(conversation: Conversation, native: list[str], has_functions: bool) -> str:
    option = conversation.options.get
    lines = {
        "": option("model_identity", IDENTITY),
        "Knowledge cutoff: ": option("knowledge_cutoff", "2024-06"),
        "Current date: ": option("current_date", date.today()),
    }
    return paragraphs(
        "\n".join(f"{label}{value}" for label, value in lines.items() if value),
        f"Reasoning: {conversation.effort.level or 'medium'}",
        _section("Tools", paragraphs(*native)),
        f"# Valid channels: {option('valid_channels') or CHANNELS}. "
        f"Channel must be included for every message.{FUNCTIONS_CHANNEL if has_functions else ''}",
    )


def _developer(conversation: Conversation, functions: str) -> str:
    instructions = (with_speaker(turn).content for turn in conversation.instructions)
    response = ""
    if wanted := conversation.response_format:
        comment = "".join(f"// {line}\n" for line in wanted.description.splitlines())
        response = f"## response\n\n{comment}{wanted.schema}"
    return paragraphs(
        _section("Instructions", paragraphs(*instructions)),
        _section("Tools", functions),
        _section("Response Formats", response),
    )


def _section(title: str, body: str) -> str:
    return body and f"# {title}\n\n{body}"


def _turn(turn: Turn, offered: dict[str, Tool]) -> Iterator[Parts]:
    def address(name: str) -> str:
        return name if is_native(offered.get(name, Tool(name))) else f"functions.{name}"

    if turn.role == "system":
        yield _message("developer", _section("Instructions", with_speaker(turn).content))
    elif turn.role == "user":
        name = "_".join(turn.name.split())  # after a space, it could name a recipient
        yield _message(f"user:{name}" if name else "user", turn.content)
    elif turn.role == "tool":
        yield _result(address(turn.name or "unknown"), turn.content)
    else:
        if turn.reasoning:
            yield _message("assistant", turn.reasoning, "analysis")
        if turn.content or not turn.calls:
            channel = "commentary" if turn.calls else "final"
            yield _message("assistant", with_speaker(turn).content, channel)
        # The model makes one call at a time, so each is followed by its own result.
        for call in turn.calls:
            yield _call(address(call.name), call.raw_arguments)
            if call.result is not None:
                yield _result(address(call.name), call.result)


def _call(recipient: str, arguments: str) -> Parts:
    channel = "commentary" if recipient.startswith("functions.") else "analysis"
    header: Parts = [channel] if recipient == "python" else [f"{channel} ", CONSTRAIN, "json"]
    return [START, f"assistant to={recipient}", CHANNEL, *header, MESSAGE, arguments, CALL]


def _result(author: str, text: str) -> Parts:
    return _message(f"{author} to=assistant", text, "commentary")


def _reply(continuation: Continuation | None) -> tuple[Parts, Opening]:
    if continuation is None:
        return [START, "assistant"], Opening.TURN
    reasoning = _message("assistant", continuation.reasoning, "analysis")
    if continuation.within_reasoning:
        return reasoning[:-1], Opening.WITHIN_REASONING
    answer = _message("assistant", continuation.content, "final")[:-1]
    return (reasoning + answer if continuation.reasoning else answer), Opening.WITHIN_CONTENT


def _message(author: str, text: str, channel: str = "") -> Parts:
    header: Parts = [author, CHANNEL, channel] if channel else [author]
    return [START, *header, MESSAGE, text, END]


def _length(parts: Parts) -> int:
    return sum(len(part if isinstance(part, str) else part.text) for part in parts)

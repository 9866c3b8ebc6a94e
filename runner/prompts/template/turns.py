"""Turns, reshaped into a conversation that a template can show."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count, groupby, zip_longest

from parsers import write_call
from runner.models.template.chat_template import Preamble, TemplateCapabilities, to_json
from runner.prompts.conversation import (
    Conversation,
    Json,
    PastCall,
    ResponseFormat,
    Tool,
    Turn,
    paragraphs,
)
from runner.prompts.template.tools import tool_json

# Inserted where a template requires a turn that is missing.
FILLERS = {"user": Turn("assistant", "OK."), "assistant": Turn("user", "Go on.")}


def fit_turns(
    given: Iterable[Turn],
    tools: tuple[Tool, ...],
    caps: TemplateCapabilities,
    call_format: str | None,
) -> list[Turn]:
    turns = [turn for turn in given if caps.empty_answers or not _is_empty_answer(turn)]
    if call_format == "kimi-k2":
        turns = _number_calls(turns)
    if tools and not caps.tools:
        turns = _describe_tools(turns, tools, caps, call_format)
    if not caps.reasoning_before_system:
        turns = _fold_late_system(turns)
    turns = _fit_system(turns, caps)
    if not caps.reasoning_field:
        turns = [
            replace(t, content=paragraphs(t.reasoning, t.content), reasoning="") for t in turns
        ]
    if caps.preamble is Preamble.AFTER_RESULTS:
        turns = _move_preambles(turns, caps)
    turns = [part for turn in turns for part in _fit_calls(turn, caps, call_format)]
    turns = _fit_start(turns, caps)
    return turns if caps.any_order else list(_alternate(turns))


def show_response_format(turns: list[Turn], wanted: ResponseFormat) -> list[Turn]:
    """The schema ends the instructions. Without any, it leads the first user message.

    A new system message would replace the template's default one, which may ask for reasoning.
    """
    lines = ("Give your answer as JSON that fits this schema:", wanted.description, wanted.schema)
    text = "\n".join(filter(None, lines))
    shown, start = list(turns), len(Conversation(tuple(turns)).instructions)
    if start:
        last = turns[start - 1]
        shown[start - 1] = replace(last, content=paragraphs(last.content, text))
    elif turns and turns[0].role == "user":
        shown[0] = replace(turns[0], content=paragraphs(text, turns[0].content))
    else:
        shown.insert(0, Turn("system", text))
    return shown


def to_messages(turn: Turn, caps: TemplateCapabilities) -> Iterator[Json]:
    """The turn and its results, as `ChatTemplate.render` takes them."""
    message: Json = {"role": turn.role, "content": turn.content}
    calls = [{"id": c.id, "name": c.name, "arguments": c.arguments} for c in turn.calls]
    optional = {"name": turn.name, "tool_calls": calls, "reasoning_content": turn.reasoning}
    message |= {key: value for key, value in optional.items() if value}
    yield message | {"tool_call_id": turn.call_id} if turn.role == "tool" else message
    for call in turn.calls:
        if call.result is not None and caps.results:
            names = {"tool_call_id": call.id, "name": call.name}
            yield {"role": "tool", "content": call.result, **names}


def _is_empty_answer(turn: Turn) -> bool:
    return turn.role == "assistant" and not (turn.content or turn.reasoning or turn.calls)


def _number_calls(turns: list[Turn]) -> list[Turn]:
    """Kimi K2 names the function only in a call's id, and copies the form of earlier ids."""
    numbers = count()

    def numbered(call: PastCall) -> PastCall:
        return replace(call, id=f"functions.{call.name}:{next(numbers)}")

    return [replace(turn, calls=tuple(map(numbered, turn.calls))) for turn in turns]


def _fit_start(turns: list[Turn], caps: TemplateCapabilities) -> list[Turn]:
    start = len(Conversation(tuple(turns)).instructions)
    roles = [turn.role for turn in turns[start:]]
    fits = caps.assistant_first and (caps.without_user or "user" in roles)
    if fits or roles[:1] == ["user"]:
        return turns
    return [*turns[:start], FILLERS["assistant"], *turns[start:]]


def _describe_tools(
    turns: list[Turn], tools: Iterable[Tool], caps: TemplateCapabilities, call_format: str | None
) -> list[Turn]:
    example = caps.call_example or write_call(call_format, "FUNCTION", {"PARAMETER": "VALUE"})
    text = paragraphs(
        "You can call these functions:",
        "\n".join(to_json(tool_json(tool, caps)) for tool in tools),
        f"To call one, reply with only:\n{example}",
    )
    if turns and turns[0].role == "system":
        return [replace(turns[0], content=paragraphs(turns[0].content, text)), *turns[1:]]
    return [Turn("system", text), *turns]


def _fold_late_system(turns: list[Turn]) -> list[Turn]:
    """System messages join the result before them, where a turn would drop the reasoning."""
    folded: list[Turn] = []
    reasoned = False
    for role, group in groupby(turns, lambda turn: turn.role):
        run = list(group)
        reasoned = role != "user" and (reasoned or any(turn.reasoning for turn in run))
        calls = folded[-1].calls if folded else ()
        if reasoned and role == "system" and calls and calls[-1].result is not None:
            result = paragraphs(calls[-1].result, *(turn.content for turn in run))
            folded[-1] = replace(folded[-1], calls=(*calls[:-1], replace(calls[-1], result=result)))
        else:
            folded += run
    return folded


def _fit_system(turns: list[Turn], caps: TemplateCapabilities) -> list[Turn]:
    lead = Conversation(tuple(turns)).instructions
    rest = turns[len(lead) :]
    shown = caps.system and (caps.system_alone or any(turn.role == "user" for turn in rest))
    shown = shown and (caps.system_in_loop or (bool(rest) and rest[-1].role == "user"))
    if shown and caps.late_system:
        return turns
    rest = [replace(turn, role="user") if turn.role == "system" else turn for turn in rest]
    if not lead:
        return rest
    text = paragraphs(*(turn.content for turn in lead))
    if shown:
        return [Turn("system", text), *rest]
    if rest and rest[0].role == "user":
        return [replace(rest[0], content=paragraphs(text, rest[0].content)), *rest[1:]]
    return [Turn("user", text), *rest]


def _move_preambles(turns: list[Turn], caps: TemplateCapabilities) -> list[Turn]:
    """Such a template ends the model's turn at its text, so text waits for the turn's end.

    A turn that is still going has no end yet. There the text joins the reasoning.
    """
    last_other = max((i for i, turn in enumerate(turns) if turn.role != "assistant"), default=-1)
    going = bool(turns and turns[-1].calls and caps.reasoning_field)
    moved: list[Turn] = []
    waiting: list[str] = []
    for place, (turn, following) in enumerate(zip_longest(turns, turns[1:])):
        waiting.append(turn.content)
        if going and place > last_other and turn.calls:
            turn = replace(turn, reasoning=paragraphs(turn.reasoning, waiting.pop()))
        if turn.calls and following and following.role == "assistant":
            moved.append(replace(turn, content=""))
        else:
            moved.append(replace(turn, content=paragraphs(*waiting)))
            waiting.clear()
    return moved


def _fit_calls(turn: Turn, caps: TemplateCapabilities, call_format: str | None) -> Iterator[Turn]:
    loses_name = turn.name and "tool" not in caps.named_roles
    if turn.role == "tool" and (loses_name or not caps.orphan_results):
        yield Turn("user", _result_text(turn.name, turn.content))
        return
    if not turn.calls:
        yield turn
        return
    if not caps.calls:
        written = (write_call(call_format, call.name, call.arguments) for call in turn.calls)
        yield replace(turn, content=paragraphs(turn.content, "\n".join(written)), calls=())
    else:
        if turn.content and caps.preamble is Preamble.ELSEWHERE:
            yield Turn("assistant", turn.content)
            turn = replace(turn, content="")
        together = turn.calls if caps.parallel_calls else turn.calls[:1]
        yield replace(turn, calls=together)
        yield from (Turn("assistant", calls=(call,)) for call in turn.calls[len(together) :])
    results = [
        Turn("tool", call.result, call_id=call.id, name=call.name)
        for call in turn.calls
        if call.result is not None
    ]
    # A template may print any role, so one without calls is trusted only if the model has a format.
    if caps.results and (caps.calls or call_format):
        yield from () if caps.calls else results
    elif results:
        yield Turn("user", paragraphs(*(_result_text(r.name, r.content) for r in results)))


def _result_text(name: str, result: str) -> str:
    return f"Result of {name or 'an earlier call'}:\n{result}"


def _alternate(turns: list[Turn]) -> Iterator[Turn]:
    """Templates that count turns leave out instructions, calls and results."""
    last = "assistant"
    for role, run in groupby(turns, lambda turn: "" if turn.calls else turn.role):
        if role not in FILLERS:
            yield from run
            continue
        if role == last:
            yield FILLERS[role]
        last = role
        yield _join(list(run))


def _join(turns: list[Turn]) -> Turn:
    content = paragraphs(*(turn.content for turn in turns))
    return replace(turns[0], content=content, reasoning=paragraphs(*(t.reasoning for t in turns)))

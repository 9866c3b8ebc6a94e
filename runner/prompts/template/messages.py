"""Turns, reshaped into the messages that a template can show."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace

from runner.prompts.conversation import Call, Conversation, Json, Tool, Turn, paragraphs
from runner.prompts.template.abilities import Abilities, Preamble
from runner.prompts.template.tools import to_json, tool_json

# What stands in for a missing turn where roles must alternate.
FILLERS = {"user": Turn("assistant", "OK."), "assistant": Turn("user", "Go on.")}


def fit_messages(
    given: Iterable[Turn], tools: tuple[Tool, ...], can: Abilities, call_tags: bool
) -> list[Json]:
    """`call_tags` says that the model writes JSON calls between `<tool_call>` tags."""
    turns = list(given)
    if tools and not can.tools:
        turns = _describe_tools(turns, tools, can, call_tags)
    turns = _fit_system(turns, can)
    if not can.reasoning_field or not can.calls:
        turns = [
            replace(t, content=paragraphs(t.reasoning, t.content), reasoning="") for t in turns
        ]
    if can.preamble is Preamble.AFTER_RESULTS:
        turns = _move_preambles(turns, can)
    turns = [part for turn in turns for part in _fit_calls(turn, can, call_tags)]
    if not can.any_order:
        turns = _alternate(turns)
    return [message for turn in turns for message in _messages(turn, can)]


def _describe_tools(
    turns: list[Turn], tools: Iterable[Tool], can: Abilities, call_tags: bool
) -> list[Turn]:
    example = can.call_example or _call_text("FUNCTION", {"PARAMETER": "VALUE"}, call_tags)
    text = paragraphs(
        "You can call these functions:",
        "\n".join(to_json(tool_json(tool, can)["function"]) for tool in tools),
        f"To call one, write:\n{example}",
    )
    if turns and turns[0].role == "system":
        return [replace(turns[0], content=paragraphs(turns[0].content, text)), *turns[1:]]
    return [Turn("system", text), *turns]


def _fit_system(turns: list[Turn], can: Abilities) -> list[Turn]:
    lead = Conversation(tuple(turns)).instructions
    rest = turns[len(lead) :]
    shown = can.system and (can.system_alone or any(turn.role == "user" for turn in rest))
    shown = shown and (can.system_in_loop or (bool(rest) and rest[-1].role == "user"))
    if shown and can.late_system:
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


def _move_preambles(turns: list[Turn], can: Abilities) -> list[Turn]:
    """Such a template ends the model's turn at its text, so text waits for the turn's end.

    A turn that is still going has no end yet. There the text joins the reasoning.
    """
    last_other = max((i for i, turn in enumerate(turns) if turn.role != "assistant"), default=-1)
    going = bool(turns and turns[-1].calls and can.reasoning_field)
    moved: list[Turn] = []
    for place, turn in enumerate(turns):
        if going and place > last_other and turn.calls:
            turn = replace(turn, reasoning=paragraphs(turn.reasoning, turn.content), content="")
        elif turn.role == "assistant" and moved and moved[-1].calls:
            turn = replace(turn, content=paragraphs(moved[-1].content, turn.content))
            moved[-1] = replace(moved[-1], content="")
        moved.append(turn)
    return moved


def _fit_calls(turn: Turn, can: Abilities, call_tags: bool) -> Iterator[Turn]:
    if turn.role == "tool" and not can.stray_results:
        yield Turn("user", _result_text(turn.name, turn.content))
        return
    if not turn.calls:
        yield turn
        return
    if not can.calls:
        written = (_call_text(call.name, call.arguments, call_tags) for call in turn.calls)
        yield Turn("assistant", paragraphs(turn.content, "\n".join(written)))
    else:
        if turn.content and can.preamble is Preamble.ELSEWHERE:
            yield Turn("assistant", turn.content)
            turn = replace(turn, content="")
        together = turn.calls if can.parallel_calls else turn.calls[:1]
        yield replace(turn, calls=together)
        yield from (Turn("assistant", calls=(call,)) for call in turn.calls[len(together) :])
    if not can.calls or not can.results:
        results = [_result_text(c.name, c.result) for c in turn.calls if c.result is not None]
        if results:
            yield Turn("user", paragraphs(*results))


def _call_text(name: str, arguments: Json, call_tags: bool) -> str:
    text = to_json({"name": name, "arguments": arguments})
    return f"<tool_call>\n{text}\n</tool_call>" if call_tags else text


def _result_text(name: str, result: str) -> str:
    return f"Result of {name or 'a call'}:\n{result}"


def _alternate(turns: list[Turn]) -> list[Turn]:
    """Templates that count turns leave out instructions, calls and results."""
    fitted: list[Turn] = []
    last = "assistant"
    for turn in turns:
        if turn.role in FILLERS and not turn.calls:
            repeated, last = turn.role == last, turn.role
            if repeated and fitted and fitted[-1].role == turn.role and not fitted[-1].calls:
                turn = replace(turn, content=paragraphs(fitted.pop().content, turn.content))
            elif repeated:
                fitted.append(FILLERS[turn.role])
        fitted.append(turn)
    return fitted


def _messages(turn: Turn, can: Abilities) -> Iterator[Json]:
    message = _message(turn.role, turn.content, can)
    if turn.name:
        message["name"] = turn.name
    if turn.role == "tool":
        message["tool_call_id"] = _id(turn.call_id, can)
    if turn.reasoning:
        message[can.reasoning_field] = turn.reasoning
    if turn.calls:
        message["tool_calls"] = [_call_json(call, can) for call in turn.calls]
        if not turn.content and can.empty_content is None:
            message["content"] = None
    yield message
    for call in turn.calls:
        if call.result is not None and can.results:
            names = {"tool_call_id": _id(call.id, can), "name": call.name}
            yield _message("tool", call.result, can) | names


def _message(role: str, text: str, can: Abilities) -> Json:
    return {
        "role": role,
        "content": text if can.string_content else [{"type": "text", "text": text}],
    }


def _call_json(call: Call, can: Abilities) -> Json:
    arguments = call.arguments if can.object_arguments else to_json(call.arguments)
    function = {"name": call.name, "arguments": arguments}
    return {"id": _id(call.id, can), "type": "function", "function": function}


def _id(call_id: str, can: Abilities) -> str:
    if can.any_ids or (len(call_id) == 9 and call_id.isascii() and call_id.isalnum()):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]

"""Reads a request into a `Conversation`: the rules that hold for every model."""

import json
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

from runner.errors import InvalidRequest
from runner.models.profile import Profile
from runner.prompts.conversation import Call, Conversation, Json, Prefill, Role, Tool, Turn
from runner.prompts.effort import resolve_effort
from runner.prompts.thoughts import lift_reasoning
from tutti_proto import generation_pb2 as pb

ROLES: dict[int, Role] = {
    pb.ROLE_SYSTEM: "system",
    pb.ROLE_USER: "user",
    pb.ROLE_ASSISTANT: "assistant",
    pb.ROLE_TOOL: "tool",
}
# The options with which templates are asked to show the reasoning of finished turns.
KEEP_REASONING = {"preserve_thinking": True, "clear_thinking": False, "drop_thinking": False}
SEARCHED_CALLS = 256  # for a result that has no id, which keeps matching linear

Place = tuple[int, int]  # a turn, and a call within it


def read_conversation(request: pb.Request, profile: Profile) -> Conversation:
    options = _object(request.chat.template_kwargs, "chat_template_kwargs") or {}
    messages = list(request.chat.messages)
    prefill = None
    if messages and messages[-1].role == pb.ROLE_ASSISTANT and not messages[-1].calls:
        prefill = _prefill(messages.pop(), profile)
    if not messages and not prefill:
        raise InvalidRequest("messages is empty. Send at least one message.", "messages")

    turns = _match_results(_turn(message, profile) for message in messages)
    if not any(options.get(name) is value for name, value in KEEP_REASONING.items()):
        turns = _drop_finished_reasoning(turns)
    offered = () if request.tool_choice == pb.TOOL_CHOICE_NONE else request.tools
    return Conversation(
        turns=tuple(turns),
        tools=tuple(Tool(t.name, t.description, _object(t.parameters, "tools")) for t in offered),
        prefill=prefill,
        effort=resolve_effort(request.chat, profile),
        options=options,
        response_schema=request.response_schema,
    )


def _object(text: str, field: str) -> Json | None:
    try:
        value = json.loads(text or "null")
    except ValueError as error:
        raise InvalidRequest(f"{field} holds invalid JSON: {error}.", field) from None
    if value is not None and not isinstance(value, dict):
        raise InvalidRequest(f"{field} holds a value where a JSON object is needed.", field)
    return value


def _prefill(message: pb.Message, profile: Profile) -> Prefill | None:
    lifted = lift_reasoning(message.content, profile.reasoning_format)
    if lifted:
        return replace(lifted, reasoning=lifted.reasoning or message.reasoning)
    if message.reasoning or message.content:
        return Prefill(message.reasoning, message.content, within_reasoning=not message.content)
    return None


def _turn(message: pb.Message, profile: Profile) -> Turn:
    role, content, reasoning = ROLES[message.role], message.content, message.reasoning
    if role == "assistant" and (lifted := lift_reasoning(content, profile.reasoning_format)):
        content, reasoning = lifted.content, reasoning or lifted.reasoning
    calls = tuple(_call(call) for call in message.calls)
    return Turn(role, content, reasoning, calls, message.call_id, message.name)


def _call(call: pb.ToolCall) -> Call:
    written = call.arguments if call.arguments.strip() else "{}"
    try:
        arguments = json.loads(written)
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        arguments = {"_raw": written}
    elif list(arguments) == ["_raw"] and isinstance(arguments["_raw"], str):
        written = arguments["_raw"]  # an API that needs an object wrapped it
    return Call(call.id, call.name, arguments, written)


def _match_results(turns: Iterable[Turn]) -> list[Turn]:
    """Move each result into its call, whatever order the results came in."""
    kept: list[Turn] = []
    waiting: dict[Place, Call] = {}
    by_id: dict[str, deque[Place]] = defaultdict(deque)
    results: dict[Place, str] = {}
    previous = ""
    for turn in turns:
        if turn.role == "assistant" and previous != "assistant":
            waiting.clear()  # the model has gone on without them, so a late result stays late
        previous = turn.role
        if turn.role == "tool" and (place := _answered(turn, waiting, by_id[turn.call_id])):
            results[place] = turn.content
            del waiting[place]
        else:
            for i, call in enumerate(turn.calls):
                waiting[len(kept), i] = call
                by_id[call.id].append((len(kept), i))
            kept.append(turn)
    return [
        replace(
            turn,
            calls=tuple(replace(c, result=results.get((t, i))) for i, c in enumerate(turn.calls)),
        )
        for t, turn in enumerate(kept)
    ]


def _answered(result: Turn, waiting: dict[Place, Call], same_id: deque[Place]) -> Place | None:
    """By id. Where the result or the call has none, by name, and then by order."""
    while result.call_id and same_id:
        if (place := same_id.popleft()) in waiting:
            return place
    for place, call in islice(waiting.items(), SEARCHED_CALLS):
        if not (result.call_id and call.id) and result.name in ("", call.name):
            return place
    return None


def _drop_finished_reasoning(turns: list[Turn]) -> list[Turn]:
    """An answer without calls finishes a turn, with the tool loop that led to it."""
    answers = [i for i, turn in enumerate(turns) if turn.role == "assistant" and not turn.calls]
    finished = answers[-1] + 1 if answers else 0
    return [*(replace(turn, reasoning="") for turn in turns[:finished]), *turns[finished:]]

"""Turns a request into a `Conversation`, by the rules that hold for every model."""

import json
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from runner.errors import InvalidRequest
from runner.models.card import EFFORTS, OFF
from runner.models.profile import Profile
from runner.prompts.conversation import (
    Continuation,
    Conversation,
    Effort,
    Json,
    PastCall,
    ResponseFormat,
    Role,
    Tool,
    Turn,
)
from runner.prompts.images import ImagePlaceholders
from runner.prompts.limits import PromptLimits
from runner.prompts.reasoning import split_reasoning
from tutti_proto import generation_pb2 as pb

ROLES: dict[int, Role] = {
    pb.ROLE_SYSTEM: "system",
    pb.ROLE_USER: "user",
    pb.ROLE_ASSISTANT: "assistant",
    pb.ROLE_TOOL: "tool",
}
# The options with which templates are asked to show the reasoning of finished turns.
KEEP_REASONING = {"preserve_thinking": True, "clear_thinking": False, "drop_thinking": False}
USUAL_LEVELS = ("low", "medium", "high")
SLACK = 2  # before rendering, since a template may leave some of a request out


def preprocess(
    request: pb.Request,
    profile: Profile,
    limits: PromptLimits,
    images: ImagePlaceholders,
    earlier: Sequence[Turn] = (),
) -> Conversation:
    """The `earlier` turns go before the request's."""
    offered = () if request.tool_choice == pb.TOOL_CHOICE_NONE else request.tools
    limits.check(_json_texts(request, offered), slack=SLACK)  # parsing them holds the GIL
    options = _object(request.chat.template_kwargs, "chat_template_kwargs") or {}
    messages = list(request.chat.messages)
    continuation = None
    opens = not request.chat.no_generation_prompt
    if opens and messages and messages[-1].role == pb.ROLE_ASSISTANT and not messages[-1].calls:
        last = messages.pop()
        continuation = _continuation(images.content(last), last.reasoning, profile)
    if not messages and not continuation:
        raise InvalidRequest("messages is empty. Send at least one message.", "messages")

    turns = _attach_results(_turn(m, images.content(m), profile) for m in messages)
    if not any(options.get(name) is value for name, value in KEEP_REASONING.items()):
        turns = _drop_finished_reasoning(turns)
    wanted = ResponseFormat(request.response_schema, request.response_schema_description)
    conversation = Conversation(
        turns=(*earlier, *turns),
        tools=tuple(Tool(t.name, t.description, _object(t.parameters, "tools")) for t in offered),
        continuation=continuation,
        effort=_effort(request.chat, profile),
        options=options,
        response_format=wanted if wanted.schema else None,
        generation_prompt=opens,
    )
    limits.check(_texts(conversation), slack=SLACK)
    return conversation


def _json_texts(request: pb.Request, tools: Iterable[pb.Tool]) -> Iterator[str]:
    yield request.chat.template_kwargs
    yield from (tool.parameters for tool in tools)
    yield from (call.arguments for message in request.chat.messages for call in message.calls)


def _texts(conversation: Conversation) -> Iterator[str]:
    for turn in conversation.turns:
        yield from (turn.name, turn.call_id, turn.reasoning, turn.content)
        for call in turn.calls:
            yield from (call.id, call.name, call.result or "")
    for tool in conversation.tools:
        yield from (tool.name, tool.description)
    if reply := conversation.continuation:
        yield from (reply.reasoning, reply.content)
    if wanted := conversation.response_format:
        yield from (wanted.description, wanted.schema)


def _object(text: str, field: str) -> Json | None:
    try:
        value = json.loads(text or "null")
    except ValueError as error:
        raise InvalidRequest(f"{field} holds invalid JSON: {error}.", field) from None
    if value is not None and not isinstance(value, dict):
        raise InvalidRequest(f"{field} holds a value where a JSON object is needed.", field)
    return value


def _continuation(content: str, reasoning: str, profile: Profile) -> Continuation | None:
    if split := split_reasoning(content, profile.reasoning_format):
        return replace(split, reasoning=split.reasoning or reasoning)
    if reasoning or content:
        return Continuation(reasoning, content, within_reasoning=not content)
    return None


def _turn(message: pb.Message, content: str, profile: Profile) -> Turn:
    role, reasoning = ROLES[message.role], message.reasoning
    if role == "assistant" and (split := split_reasoning(content, profile.reasoning_format)):
        content, reasoning = split.content, reasoning or split.reasoning
    calls = tuple(_call(call) for call in message.calls)
    return Turn(role, content, reasoning, calls, message.call_id, message.name)


def _call(call: pb.ToolCall) -> PastCall:
    written = call.arguments if call.arguments.strip() else "{}"
    try:
        arguments = json.loads(written)
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        arguments = {"_raw": written}
    elif list(arguments) == ["_raw"] and isinstance(arguments["_raw"], str):
        written = arguments["_raw"]  # an API that needs an object wrapped it
    return PastCall(call.id, call.name, arguments, written)


def _attach_results(turns: Iterable[Turn]) -> list[Turn]:
    """Move each result into its call. The coordinator has matched them, and given them one id."""
    kept: list[Turn] = []
    unanswered: dict[str, deque[PastCall]] = defaultdict(deque)
    previous = ""
    for turn in turns:
        if turn.role == "assistant" and previous != "assistant":
            unanswered.clear()  # the model has gone on without them, so a late result stays late
        previous = turn.role
        if turn.role == "tool" and unanswered[turn.call_id]:
            unanswered[turn.call_id].popleft().result = turn.content
            continue
        kept.append(turn)
        for call in turn.calls:
            unanswered[call.id].append(call)
    return kept


def _drop_finished_reasoning(turns: list[Turn]) -> list[Turn]:
    """An answer without calls finishes a turn, with the tool loop that led to it."""
    answers = [i for i, turn in enumerate(turns) if turn.role == "assistant" and not turn.calls]
    finished = answers[-1] + 1 if answers else 0
    return [*(replace(turn, reasoning="") for turn in turns[:finished]), *turns[finished:]]


def _effort(chat: pb.Chat, profile: Profile) -> Effort:
    switch = chat.thinking if chat.HasField("thinking") else None
    if not profile.reasoning_format:
        # It may reason in a form that we do not parse, so its template is told what was asked.
        thinking = chat.effort != OFF if chat.effort else switch
        return Effort(thinking, chat.effort and _nearest(chat.effort, USUAL_LEVELS))
    default = "medium" if switch and profile.default_effort == OFF else profile.default_effort
    level = chat.effort or (OFF if switch is False else default)
    return Effort(level != OFF or not profile.toggleable, _nearest(level, profile.efforts))


def _nearest(level: str, offered: tuple[str, ...]) -> str:
    """A tie goes to the higher level."""
    known = [name for name in reversed(EFFORTS) if name in offered]
    place = EFFORTS.index(level if level in EFFORTS else "medium")
    return min(known, key=lambda name: abs(EFFORTS.index(name) - place), default="")

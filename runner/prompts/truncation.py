"""Fits a chat into the context by leaving out its oldest turns.

A cut is the index of the first message that is kept; or, in a chat that follows earlier tokens,
how many of those are left out.
"""

from collections.abc import Callable
from itertools import accumulate

from runner.errors import PromptTooLong
from runner.prompts.limits import MAX_PROMPT_LENGTH, TooManyCharacters
from tutti_proto.generation_pb2 import ROLE_ASSISTANT, ROLE_SYSTEM, ROLE_TOOL, ROLE_USER, Chat

_KEPT_TOKENS = 4  # of a `context`, as in Ollama: attention leans on a text's first tokens


def shortened(chat: Chat, cut: int) -> Chat:
    """System messages stay, and so does the user's message that a long tool loop answers."""
    if not cut:
        return chat
    kept = Chat(
        effort=chat.effort,
        thinking=chat.thinking if chat.HasField("thinking") else None,
        template_kwargs=chat.template_kwargs,
        no_generation_prompt=chat.no_generation_prompt,
    )
    if chat.context:
        kept.context.extend(chat.context[:_KEPT_TOKENS] + chat.context[_KEPT_TOKENS + cut :])
        kept.messages.extend(chat.messages)
        return kept
    asked = _last_question(chat)
    kept.messages.extend(
        message
        for index, message in enumerate(chat.messages)
        if index >= cut or index == asked or message.role == ROLE_SYSTEM
    )
    return kept


def choose_cut(chat: Chat, measure: Callable[[int], int], context: int, reply: int) -> int:
    """`measure` gives the prompt's length at a cut, and `reply` is the most that may follow it.

    The cut leaves an eighth of the room for the reply, and may leave a quarter more. Of those
    that do, the search meets the roundest number first. So it ends after a few renders, and the
    next turns choose the same cut, whose prompt is cached, until they outgrow it.
    """
    cuts = range(max(len(chat.context) - _KEPT_TOKENS, 0) + 1) if chat.context else _cuts(chat)
    if len(cuts) == 1:
        return 0
    sizes = list(accumulate(len(message.content) for message in reversed(chat.messages)))[::-1]

    def length(cut: int) -> int:
        # Not worth a render: every message takes a token.
        if not chat.context and (len(sizes) - cut > context or sizes[cut] > MAX_PROMPT_LENGTH):
            return context
        try:
            return measure(cut)
        except (PromptTooLong, TooManyCharacters):
            return context

    if (whole := length(0)) <= context - max(min(reply, context // 8), 1):
        return 0
    if (room := context - length(cuts[-1])) <= 0:
        return cuts[-1]  # which is refused
    most = context - max(min(reply, room // 8), 1)
    if whole <= most:
        return 0
    over, fitting = 0, len(cuts) - 1
    while fitting - over > 1:
        middle = _roundest(over, fitting)
        if (tokens := length(cuts[middle])) > most:
            over = middle
        elif tokens < most - room // 4:
            fitting = middle
        else:
            return cuts[middle]
    return cuts[fitting]


def _roundest(low: int, high: int) -> int:
    """The multiple of the highest power of two that lies between them."""
    bits = (low ^ (high - 1)).bit_length() - 1
    return (high - 1) >> bits << bits


def _cuts(chat: Chat) -> list[int]:
    """Ascending from 0: each user's message, and each step of the tool loop after the last."""
    callers: dict[str, int] = {}
    needs = []  # for each message, the earliest that must stay with it
    for index, message in enumerate(chat.messages):
        callers |= {call.id: index for call in message.calls}
        needs.append(callers.get(message.call_id, index) if message.role == ROLE_TOOL else index)
    needed = list(accumulate(reversed(needs), min))[::-1]
    asked = _last_question(chat)
    starts = (
        index
        for index, message in enumerate(chat.messages)
        if message.role == (ROLE_USER if index <= asked else ROLE_ASSISTANT)
        if needed[index] == index
    )
    # A cut before the first message that may be left out is no cut.
    first = next(
        (i for i, m in enumerate(chat.messages) if m.role != ROLE_SYSTEM and i != asked), 0
    )
    return [0, *(index for index in starts if index > first)]


def _last_question(chat: Chat) -> int:
    indexes = reversed(range(len(chat.messages)))
    return next((index for index in indexes if chat.messages[index].role == ROLE_USER), -1)

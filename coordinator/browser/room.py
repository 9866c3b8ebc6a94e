"""Cuts the results of browser calls to the room that is left in the model's context."""

from collections.abc import Awaitable, Callable

import msgspec

from coordinator.browser.results import CallResult, json_text
from coordinator.events import Usage

_MAX_ANSWER_TOKENS = 4096
_FRAME_TOKENS = 32  # what a template puts around a result
_MIN_CHARACTERS = 200
_CUT = "This was cut, since the context is full. Answer with what you have."
_FULL = "The context is full. Answer with what you have."


class ContextRoom:
    def __init__(self, context: int, count_tokens: Callable[[str], Awaitable[int]]) -> None:
        self._context = context
        self._count_tokens = count_tokens
        self._left = 0

    def begin_round(self, usage: Usage) -> None:
        """A third of what the round has left is kept for the answer."""
        left = self._context - usage.prompt_tokens - usage.completion_tokens
        self._left = left - min(left // 3, _MAX_ANSWER_TOKENS)

    async def fit(self, result: CallResult, calls_left: int) -> CallResult:
        """`result` itself if it fits its share of the room. `calls_left` counts its own call."""
        share = self._left // calls_left - _FRAME_TOKENS
        fitted, length = result, len(result.text)
        while (tokens := await self._tokens(fitted.text, share)) > share:
            length = int(0.95 * length * share / tokens)
            if length < _MIN_CHARACTERS:
                self._left -= _FRAME_TOKENS
                full = json_text({"error": _FULL})
                return msgspec.structs.replace(result, text=full, failed=True, sources=())
            fitted = _shortened(result, length)
        self._left -= tokens + _FRAME_TOKENS
        return fitted

    async def _tokens(self, text: str, share: int) -> int:
        # No token is shorter than a byte, so a short text needs no worker to count it.
        size = len(text.encode())
        return size if size <= share else await self._count_tokens(text)


def _shortened(result: CallResult, length: int) -> CallResult:
    """About `length` characters of it, and a note. JSON stays JSON."""
    if result.visit:  # gpt-oss's own browser, which answers in lines
        lines = result.text[:length].rpartition("\n")[0]
        return msgspec.structs.replace(result, text=f"{lines}\n\n({_CUT})")
    answer, share = msgspec.json.decode(result.text), length / len(result.text)
    sources = result.sources
    if "results" in answer:
        answer["results"] = sources = sources[: int(share * len(sources))]
    elif "text" in answer:
        kept = answer["text"][: int(share * len(answer["text"]))]
        end = answer.get("next_offset", answer["length"])
        answer |= {"next_offset": end - len(answer["text"]) + len(kept), "text": kept}
    text = json_text(answer | {"note": _CUT})
    return msgspec.structs.replace(result, text=text, sources=sources)

"""Refuses an oversized prompt before the work of rendering or tokenizing it."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from runner.errors import InvalidRequest, PromptTooLong

MAX_RENDER_TOKENS = 2**20  # for TASK_RENDER, which is not held to the context
# Text up to this length is cheap to tokenize, so its refusal gives the exact count.
SHORT_TEXT = 2**18
MAX_PROMPT_LENGTH = 2**23  # a tokenizer takes about 100 bytes of memory for each character
MAX_TEMPLATE_OUTPUT = 2**26  # keeps a rendered prompt within one gRPC message
MAX_SCHEMA_EXPANSION = 2**22


class TooManyCharacters(InvalidRequest):
    """No larger context would take the prompt."""


class TokenBound:
    """A lower bound on a text's tokens, for a vocabulary whose tokens spell the text's bytes.

    It is the greater of two. A token of n bytes holds only bytes whose longest token has n or
    more, so the sum of 1 / longest over a text is at most its tokens. And a token ends between
    any two bytes that no token holds side by side.
    """

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self._pieces = pieces

    def count(self, text: str, stop: int) -> int:
        """Once the count passes `stop`, the rest of the text is taken to be like the start."""
        weights, splits = self._tables
        by_length = by_splits = 0
        for start in range(0, len(text), SHORT_TEXT):
            chunk = text[start : start + SHORT_TEXT]
            data = np.frombuffer(chunk.encode(errors="replace"), np.uint8)
            by_length += int(weights[data].sum())
            by_splits += int(splits[data[:-1], data[1:]].sum())
            if (tokens := max(by_length, by_splits)) > stop:
                return tokens * len(text) // (start + len(chunk))
        return max(by_length, by_splits)

    @cached_property
    def _tables(self) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        data = np.frombuffer(b"".join(self._pieces), np.uint8)
        lengths = np.fromiter(map(len, self._pieces), np.int32)
        longest = np.ones(256, np.int32)
        np.maximum.at(longest, data, np.repeat(lengths, lengths))
        token = np.repeat(np.arange(len(lengths)), lengths)
        inside = token[:-1] == token[1:]
        splits = np.zeros((256, 256), np.bool_)
        splits[:128, :128] = True  # a normalizer may compose other characters
        splits[data[:-1][inside], data[1:][inside]] = False
        return 1 / longest, splits


class PromptLimits:
    """What one request's prompt may take. Every length is in characters."""

    def __init__(self, bound: TokenBound, tokens: int, request_size: int) -> None:
        self.tokens = tokens
        self.template_output = min(2**20 + 8 * request_size, MAX_TEMPLATE_OUTPUT)
        self._bound = bound
        self._max_expansion = min(max(16 * tokens, SHORT_TEXT), MAX_SCHEMA_EXPANSION)
        self._expansion = 0

    def check(self, texts: Iterable[str], field: str = "messages", slack: int = 1) -> None:
        """Refuse texts that surely have more than `slack` times the tokens allowed."""
        text, stop = "".join(texts), slack * self.tokens
        if len(text) > SHORT_TEXT and (tokens := self._bound.count(text, stop)) > stop:
            raise PromptTooLong(tokens, self.tokens, field)
        # A run of spaces or dashes has few tokens, however long it is.
        if len(text) > slack * MAX_PROMPT_LENGTH:
            message = f"prompt is too long: {len(text)} characters > {MAX_PROMPT_LENGTH} maximum"
            raise TooManyCharacters(f"{message}. Shorten it.", field)

    def expand(self, length: int) -> None:
        """Count text that a schema is about to gain, by references or indentation."""
        self._expansion += length
        if self._expansion > self._max_expansion:
            raise InvalidRequest(
                "prompt is too long: writing out the references and indentation of the tools' "
                f"schemas takes more than {self._max_expansion} characters. Flatten the schemas.",
                "tools",
            )

"""Log probabilities, in the shape that OpenAI and Ollama share."""

from collections.abc import Iterable

from msgspec import Struct

from tutti_proto.generation_pb2 import TokenLogprob

_FLOOR = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Alternative(Struct):
    token: str
    logprob: float
    bytes: list[int]


class Logprob(Alternative):
    top_logprobs: list[Alternative]


def token_logprobs(tokens: Iterable[TokenLogprob]) -> list[Logprob]:
    return [
        Logprob(*_fields(token), [Alternative(*_fields(other)) for other in token.top])
        for token in tokens
    ]


def _fields(token: TokenLogprob) -> tuple[str, float, list[int]]:
    return token.piece.decode(errors="replace"), max(_FLOOR, token.logprob), list(token.piece)

"""From the way a vocabulary writes its tokens to the bytes that they stand for."""

import re
from collections.abc import Container, Sequence

# What converters and llama.cpp put where Hugging Face has no token.
PADDING = re.compile(r"\[(?:PAD|EMPTY_)\d+\]")
BYTE = re.compile(r"<0x([0-9A-F]{2})>")

# Byte-level vocabularies write the bytes that are not visible in Latin-1 as U+0100 onwards.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN_1 = {0x100 + place: byte for place, byte in enumerate(_INVISIBLE)}


def token_pieces(texts: Sequence[str], added: Container[int]) -> list[bytes]:
    starts = [text[:1] for text in texts]
    decode = _sentencepiece if starts.count("▁") > starts.count("Ġ") else _byte_level

    def piece(token: int, text: str) -> bytes:
        if PADDING.fullmatch(text):
            return b""
        return text.encode() if token in added and text.strip("▁") else decode(text)

    return [piece(token, text) for token, text in enumerate(texts)]


def _byte_level(text: str) -> bytes:
    try:
        return text.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:
        return text.encode()


def _sentencepiece(text: str) -> bytes:
    byte = BYTE.fullmatch(text)
    return bytes.fromhex(byte[1]) if byte else text.replace("▁", " ").encode()

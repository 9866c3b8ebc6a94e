"""Reads a `tiktoken.model`, as Kimi and Moonlight ship it, into the form of a `tokenizer.json`."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.engines.vocabulary import INVISIBLE_BYTES

FILE_NAME = "tiktoken.model"
# The file holds only ranks. Its makers state this pattern in code, which is never downloaded.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = (
    rf"[\p{{Han}}]+|{_WORD % f'{_UPPER}*{_LOWER}+'}|{_WORD % f'{_UPPER}+{_LOWER}*'}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_FROM_LATIN_1 = {byte: 0x100 + place for place, byte in enumerate(INVISIBLE_BYTES)}
_FLAGS = ("special", "lstrip", "rstrip", "normalized", "single_word")


def read_tiktoken(path: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    """`config` is tokenizer_config.json, which names the added tokens. Raises ValueError."""
    words = path.read_text("utf-8-sig").split()
    ranks = {
        base64.b64decode(token, validate=True).decode("latin-1").translate(_FROM_LATIN_1): int(rank)
        for token, rank in zip(words[::2], words[1::2], strict=True)
    }
    if len(ranks) < 256:
        raise ValueError("it lacks the tokens of single bytes")
    added = [
        {"id": int(index), "content": token["content"]} | {f: bool(token.get(f)) for f in _FLAGS}
        for index, token in config.get("added_tokens_decoder", {}).items()
    ]
    # tiktoken joins any two neighbours that make a token, the token of the lowest rank first.
    merges = [
        [token[:cut], token[cut:]]
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    # Added tokens keep their ids, which have gaps, only if the vocabulary lists them too.
    vocab = ranks | {token["content"]: token["id"] for token in added}
    split = {"pattern": {"Regex": PATTERN}, "behavior": "Isolated", "invert": False}
    bytes_ = {"add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    steps = [{"type": "Split", **split}, {"type": "ByteLevel", **bytes_}]
    return {
        "added_tokens": added,
        "normalizer": None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "post_processor": None,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "ignore_merges": True},
    }

"""Carries tokenizer.json over to a GGUF, when llama.cpp has a tokenizer that does the same."""

import json
from collections.abc import Callable, Iterator

import gguf
from gguf import TokenType

from runner.engines import tiktoken
from runner.engines.vocabulary import WORDPIECE_KEY
from runner.models.convert import Unconvertible
from runner.models.folder import Json, ModelFolder
from runner.models.metadata import STOP_IDS_KEY, TOKEN_KEYS, TOOL_TEMPLATE_KEY

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's name for each way of splitting text, and for whether whole words skip the merges.
_PRE_TOKENIZERS: dict[tuple[tuple[str, ...], bool], str] = {
    (("ByteLevel",), False): "gpt-2",
    (("Digits", "ByteLevel"), False): "smollm",
    ((_WORDS % r"\p{N}{1,3}",), True): "llama-bpe",
    ((_WORDS % r"\p{N}{1,3}",), False): "smaug-bpe",
    ((_WORDS % r"\p{N}",), False): "qwen2",
    ((_CASED_WORDS,), True): "tekken",
    ((tiktoken.PATTERN,), True): "kimi-k2",
}
_SPACE = "▁"


def write_bpe(folder: ModelFolder, writer: gguf.GGUFWriter) -> None:
    tokenizer = folder.tokenizer
    model = tokenizer["model"]
    if model.get("type", "BPE") != "BPE":
        raise Unconvertible(f"its tokenizer is {model['type']}")
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]]
    tokens = _write_tokens(folder, writer)
    if model.get("byte_fallback"):
        _write_sentencepiece(tokenizer, tokens, merges, writer)
    else:
        _write_byte_level(tokenizer, merges, writer)

    templates = [s["single"] for s in _steps(tokenizer["post_processor"]) if "single" in s]
    writer.add_add_bos_token(any("SpecialToken" in parts[0] for parts in templates))
    writer.add_add_eos_token(any("SpecialToken" in parts[-1] for parts in templates))
    writer.add_array(STOP_IDS_KEY, folder.stop_ids)
    if folder.template:
        writer.add_chat_template(folder.template)
    if folder.tool_template:
        writer.add_string(TOOL_TEMPLATE_KEY, folder.tool_template)
        writer.add_array("tokenizer.chat_templates", ["tool_use"])


def write_wordpiece(folder: ModelFolder, writer: gguf.GGUFWriter) -> None:
    tokenizer = folder.tokenizer
    normalizer = tokenizer["normalizer"] or {}
    # The oldest files state no type.
    is_wordpiece = tokenizer["model"].get("continuing_subword_prefix") == "##"
    if (
        not is_wordpiece
        or "merges" in tokenizer["model"]
        or normalizer.get("type") != "BertNormalizer"
    ):
        raise Unconvertible("its tokenizer is not BERT's own")
    # WordPiece marks the pieces that continue a word; llama.cpp marks those that begin one.
    _write_tokens(folder, writer, lambda t: t[2:] if t.startswith("##") else _SPACE + t)
    first = folder.settings("tokenizer_config.json").get("cls_token", "[CLS]")
    writer.add_bos_token_id(tokenizer["model"]["vocab"][first])
    writer.add_tokenizer_model("bert")
    writer.add_bool("tokenizer.ggml.normalizer.lowercase", normalizer["lowercase"])
    if normalizer["strip_accents"] is not None:
        writer.add_bool("tokenizer.ggml.normalizer.strip_accents", normalizer["strip_accents"])
    # All the rules, for our own tokenizer: llama.cpp's differs in many scripts.
    model = {key: value for key, value in tokenizer["model"].items() if key != "vocab"}
    rules = {"normalizer": normalizer, "pre_tokenizer": tokenizer["pre_tokenizer"], "model": model}
    writer.add_string(WORDPIECE_KEY, json.dumps(rules))


def _write_tokens(
    folder: ModelFolder, writer: gguf.GGUFWriter, spell: Callable[[str], str] = str
) -> list[str]:
    model = folder.tokenizer["model"]
    entries = {index: (spell(text), TokenType.NORMAL) for text, index in model["vocab"].items()}
    if model.get("byte_fallback"):
        bytes_ = (f"<0x{byte:02X}>" for byte in range(256))
        entries |= {model["vocab"][text]: (text, TokenType.BYTE) for text in bytes_}
    for token in folder.added_tokens:
        kind = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
        entries[token.id] = (token.content, kind)
    rows = folder.config["vocab_size"]
    if max(entries) >= rows:
        raise Unconvertible(f"it has {max(entries) + 1} tokens, and weights for only {rows}")
    table = [entries.get(i) or (f"[PAD{i}]", TokenType.UNUSED) for i in range(rows)]
    tokens = [text for text, _ in table]
    writer.add_token_list(tokens)
    writer.add_token_types([kind for _, kind in table])
    for role, text in folder.special_tokens.items():
        if text in tokens:
            writer.add_uint32(TOKEN_KEYS[role], tokens.index(text))
    return tokens


def _write_byte_level(tokenizer: Json, merges: list[str], writer: gguf.GGUFWriter) -> None:
    splits = tuple(filter(None, map(_split_rule, _steps(tokenizer["pre_tokenizer"]))))
    name = _PRE_TOKENIZERS.get((splits, bool(tokenizer["model"].get("ignore_merges"))))
    normalizers = [step["type"] for step in _steps(tokenizer["normalizer"])]
    if not name or normalizers not in ([], ["NFC"]):
        raise Unconvertible("its tokenizer splits text in a way that is not known here")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_merges(merges)
    if normalizers:
        writer.add_bool("tokenizer.ggml.normalizer.nfc", True)


def _write_sentencepiece(
    tokenizer: Json, tokens: list[str], merges: list[str], writer: gguf.GGUFWriter
) -> None:
    normalizers = [step["type"] for step in _steps(tokenizer["normalizer"])]
    match normalizers, list(_steps(tokenizer["pre_tokenizer"])):
        case (["Replace"] | ["Prepend", "Replace"], []):
            spaced = "Prepend" in normalizers
        case ([], [{"type": "Metaspace", "split": False, "prepend_scheme": scheme}]):
            # llama.cpp puts a space after every marker or after none. "first" puts one only before
            # text that starts the prompt, and a chat starts with a marker.
            spaced = scheme == "always"
        case _:
            raise Unconvertible("its tokenizer places spaces as llama.cpp's cannot")
    # llama.cpp makes the best-scoring token first, so an earlier merge scores higher.
    ranks = {pair.replace(" ", ""): rank for rank, pair in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    writer.add_add_space_prefix(spaced)


def _split_rule(step: Json) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "ByteLevel" if step.get("use_regex", True) else ""
        case {"type": "Digits", "individual_digits": True}:
            return "Digits"
        case {"pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return pattern
    return "unknown"


def _steps(stage: Json | None) -> Iterator[Json]:
    """One stage of the tokenizer, with its sequences flattened."""
    if stage and stage["type"] == "Sequence":
        for step in next(value for value in stage.values() if isinstance(value, list)):
            yield from _steps(step)
    elif stage:
        yield stage

"""A GGUF's vocabulary, through llama.cpp. ctypes releases the GIL during each call."""

import ctypes
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

import llama_cpp

from runner.engines.vocabulary import WORDPIECE_KEY, Added, Vocabulary

SPECIAL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
USER_DEFINED = llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED

# llama.cpp finds the words of many byte-level vocabularies, gpt-oss's too, with std::regex. That
# recurses for each character, so one long run of letters, digits or signs ends the process.
WINDOW = 2048
_OTHER = r"\x80-\u200d\u2070-\u2fff\u3005-\uff00\uff0d-\U0010ffff"  # less common punctuation
RUN = re.compile(rf"[A-Za-z{_OTHER}]++\Z|[0-9{_OTHER}]++\Z|[\W_]++\Z")


class LlamaTokenizer(Vocabulary):
    """Reads the vocabulary of `model`, which must outlive it."""

    def __init__(self, model: Any) -> None:
        self._vocab = vocab = llama_cpp.llama_model_get_vocab(model)
        self._has_words = llama_cpp.llama_vocab_type(vocab) == llama_cpp.LLAMA_VOCAB_TYPE_BPE
        texts: list[str] = []
        added: dict[int, Added] = {}
        for token in range(llama_cpp.llama_vocab_n_tokens(vocab)):
            text = llama_cpp.llama_vocab_get_text(vocab, token).decode(errors="replace")
            texts.append(text)
            kind = llama_cpp.llama_vocab_get_attr(vocab, token)
            if kind & (SPECIAL | USER_DEFINED) and not self._is_html_tag(token, text, kind):
                added[token] = Added(
                    special=bool(kind & SPECIAL),
                    strips_left=bool(kind & llama_cpp.LLAMA_TOKEN_ATTR_LSTRIP),
                    strips_right=bool(kind & llama_cpp.LLAMA_TOKEN_ATTR_RSTRIP),
                )
        self._always_matched = {texts[token] for token in added if not added[token].special}
        is_bert = llama_cpp.llama_vocab_type(vocab) == llama_cpp.LLAMA_VOCAB_TYPE_WPM
        self._wordpiece = _wordpiece(model, texts, added) if is_bert else None
        super().__init__(texts, added)

    def _is_html_tag(self, token: int, text: str, kind: int) -> bool:
        """llama.cpp takes any `</s>` for a control token, also where it is only an HTML tag."""
        plain = text == "</s>" and kind & llama_cpp.LLAMA_TOKEN_ATTR_NORMAL
        return bool(plain) and token != llama_cpp.llama_vocab_eos(self._vocab)

    def _native(self, text: str, *, special: bool = False, framed: bool = False) -> list[int]:
        if self._wordpiece and not (special or framed):
            return list(self._wordpiece.encode_batch_fast([text])[0].ids)
        parts = _cut_runs(text) if self._has_words else [text]
        return [token for part in parts for token in self._tokenize(part, special, framed)]

    def _tokenize(self, text: str, special: bool, framed: bool) -> list[int]:
        data = text.encode()
        count = -(len(data) + 4)
        while count < 0:  # the room needed, negated
            room = -count
            tokens = (ctypes.c_int32 * room)()
            count = llama_cpp.llama_tokenize(
                self._vocab, data, len(data), tokens, room, framed, special
            )
        return tokens[:count]


def _wordpiece(model: Any, texts: list[str], added: Collection[int]) -> Any:
    """BERT's own tokenizer. llama.cpp's drops vowel signs and most of each Hangul syllable."""
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

    # llama.cpp marks the pieces that begin a word, and WordPiece those that continue one.
    spelled = (text[1:] if text[1:] and text[0] == "▁" else f"##{text}" for text in texts)
    vocab = {text: token for token, text in enumerate(spelled) if token not in added}
    vocab |= {texts[token]: token for token in added}
    if rules := json.loads(_metadata(model, WORDPIECE_KEY) or "{}"):
        rules["model"] |= {"type": "WordPiece", "vocab": vocab}
        return Tokenizer.from_str(json.dumps(rules))
    # Other converters keep at most these two of the rules.
    lowercase, strip_accents = (
        json.loads(_metadata(model, f"tokenizer.ggml.normalizer.{name}") or "null")
        for name in ("lowercase", "strip_accents")
    )
    unknown = int(_metadata(model, "tokenizer.ggml.unknown_token_id") or 100)
    tokenizer = Tokenizer(models.WordPiece(vocab | {"[UNK]": unknown}, unk_token="[UNK]"))
    if lowercase is None:
        lowercase = "A" not in vocab  # an uncased model has no capitals
    tokenizer.normalizer = normalizers.BertNormalizer(
        lowercase=lowercase, strip_accents=strip_accents
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer


def _metadata(model: Any, key: str) -> str:
    value = ctypes.create_string_buffer(4096)
    llama_cpp.llama_model_meta_val_str(model, key.encode(), value, len(value))
    return value.value.decode(errors="replace")


def _cut_runs(text: str) -> Iterator[str]:
    """No run is left longer than two windows, and none shorter than one is cut."""
    start = 0
    for end in range(WINDOW, len(text), WINDOW):
        if RUN.match(text, end - WINDOW, end + 1):
            yield text[start:end]
            start = end
    yield text[start:]

"""A model folder's `tokenizer.json` or `tiktoken.model`, through Hugging Face's `tokenizers`."""

import json
from pathlib import Path

import tokenizers
import webencodings

from runner.engines.tiktoken import FILE_NAME, read_tiktoken
from runner.engines.vocabulary import Added, Vocabulary, is_marker
from runner.errors import RunnerError


class MlxTokenizer(Vocabulary):
    def __init__(self, folder: Path | str) -> None:
        path = Path(folder) / "tokenizer.json"
        try:
            settings, ranks = path.with_name("tokenizer_config.json"), path.with_name(FILE_NAME)
            config = dict(json.loads(settings.read_bytes())) if settings.exists() else {}
            if ranks.exists() and not path.exists():
                text = json.dumps(read_tiktoken(ranks, config))
            else:
                text = webencodings.decode(path.read_bytes(), "utf-8", "strict")[0]
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # `tokenizers` raises no narrower type
            raise RunnerError(
                f"Cannot read the tokenizer in {folder}: {error}. Download the model again."
            ) from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        tokens = self._tokenizer.get_added_tokens_decoder()
        added = {i: Added(t.special, t.lstrip, t.rstrip) for i, t in tokens.items()}

        # Only special tokens can be left unmatched, so every marker becomes one.
        self._tokenizer.add_special_tokens(
            [token for token in tokens.values() if is_marker(token.content) and not token.special]
        )
        self._tokenizer.encode_special_tokens = True
        super().__init__(self._texts(added), added)

        bos = config.get("bos_token")
        bos = bos.get("content") if isinstance(bos, dict) else bos
        if config.get("add_bos_token") and not self._prefix and bos in self.markers:
            self._prefix = [self.markers[bos]]

    def _texts(self, added: dict[int, Added]) -> list[str]:
        ids = self._tokenizer.get_vocab()
        texts = [""] * (max(ids.values()) + 1)
        word_pieces = isinstance(self._tokenizer.model, tokenizers.models.WordPiece)
        for text, token in ids.items():
            if word_pieces and token not in added:
                text = text[2:] if text.startswith("##") else "▁" + text
            texts[token] = text
        return texts

    def _native(self, text: str, *, special: bool = False, framed: bool = False) -> list[int]:
        if special:  # only while loading, before any other thread has the tokenizer
            self._tokenizer.encode_special_tokens = False
        # Unlike `encode`, the batch call releases the GIL.
        [encoding] = self._tokenizer.encode_batch_fast([text], add_special_tokens=framed)
        if special:
            self._tokenizer.encode_special_tokens = True
        return list(encoding.ids)

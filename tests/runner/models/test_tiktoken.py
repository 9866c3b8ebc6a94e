import base64
import json

import pytest

from runner.engines.mlx.tokenizer import MlxTokenizer
from runner.engines.tokenizer import Span
from runner.errors import RunnerError
from runner.models.files import fetch
from tests.support.prompts import gguf_tokenizer

# The first few would be made if a word's split were wrong.
WORDS = ["oW", "34", "a中", "bc", "ab", "abc", " a", "12", "123", "'s", "xyz"]
PIECES = [bytes([byte]) for byte in range(256)] + [word.encode() for word in WORDS]
END, CALL = len(PIECES) + 1, len(PIECES) + 4


@pytest.fixture
def kimi(folder):
    (folder / "tokenizer.json").unlink()
    lines = (f"{base64.b64encode(piece).decode()} {rank}\r\n" for rank, piece in enumerate(PIECES))
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {END: {"content": "<|im_end|>", "special": True}, CALL: {"content": "<call>"}}
    config = {"added_tokens_decoder": added, "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").unlink(missing_ok=True)
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"eos_token_id": END}))
    return folder


def test_a_tiktoken_folder_tokenizes_alike_on_both_engines(hub, spec, kimi):
    hub.publish("me/kimi", kimi)
    mlx, gguf = (fetch(spec("me/kimi", engine)) for engine in ("mlx", "llamacpp"))
    assert mlx.metadata.stops == gguf.metadata.stops == {"<|im_end|>"}
    tokenizers = MlxTokenizer(mlx.path), gguf_tokenizer(gguf.path)
    assert tokenizers[0].vocabulary_hash == tokenizers[1].vocabulary_hash
    expected = ["abc", "d", "'s", "123", "4", "<call>", "<|im_end|>", " a"]
    for tokenizer in tokenizers:
        tokens = tokenizer.encode([Span("".join(expected) + "中")])
        assert [tokenizer.pieces[token].decode() for token in tokens[:-3]] == expected
        assert tokenizer.markers == {"<|im_end|>": END, "<call>": CALL}
        assert END not in tokenizer.encode([Span("<|im_end|>", literal=True)])
    # llama.cpp neither splits at a capital nor takes a word that no merges make.
    tokens = tokenizers[0].encode([Span("oW1xyz")])
    assert [tokenizers[0].pieces[token] for token in tokens] == [b"o", b"W", b"1", b"xyz"]


@pytest.mark.parametrize("text", ["", "IQ== 0\nIg==", "version https://git-lfs.github.com/spec/v1"])
def test_a_corrupt_tiktoken_model_is_named(spec, kimi, engine_name, text):
    (kimi / "tiktoken.model").write_text(text)
    with pytest.raises(RunnerError, match=r"tiktoken\.model is corrupt"):
        fetch(spec(kimi, engine_name))

import json
import math

import numpy as np
import pytest
from llama_cpp import Llama
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from runner.errors import RunnerError
from runner.models.files import fetch, stored_path
from runner.models.resolve import resolve_profile
from tests.support.models import MINILM

TEXTS = ["This is an example sentence", "Ünaffable naïve cafés, 你好: 3.14!"]


def reference(folder, text):
    """The encoder as its paper defines it, in float32, with mean pooling."""
    weights = load_file(folder / "model.safetensors")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    ids = tokenizer.encode(text).ids

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-12)
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    rows = {"word": ids, "position": range(len(ids)), "token_type": 0}
    x = sum(weights[f"embeddings.{kind}_embeddings.weight"][at] for kind, at in rows.items())
    x = norm(x, "embeddings")
    for layer in (f"encoder.layer.{index}" for index in range(6)):
        query, key, value = (
            linear(x, f"{layer}.attention.self.{part}").reshape(len(ids), 12, 32).swapaxes(0, 1)
            for part in ("query", "key", "value")
        )
        scores = np.exp(query @ key.swapaxes(1, 2) / math.sqrt(32))
        seen = (scores / scores.sum(-1, keepdims=True) @ value).swapaxes(0, 1).reshape(x.shape)
        x = norm(x + linear(seen, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
        wide = linear(x, f"{layer}.intermediate.dense")
        wide *= (1 + np.vectorize(math.erf)(wide / math.sqrt(2))) / 2
        x = norm(x + linear(wide, f"{layer}.output.dense"), f"{layer}.output")
    return x.mean(0) / np.linalg.norm(x.mean(0))


def test_converted_minilm_gives_the_originals_vectors(spec):
    files = fetch(spec(MINILM))
    assert resolve_profile(files).embedding_size == 384
    model = Llama(str(files.path), embedding=True, n_threads=1, n_threads_batch=1, verbose=False)
    for text in TEXTS:
        expected = reference(stored_path(spec(MINILM)), text)
        assert np.dot(model.embed(text, normalize=True), expected) > 0.9999


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "pools by max"),
        ("1_Pooling/config.json", {}, "how its embeddings are pooled"),
        ("modules.json", [{"type": "sentence_transformers.models.Dense"}], "adds a Dense layer"),
    ],
)
def test_an_embedder_that_would_give_other_vectors_is_refused(spec, tmp_path, name, content, words):
    original = stored_path(spec(MINILM))
    (tmp_path / "1_Pooling").mkdir()
    for file in original.rglob("*.*"):
        if (relative := str(file.relative_to(original))) != name:
            (tmp_path / relative).symlink_to(file)
    (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(RunnerError, match=words):
        fetch(spec(tmp_path))

"""all-MiniLM-L6-v2, converted and run by llama.cpp, against BERT written out in numpy."""

import math
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import try_to_load_from_cache
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from runner.engines import load_engine
from runner.engines.interface import EngineSettings
from runner.engines.tokenizer import Span
from runner.errors import InvalidRequest
from runner.models.convert import convert
from runner.scheduler.scheduler import Scheduler
from tests.support.engines import PlainRequest, run
from tests.support.models import MINILM

TEXTS = [
    "The cat sat on the mat.",
    "a",
    "Ünaffable naïve cafés, 你好: 3.14!",
    "Café déjà vu in Zürich, 東京 and Αθήνα!",
    "def add(x, y):\n\treturn x + y  # 42%",
    "Clusters of unlike machines serve one model. " * 12,
]


@pytest.fixture(scope="module")
def folder():
    return Path(try_to_load_from_cache(MINILM, "model.safetensors")).parent


@pytest.fixture(scope="module")
def engine(folder):
    path = convert(folder, "", MINILM)
    with closing(load_engine("llamacpp", path, EngineSettings(threads=1))) as loaded:
        yield loaded


def reference(folder, text):
    weights = load_file(folder / "model.safetensors")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    ids = tokenizer.encode(text).ids

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-12)
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    places = {"word": ids, "position": range(len(ids)), "token_type": [0] * len(ids)}
    x = sum(weights[f"embeddings.{kind}_embeddings.weight"][at] for kind, at in places.items())
    x = norm(x, "embeddings")
    for layer in (f"encoder.layer.{number}" for number in range(6)):
        queries, keys, values = (
            linear(x, f"{layer}.attention.self.{part}").reshape(-1, 12, 32).swapaxes(0, 1)
            for part in ("query", "key", "value")
        )
        scores = queries @ keys.swapaxes(1, 2) / math.sqrt(32)
        scores = np.exp(scores - scores.max(-1, keepdims=True))
        seen = (scores / scores.sum(-1, keepdims=True) @ values).swapaxes(0, 1).reshape(x.shape)
        x = norm(x + linear(seen, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
        hidden = linear(x, f"{layer}.intermediate.dense")
        hidden *= (1 + np.vectorize(math.erf, "f")(hidden / math.sqrt(2))) / 2
        x = norm(x + linear(hidden, f"{layer}.output.dense"), f"{layer}.output")
    return x.mean(0) / np.linalg.norm(x.mean(0))


@pytest.mark.parametrize("text", TEXTS, ids=lambda text: text[:12])
def test_vectors_match_the_reference(engine, folder, text):
    vector = engine.embed(engine.tokenizer.frame(engine.tokenizer.encode([Span(text)])))
    assert (vector.shape, vector.dtype) == ((384,), np.float32)
    assert np.linalg.norm(vector) == pytest.approx(1, abs=1e-5)
    assert vector @ reference(folder, text) > 0.9999


def test_an_input_may_fill_the_context_and_no_more(engine):
    assert engine.context == 512
    assert np.isfinite(engine.embed([1000] * 512)).all()
    for tokens in ([1000] * 513, [], [10**6]):
        with pytest.raises(InvalidRequest, match="1 to 512 tokens"):
            engine.embed(tokens)


def test_an_embedding_model_does_not_chat(engine):
    run(Scheduler(engine), request := PlainRequest([1000], 1))
    assert "only makes embeddings" in str(request.error)

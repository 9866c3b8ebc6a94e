"""Real MiniLM through each API, against BERT computed here from the published weights."""

import math
from pathlib import Path

import numpy as np
import ollama
import openai
import pytest
from huggingface_hub import try_to_load_from_cache
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from tests.support.clients import ollama_client, openai_client
from tests.support.models import MINILM, chat_body
from tests.support.processes import Runner

FOLDER = Path(try_to_load_from_cache(MINILM, "model.safetensors")).parent
TEXTS = ["The ferry leaves at noon.", "Größe prüfen: 灯台 and CAFÉ", "def f(x):\n\treturn x**2"]


@pytest.fixture(scope="module")
def runner():
    with Runner("llamacpp", {"minilm": FOLDER}) as started:
        yield started


@pytest.fixture(scope="module")
def tokens():
    tokenizer = Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
    tokenizer.no_padding()
    return [tokenizer.encode(text).ids for text in TEXTS]


@pytest.fixture(scope="module")
def expected(tokens):
    weights = load_file(FOLDER / "model.safetensors")
    return np.array([bert(weights, ids) for ids in tokens])


def bert(weights, ids):
    def dense(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-12)
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    rows = {"word": ids, "position": range(len(ids)), "token_type": [0]}
    x = sum(weights[f"embeddings.{kind}_embeddings.weight"][list(at)] for kind, at in rows.items())
    x = norm(x, "embeddings")
    for layer in (f"encoder.layer.{number}" for number in range(6)):
        q, k, v = (
            dense(x, f"{layer}.attention.self.{part}").reshape(-1, 12, 32).swapaxes(0, 1)
            for part in ("query", "key", "value")
        )
        scores = np.exp(q @ k.swapaxes(1, 2) / math.sqrt(32))
        heads = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(-1, 384)
        x = norm(x + dense(heads, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
        wide = dense(x, f"{layer}.intermediate.dense")
        wide = wide * (1 + np.vectorize(math.erf)(wide / math.sqrt(2))) / 2
        x = norm(x + dense(wide, f"{layer}.output.dense"), f"{layer}.output")
    return x.mean(0) / np.linalg.norm(x.mean(0))


def assert_close(vectors, expected):
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-4)
    assert (np.array(vectors) * expected).sum(1).min() > 0.999


def embed(runner, **options):
    # Strict validation would refuse base64 before the library has decoded it.
    client = openai_client(runner.url).copy(_extra_kwargs={"_strict_response_validation": False})
    return client.embeddings.create(model="minilm", **options)


@pytest.mark.parametrize("options", [{"encoding_format": "float"}, {}], ids=["float", "base64"])
def test_vectors_equal_berts(runner, tokens, expected, options):
    for inputs in (TEXTS, tokens):
        reply = embed(runner, input=inputs, **options)
        assert [item.index for item in reply.data] == [0, 1, 2]
        assert_close([item.embedding for item in reply.data], expected)
        assert reply.usage.prompt_tokens == sum(map(len, tokens))


def test_base64_is_sent_when_asked_for(runner):
    [item] = embed(runner, input="a", encoding_format="base64").data
    assert len(item.embedding) == 384 * 4 * 4 // 3


def test_fewer_dimensions_are_scaled_back_to_length_one(runner, expected):
    vectors = [item.embedding for item in embed(runner, input=TEXTS, dimensions=64).data]
    assert_close(vectors, expected[:, :64] / np.linalg.norm(expected[:, :64], axis=1)[:, None])


def test_ollama(runner, expected):
    client = ollama_client(runner.url)
    assert_close(client.embed("minilm", TEXTS).embeddings, expected)
    assert_close([client.embeddings("minilm", TEXTS[0]).embedding], expected[:1])
    assert client.show("minilm").capabilities == ["embedding"]
    assert client.embed("minilm", "word " * 600).prompt_eval_count <= 512
    with pytest.raises(ollama.ResponseError, match="too long"):
        client.embed("minilm", "word " * 600, truncate=False)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"input": ["a", ""]}, "empty string"),
        ({"input": "word " * 600}, "too long: 602 tokens > 512"),
        ({"input": [[10**6]]}, "input"),
        ({"input": "a", "dimensions": 385}, "only 384"),
    ],
)
def test_refusals(runner, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        embed(runner, **options)


def test_the_wrong_kind_of_model_is_refused(runner, scripted, engine_name):
    chat = runner.http.post("/v1/chat/completions", json=chat_body("minilm"))
    vectors = scripted(engine_name).http.post(
        "/v1/embeddings", json={"model": "think", "input": "a"}
    )
    for response in (chat, vectors):
        assert (response.status_code, response.json()["error"]["param"]) == (400, "model")
        assert "embedding" in response.text


def test_llama_servers_shape(runner, tokens, expected):
    def rows(path, **body):
        results = runner.http.post(path, json=body).json()
        assert [each["index"] for each in results] == list(range(len(results)))
        return np.array([each["embedding"] for each in results])

    assert np.allclose(rows("/embedding", content=TEXTS[0]), expected[:1, None], atol=2e-3)
    inputs = [TEXTS[0], tokens[1], {"prompt_string": TEXTS[2]}]
    assert np.allclose(rows("/embeddings", input=inputs), expected[:, None], atol=2e-3)
    for body in ({}, {"content": ""}, {"content": "a", "embd_normalize": -1}):
        assert runner.http.post("/embedding", json=body).status_code == 400

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from runner.engines.tokenizer import Span
from runner.errors import RunnerError
from runner.models.card import Card
from runner.models.convert import bert
from runner.models.files import fetch, stored_path
from runner.models.folder import ModelFolder
from runner.models.metadata import ModelKind
from runner.models.resolve import resolve_profile
from tests.support.models import MINILM
from tests.support.prompts import gguf_tokenizer

SCRIPTS = [
    "물 말 한국어",
    "पानी हिन्दी",
    "น้ำ",
    "مَاء",
    "が ガ 水",
    "İstanbul ΟΔΟΣ ǅ",
    "a\u200bb ½ €5 🙂",
]
SCRIPTS += ["a" * 100, "a" * 101 + " b"]


def copy_minilm(spec, folder, left_out):
    """Return the path of the file that is left out."""
    original = stored_path(spec(MINILM))
    (folder / "1_Pooling").mkdir()
    for file in original.rglob("*.*"):
        if (relative := str(file.relative_to(original))) != left_out:
            (folder / relative).symlink_to(file)
    return folder / left_out


def original_tokenizer(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


@pytest.fixture(autouse=True)
def empty_cache(request, monkeypatch, tmp_path_factory):
    if "tmp_path" in request.fixturenames:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.mark.parametrize("converter", ["ours", "another"])
def test_tokens_equal_tokenizer_jsons_in_every_script(spec, monkeypatch, converter):
    if converter == "another":
        monkeypatch.setattr("runner.engines.llamacpp.tokenizer.WORDPIECE_KEY", "absent")
    original = original_tokenizer(stored_path(spec(MINILM)))
    ours = gguf_tokenizer(fetch(spec(MINILM)).path)

    def check(text):
        assert ours.frame(ours.encode([Span(text)])) == original.encode(text).ids

    for text in SCRIPTS:
        check(text)
    given(st.text(st.characters(codec="utf-8"), max_size=30))(check)()


def test_a_tokenizers_own_rules_survive_conversion(spec, tmp_path):
    saved = json.loads((stored_path(spec(MINILM)) / "tokenizer.json").read_text())
    saved["normalizer"] |= {"handle_chinese_chars": False, "strip_accents": False}
    saved["model"]["max_input_chars_per_word"] = 200
    copy_minilm(spec, tmp_path, "tokenizer.json").write_text(json.dumps(saved))
    ours, text = gguf_tokenizer(fetch(spec(tmp_path)).path), " ".join(["水中", *SCRIPTS])
    assert ours.frame(ours.encode([Span(text)])) == original_tokenizer(tmp_path).encode(text).ids


def test_a_cased_gguf_that_states_no_rules_keeps_its_capitals(spec, tmp_path, monkeypatch):
    saved = json.loads((stored_path(spec(MINILM)) / "tokenizer.json").read_text())
    saved["normalizer"]["lowercase"] = False
    saved["model"]["vocab"]["A"] = saved["model"]["vocab"].pop("[unused0]")
    copy_minilm(spec, tmp_path, "tokenizer.json").write_text(json.dumps(saved))
    monkeypatch.setattr("runner.engines.llamacpp.tokenizer._metadata", lambda *_: "")
    ours, text = gguf_tokenizer(fetch(spec(tmp_path)).path), "A café a"
    assert ours.frame(ours.encode([Span(text)])) == original_tokenizer(tmp_path).encode(text).ids


def test_norms_named_gamma_and_beta_convert_alike(spec, tmp_path):
    original = stored_path(spec(MINILM))
    weights = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in load_file(original / "model.safetensors").items()
    }
    save_file(weights, copy_minilm(spec, tmp_path, "model.safetensors"))
    old, new = ({w.name: w for w in bert.weights(ModelFolder(f))} for f in (tmp_path, original))
    assert old.keys() == new.keys()
    assert all(old[name].read([0]).tobytes() == new[name].read([0]).tobytes() for name in new)


def test_a_card_states_the_pooling_that_the_files_do_not(spec, tmp_path):
    copy_minilm(spec, tmp_path, "1_Pooling/config.json")
    card = Card(pooling="mean")
    files = fetch(replace(spec(tmp_path), card=card))
    assert resolve_profile(files).embedding_size == 384
    assert fetch(replace(spec(files.path), card=card)).kind is ModelKind.EMBEDDING
    with pytest.raises(RunnerError, match='a card with `pooling = "mean"`'):
        fetch(spec(files.path))


def test_converted_minilm_is_an_embedding_model(spec):
    """The engine's tests hold its vectors to the original's."""
    assert resolve_profile(fetch(spec(MINILM))).embedding_size == 384


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "pools by max"),
        ("1_Pooling/config.json", {}, "how its embeddings are pooled"),
        ("modules.json", [{"type": "sentence_transformers.models.Dense"}], "adds a Dense layer"),
    ],
)
def test_an_embedder_that_would_give_other_vectors_is_refused(spec, tmp_path, name, content, words):
    copy_minilm(spec, tmp_path, name).write_text(json.dumps(content))
    with pytest.raises(RunnerError, match=words):
        fetch(spec(tmp_path))

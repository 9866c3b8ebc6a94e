"""The folders of Ollama and LM Studio, laid out as those programs do."""

import hashlib
import json
import shutil

import pytest

from runner.errors import RunnerError
from runner.models.catalog import Catalog
from runner.models.files import fetch, local_files
from runner.models.spec import catalog_specs, parse_spec
from tests.support.models import small_model
from tests.support.random_gguf import random_projector

LIBRARY = "registry.ollama.ai/library"


def add_to_ollama(root, place, **layers):
    """Returns each layer's blob."""
    blobs, entries = {}, []
    for kind, data in layers.items():
        digest = hashlib.sha256(data).hexdigest()
        blobs[kind] = put(root / "blobs" / f"sha256-{digest}", data)
        media_type = f"application/vnd.ollama.image.{kind}"
        entries.append({"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data)})
    put(root / "manifests" / place, json.dumps({"schemaVersion": 2, "layers": entries}).encode())
    return blobs


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


@pytest.fixture
def home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("runner.models.external._OLLAMA_SERVICE", tmp_path / "service")
    for name in ("OLLAMA_MODELS", "LMSTUDIO_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


def found(*engines):
    specs = catalog_specs(Catalog.load(), *engines or ["llamacpp"])
    return {spec.name: spec for spec in specs if spec.program}


def test_ollamas_models_have_ollamas_names(home, monkeypatch, spec, gguf_bytes):
    root = home / ".ollama" / "models"
    for place in (f"{LIBRARY}/a/latest", f"{LIBRARY}/a/3b", "registry.ollama.ai/me/b/v1"):
        blob = add_to_ollama(root, place, model=gguf_bytes)["model"]
    add_to_ollama(home / "service", "hf.co/me/c-GGUF/Q4_K_M", model=gguf_bytes)
    add_to_ollama(root, f"{LIBRARY}/qwen3-8b/latest", model=gguf_bytes)
    names = {"a", "a:3b", "me/b:v1", "hf.co/me/c-GGUF:Q4_K_M", f"{LIBRARY}/qwen3-8b"}
    assert set(found()) == names and not found("mlx")
    for text in ("a", "A:Latest", "a:3B", "me/b:v1"):
        assert fetch(spec(text)).path == blob
    with pytest.raises(RunnerError, match="use --engine llamacpp"):
        spec("a", "mlx")
    assert parse_spec("a", Catalog.load(), "mlx", "llamacpp") == found()["a"]

    add_to_ollama(home / "moved", f"{LIBRARY}/d/latest", model=gguf_bytes)
    monkeypatch.setenv("OLLAMA_MODELS", f' "{home}/moved" ')
    assert set(found()) == {"d"}


def test_a_modelfiles_settings_and_projector_apply_unless_a_card_does(home, spec, gguf_bytes):
    options = {"temperature": 0.2, "repeat_penalty": 1.1, "top_p": 7, "num_predict": -1}
    blobs = add_to_ollama(
        home / ".ollama" / "models",
        f"{LIBRARY}/a/latest",
        model=gguf_bytes,
        projector=random_projector("gemma4v").read_bytes(),
        system=b"Be brief.",
        params=json.dumps(options | {"stop": ["END"], "num_ctx": 2048}).encode(),
    )
    card, sampling = (files := fetch(spec("a"))).card, files.card.sampling
    assert files.projector == blobs["projector"]
    assert (card.system, card.stop, card.context) == ("Be brief.", ("END",), 2048)
    assert (sampling.temperature, sampling.repetition_penalty) == (0.2, 1.1)
    assert sampling.top_p is card.max_tokens is None

    put(home / "cards" / "a.toml", b"context = 512")
    own = fetch(parse_spec("a", Catalog.load(home / "cards"), "llamacpp"))
    assert (own.card.context, own.path, own.projector) == (512, files.path, files.projector)


def test_what_cannot_be_served_from_ollama_is_left_out(home, gguf_bytes):
    root = home / ".ollama" / "models"
    add_to_ollama(root, f"{LIBRARY}/good/latest", model=gguf_bytes, params=b"[")
    add_to_ollama(root, f"{LIBRARY}/cloud/latest")
    add_to_ollama(root, f"{LIBRARY}/tuned/latest", model=gguf_bytes, adapter=b"lora")
    add_to_ollama(root, f"{LIBRARY}/gone/latest", model=b"x")["model"].unlink()
    outside = {"mediaType": "application/vnd.ollama.image.model", "digest": str(small_model())}
    texts = [b"", b"\xff\xfe\xff", b"[]", b'{"layers": null}']
    for number, text in enumerate([*texts, json.dumps({"layers": [outside]}).encode()]):
        put(root / "manifests" / LIBRARY / "bad" / str(number), text)
    assert set(found()) == {"good"}


@pytest.mark.parametrize("where", ["default", "pointer", "setting", "variable"])
def test_lm_studios_models_are_served_in_place(home, monkeypatch, spec, hub, gguf_bytes, where):
    root = home / (".lmstudio" if where == "default" else "My Disk") / "models"
    if where == "pointer":
        put(home / ".lmstudio-home-pointer", f"{root.parent}\n".encode())
    elif where == "setting":
        put(home / ".lmstudio/settings.json", json.dumps({"downloadsFolder": str(root)}).encode())
    elif where == "variable":
        monkeypatch.setenv("LMSTUDIO_HOME", str(root.parent))
    repo = root / "me" / "a-GGUF"
    for name in ("a-Q4_K_M.gguf", "a-Q8_0.gguf", "downloading_a-F16.gguf.part"):
        put(repo / name, gguf_bytes)
    put(root / "me" / "half-GGUF" / "half-00001-of-00002.gguf", gguf_bytes)
    put(root / "you" / "a-GGUF" / "a-Q8_0.gguf", gguf_bytes)
    projector = put(repo / "mmproj-model-f16.gguf", random_projector("gemma4v").read_bytes())
    folder = shutil.copytree(small_model("mlx"), root / "me" / "b-4bit")

    models = found("mlx", "llamacpp")
    assert set(models) == {"a-Q4_K_M", "a-Q8_0", "you/a-Q8_0", "b-4bit"}
    assert local_files(models["b-4bit"]).path == fetch(spec("me/b-4bit", "mlx")).path == folder
    for text in ("a-q8_0", "me/a-GGUF:Q8_0"):
        files = fetch(spec(text))
        assert (files.path, files.projector) == (repo / "a-Q8_0.gguf", projector)
    assert not hub.asked

import pytest

from runner.errors import RunnerError
from runner.models import filenames
from runner.models.catalog import Catalog
from runner.models.spec import catalog_specs, parse_spec

GPT_OSS = "ggml-org/gpt-oss-20b-GGUF:MXFP4"
MLX_GPT_OSS = "mlx-community/gpt-oss-20b-MXFP4-Q8"


@pytest.mark.parametrize(
    ("text", "engine", "name", "source", "card"),
    [
        ("gpt-oss-20b", "llamacpp", "gpt-oss-20b", GPT_OSS, "gpt-oss-20b"),
        ("GPT-OSS-20B", "mlx", "gpt-oss-20b", MLX_GPT_OSS, "gpt-oss-20b"),
        ("big=gpt-oss-20b", "mlx", "big", MLX_GPT_OSS, "gpt-oss-20b"),
        ("ggml-org/gpt-oss-20b-GGUF", "llamacpp", "gpt-oss-20b", GPT_OSS, "gpt-oss-20b"),
        ("Qwen3-8B:Q8_0", "llamacpp", "Qwen3-8B", "Qwen/Qwen3-8B-GGUF:Q8_0", "Qwen3-8B"),
        ("me/thing-GGUF:Q8_0", "llamacpp", "thing-GGUF", "me/thing-GGUF:Q8_0", None),
        ("hf.co/me/thing:Q8_0", "llamacpp", "thing", "me/thing:Q8_0", None),
        ("https://huggingface.co/me/thing/", "mlx", "thing", "me/thing", None),
        ("me/gpt-oss-20b", "mlx", "gpt-oss-20b", "me/gpt-oss-20b", None),
        ("gpt-oss-20b=me/thing", "mlx", "gpt-oss-20b", "me/thing", None),
    ],
)
def test_what_a_source_means(spec, text, engine, name, source, card):
    found = spec(text, engine)
    assert (found.name, str(found.source), found.card and found.card.name) == (name, source, card)


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("a b.gguf", "a b"),
        ("lr=0.1.GGUF", "lr=0.1"),
        ("v1:2.gguf", "v1:2"),
        ("big-00002-of-00003.gguf", "big"),
    ],
)
def test_a_file_is_named_by_its_stem(spec, tmp_path, file, name):
    (tmp_path / file).touch()
    found = spec(tmp_path / file)
    assert (found.name, found.source.location) == (name, tmp_path / file)


def test_a_folder_wins_over_a_repo_of_the_same_spelling(spec, tmp_path, monkeypatch):
    (tmp_path / "me" / "thing").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert spec("me/thing/").source.location == tmp_path / "me" / "thing"


@pytest.mark.parametrize(
    ("text", "engine", "words"),
    [
        ("gpt-oss20b", "mlx", "the nearest card is gpt-oss-20b"),
        ("gpt-oss:20b", "llamacpp", "the nearest card is gpt-oss-20b"),
        ("models/missing.gguf", "llamacpp", "no such file or folder"),
        ("/no/such/folder", "mlx", "no such file or folder"),
        ("me/thing:Q4_K_M", "mlx", "use --engine llamacpp"),
        ("name=", "mlx", "needs a source"),
        ("=me/thing", "mlx", "cannot be a model's `name`"),
        ("a\nb=me/thing", "mlx", "cannot be a model's `name`"),
    ],
)
def test_a_bad_source_says_why(spec, text, engine, words):
    with pytest.raises(RunnerError, match=words):
        spec(text, engine)


@pytest.mark.parametrize(
    ("text", "engine"),
    [
        ("gpt-oss-20b", "mlx"),
        ("gpt-oss-20b:MXFP4", "llamacpp"),
        ("ggml-org/gpt-oss-20b-GGUF", "llamacpp"),
        ("me/both", "mlx"),
        ("me/gguf", "llamacpp"),
        ("me/embedder", "llamacpp"),
        ("me/unknown", "mlx"),
        ("m.gguf", "llamacpp"),
        ("sha256-0a1b", "llamacpp"),
        ("./", "llamacpp"),
    ],
)
def test_a_mac_gives_each_model_the_first_engine_that_can_load_it(
    hub, tmp_path, monkeypatch, text, engine
):
    hub.repos["me/both"] = {"model.safetensors": b"", "m.gguf": b""}
    hub.repos["me/gguf"] = {"config.json": b"", "m.gguf": b""}
    hub.repos["me/embedder"] = {"model.safetensors": b"", "1_Pooling/config.json": b""}
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.gguf").touch()
    (tmp_path / "sha256-0a1b").touch()
    assert parse_spec(text, Catalog.load(), "mlx", "llamacpp").engine == engine
    assert bool(hub.asked) == text.startswith("me/")


def test_the_catalog_lists_each_card_once_with_its_engine(hub, tmp_path):
    (tmp_path / "mine.toml").write_text("[weights]\nllamacpp = 'me/m-GGUF'")
    specs = catalog_specs(catalog := Catalog.load(tmp_path), "mlx", "llamacpp")
    assert len(specs) == len(catalog.cards) and not hub.asked
    assert [spec.name for spec in specs if spec.engine != "mlx"] == ["mine"]


REPO = [
    "README.md",
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m-Q6_K_L.gguf",
    "m-Q6_K.gguf",
    "m-IQ4_XS.gguf",
    "m-BF16.gguf",
    "mmproj-F16.gguf",
    "mtp-m-Q8_0.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
]


@pytest.mark.parametrize(
    ("quant", "files"),
    [
        ("", ["m-Q4_K_M.gguf"]),
        ("q6_k", ["m-Q6_K.gguf"]),
        ("UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        ("Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ("m-IQ4_XS.gguf", ["m-IQ4_XS.gguf"]),
        ("Q8_0", REPO[-2:]),
        ("F16", []),
        ("Q4_K", []),
    ],
)
def test_a_quantization_picks_one_model(quant, files):
    assert filenames.gguf_files(REPO, quant) == files

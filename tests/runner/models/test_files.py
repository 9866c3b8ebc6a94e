from dataclasses import replace

import gguf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.errors import RunnerError
from runner.models.files import fetch
from runner.models.headers import read_gguf_header
from runner.models.metadata import ModelKind, read_metadata
from runner.models.profile import Profile
from tests.support.models import MINILM, scripted_model

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def refusal(spec):
    with pytest.raises(RunnerError) as caught:
        fetch(spec)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_metadata_is_what_the_gguf_package_reads():
    path = scripted_model("gemma", "llamacpp")
    ours = read_gguf_header(path)
    for name, field in gguf.GGUFReader(path).fields.items():
        if not name.startswith("GGUF."):
            theirs = field.contents()
            assert (list(ours[name]) if isinstance(theirs, list) else ours[name]) == theirs


@pytest.mark.parametrize(
    ("corrupt", "words"),
    [
        (lambda data: b"", "not a GGUF"),
        (lambda data: b"<html>Sign in</html>", "not a GGUF"),
        (lambda data: LFS_POINTER, "git lfs pull"),
        (lambda data: data[:4], "corrupt or cut short"),
        (lambda data: data[:2000], "corrupt or cut short"),
        (lambda data: data[:-100], "is cut short"),
        (lambda data: data[:8] + b"\xff" * 16 + data[24:], "corrupt"),
    ],
)
def test_a_corrupt_gguf_gets_one_line(spec, tmp_path, gguf_bytes, corrupt, words):
    (path := tmp_path / "m.gguf").write_bytes(corrupt(gguf_bytes))
    assert words in (line := refusal(spec(path))) and str(path) in line


@settings(max_examples=60)
@given(st.integers(4, 900), st.binary(min_size=1, max_size=8))
def test_no_damage_to_a_header_gives_a_traceback(spec, tmp_path, gguf_bytes, at, noise):
    (path := tmp_path / "m.gguf").write_bytes(
        gguf_bytes[:at] + noise + gguf_bytes[at + len(noise) :]
    )
    try:
        assert fetch(spec(path)).path == path
    except RunnerError as error:
        assert str(path) in str(error)


@pytest.mark.parametrize(
    ("name", "corrupt", "words"),
    [
        ("model.safetensors", lambda data: data[:-8], "is cut short"),
        ("model.safetensors", lambda data: b"", "corrupt or cut short"),
        ("model.safetensors", lambda data: LFS_POINTER, "git lfs pull"),
        ("model.safetensors", None, "no safetensors weights"),
        ("config.json", lambda data: data[:50], "config.json is corrupt"),
        ("config.json", lambda data: b"[]", "config.json is corrupt"),
        ("config.json", lambda data: data.replace(b"32768", b'"x"'), "make no sense"),
        ("config.json", None, "has no config.json"),
        ("tokenizer.json", lambda data: data[:500], "tokenizer.json is corrupt"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("chat_template.jinja", lambda data: b"\xff\xfe\xff", "make no sense"),
    ],
)
def test_a_corrupt_folder_gets_one_line(spec, folder, engine_name, name, corrupt, words):
    data = (folder / name).read_bytes()
    (folder / name).unlink()
    if corrupt:
        (folder / name).write_bytes(corrupt(data))
    assert words in refusal(spec(folder, engine_name))


def test_a_missing_part_is_named(spec, folder, gguf_bytes):
    (folder / "model.safetensors").rename(folder / "model-00001-of-00002.safetensors")
    assert "model-00002-of-00002.safetensors" in refusal(spec(folder, "mlx"))
    (part := folder / "m-00001-of-00002.gguf").write_bytes(gguf_bytes)
    assert "m-00002-of-00002.gguf" in refusal(spec(part))


def test_a_folder_of_ggufs_is_chosen_from_like_a_repo(spec, tmp_path, gguf_bytes):
    for name in ("m-Q4_K_M.gguf", "m-Q8_0.gguf", "mmproj-F16.gguf"):
        (tmp_path / name).write_bytes(gguf_bytes)
    assert fetch(spec(tmp_path)).path.name == "m-Q4_K_M.gguf"
    assert fetch(spec(f"{tmp_path}:Q8_0")).path.name == "m-Q8_0.gguf"


def test_a_folder_of_different_models_is_not_guessed_at(spec, tmp_path, gguf_bytes):
    for name in ("a-Q4_K_M.gguf", "a-UD-Q8_K_XL.gguf", "b.gguf"):
        (tmp_path / name).write_bytes(gguf_bytes)
    assert "holds several models (a, b)" in refusal(spec(tmp_path))


def test_a_folders_architecture_is_judged_before_its_other_files(spec, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gemma3"}')
    assert "its architecture is gemma3" in refusal(spec(tmp_path))


def test_the_wrong_kind_of_file_for_an_engine_says_what_to_do(spec, folder):
    assert "name its folder" in refusal(spec(folder / "model.safetensors", "mlx"))
    assert "--engine llamacpp" in refusal(spec(MINILM, "mlx"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_read_the_same_however_they_were_saved(folder, encoding):
    clean = read_metadata(folder)
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert read_metadata(folder) == clean


def test_a_bundle_has_a_kind_and_counts_all_its_files(spec, folder):
    files = fetch(spec(folder))
    assert (files.kind, fetch(spec(MINILM)).kind) == (ModelKind.GENERATION, ModelKind.EMBEDDING)
    size = files.path.stat().st_size + (folder / "model.safetensors").stat().st_size
    assert replace(files, draft=folder).describe(Profile()).size_bytes == size


def test_a_reranking_model_is_not_served_as_another_kind(spec, tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "m.gguf", "bert")
    writer.add_token_list(["a"])
    writer.add_embedding_length(8)
    writer.add_pooling_type(gguf.PoolingType.RANK)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    files = fetch(spec(path))
    assert (files.kind, files.metadata.embedding_size) == (ModelKind.RERANKING, 0)

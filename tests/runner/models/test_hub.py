import io
import logging
import shutil
import sys
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from huggingface_hub import constants, snapshot_download

from runner.errors import RunnerError
from runner.models.files import fetch, local_files, path_on_disk
from runner.models.metadata import weight_files
from tests.support.models import MINILM, SMOLLM
from tests.support.processes import free_port


class Stop(Exception):
    pass


@pytest.fixture
def ggufs(hub, gguf_bytes):
    hub.repos["me/m-GGUF"] = {"m-Q4_K_M.gguf": gguf_bytes, "m-Q8_0.gguf": gguf_bytes + bytes(32)}
    return hub


def test_one_gguf_is_downloaded_and_then_needs_no_network(ggufs, spec, gguf_bytes):
    seen = []
    assert local_files(spec("me/m-GGUF:Q8_0")) is None and not ggufs.asked
    files = fetch(spec("me/m-GGUF:Q8_0"), lambda *state: seen.append(state))
    assert ggufs.sent == [("m-Q8_0.gguf", 0)]
    assert seen == sorted(seen) and seen[-1] == (*(len(gguf_bytes) + 32,) * 2, "downloading")
    ggufs.asked.clear()
    assert fetch(spec("me/m-GGUF:q8_0")) == local_files(spec("me/m-GGUF:Q8_0")) == files
    assert local_files(spec("me/m-GGUF:Q4_K_M")) is None and not ggufs.asked


def test_the_cache_is_shared_with_other_tools_both_ways(ggufs, spec):
    fetch(spec("me/m-GGUF:Q8_0"))
    snapshot_download("me/m-GGUF")
    fetch(spec("me/m-GGUF:Q4_K_M"))
    assert ggufs.sent == [("m-Q8_0.gguf", 0), ("m-Q4_K_M.gguf", 0)]


@pytest.mark.parametrize(("repo", "engine"), [(SMOLLM, "mlx"), (MINILM, "llamacpp")])
def test_a_repo_fetched_without_its_extras_counts_as_cached(spec, repo, engine):
    assert path_on_disk(spec(repo, engine))


def test_a_cache_from_a_tool_that_keeps_no_listing_is_used(ggufs, spec, tmp_path):
    files = fetch(spec("me/m-GGUF:Q8_0"))
    shutil.rmtree(tmp_path / "hub" / "models--me--m-GGUF" / "trees")
    assert local_files(spec("me/m-GGUF:Q8_0")) == files


def test_a_file_too_large_for_one_request_is_left_to_the_library(ggufs, spec, monkeypatch):
    limits = SimpleNamespace(**vars(constants) | {"MAX_HTTP_DOWNLOAD_SIZE": 1})
    monkeypatch.setattr("runner.models.hub.constants", limits)
    seen = []
    size = fetch(spec("me/m-GGUF"), lambda *state: seen.append(state)).path.stat().st_size
    assert seen[-1] == (size, size, "downloading")


def test_an_interrupted_download_resumes(ggufs, spec, gguf_bytes, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 4096)

    def interrupt(done, total, _):
        if done > total // 2:
            raise Stop

    with pytest.raises(Stop):
        fetch(spec("me/m-GGUF"), interrupt)
    assert local_files(spec("me/m-GGUF")) is None
    seen = []
    files = fetch(spec("me/m-GGUF"), lambda done, *_: seen.append(done))
    assert files.path.read_bytes() == gguf_bytes
    assert ggufs.sent[1][1] == seen[0] >= len(gguf_bytes) // 2 - 4096


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_connection_is_resumed(ggufs, spec, gguf_bytes, monkeypatch, ranges):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 4096)
    ggufs.cuts, ggufs.ranges = [8192, 0, 4096], ranges
    assert fetch(spec("me/m-GGUF")).path.read_bytes() == gguf_bytes
    assert [start for _, start in ggufs.sent] == ([0, 8192, 8192, 12288] if ranges else [0] * 4)


def test_a_connection_that_keeps_breaking_is_given_up(ggufs, spec):
    ggufs.cuts = [0] * 100
    with pytest.raises(RunnerError, match=r"keeps breaking.*again to resume"):
        fetch(spec("me/m-GGUF"))


def test_a_download_that_arrives_damaged_is_not_kept(ggufs, spec, gguf_bytes):
    ggufs.damaged.add("m-Q4_K_M.gguf")
    with pytest.raises(RunnerError, match="damaged on its way"):
        fetch(spec("me/m-GGUF"))
    ggufs.damaged.clear()
    assert fetch(spec("me/m-GGUF")).path.read_bytes() == gguf_bytes


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_file_damaged_in_the_cache_is_repaired_by_a_refresh(hub, spec, folder, name):
    hub.publish("me/m", folder)
    path = fetch(spec("me/m", "mlx")).path / name
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(RunnerError, match="runner pull --refresh --engine mlx me/m"):
        fetch(spec("me/m", "mlx"))
    fetch(spec("me/m", "mlx"), refresh=True)
    assert path.read_bytes() == (folder / name).read_bytes()


def test_a_refresh_repairs_a_file_that_is_left_to_the_library(ggufs, spec, gguf_bytes, monkeypatch):
    limits = SimpleNamespace(**vars(constants) | {"MAX_HTTP_DOWNLOAD_SIZE": 1})
    monkeypatch.setattr("runner.models.hub.constants", limits)
    fetch(spec("me/m-GGUF")).path.write_bytes(gguf_bytes[:-1] + bytes([gguf_bytes[-1] ^ 1]))
    assert fetch(spec("me/m-GGUF"), refresh=True).path.read_bytes() == gguf_bytes


def test_a_refresh_takes_a_newer_revision(ggufs, spec, gguf_bytes):
    old = fetch(spec("me/m-GGUF")).path
    ggufs.repos["me/m-GGUF"]["m-Q4_K_M.gguf"] = gguf_bytes + bytes(64)
    assert fetch(spec("me/m-GGUF")).path == old
    new = fetch(spec("me/m-GGUF"), refresh=True).path
    assert new.stat().st_size == len(gguf_bytes) + 64
    assert fetch(spec("me/m-GGUF")).path == new


def test_a_split_gguf_is_downloaded_in_all_its_parts(hub, spec, tmp_path):
    (parts := tmp_path / "repo" / "Q8_0").mkdir(parents=True)
    writer = gguf.GGUFWriter(parts / "m-Q8_0.gguf", "llama", split_max_tensors=1)
    writer.add_token_list(["a", "b"])
    for name in "abc":
        writer.add_tensor(name, np.zeros((4, 4), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    hub.publish("me/split", parts.parent)
    path = fetch(spec("me/split:Q8_0")).path
    assert path.name == "m-Q8_0-00001-of-00003.gguf" and len(hub.sent) == 3
    weight_files(path)[1].unlink()
    assert local_files(spec("me/split:Q8_0")) is None
    assert all(part.exists() for part in weight_files(fetch(spec("me/split:Q8_0")).path))


def test_only_a_models_own_files_are_downloaded(hub, spec, folder):
    hub.publish("me/m", folder)
    extras = ["modeling.py", "pytorch_model.bin", "original/model.safetensors", "onnx/model.onnx"]
    hub.repos["me/m"] |= dict.fromkeys(extras, b"x")
    assert fetch(spec("me/m")).path.suffix == ".gguf"
    assert "model.safetensors" in hub.downloaded and not hub.downloaded & set(extras)


@pytest.mark.parametrize(
    ("repo", "cure"),
    [
        ("openai/gpt-oss-20b", "--model ggml-org/gpt-oss-20b-GGUF:MXFP4"),
        ("me/other", "OWNER/other-GGUF:Q4_K_M"),
    ],
)
def test_another_architecture_is_refused_before_its_weights_come(hub, spec, folder, repo, cure):
    hub.publish(repo, folder)
    hub.repos[repo]["config.json"] = b'{"model_type": "gpt_oss"}'
    with pytest.raises(RunnerError, match=f"its architecture is gpt_oss.*{cure}"):
        fetch(spec(repo))
    assert "model.safetensors" not in hub.downloaded


def test_an_unknown_quantization_is_refused_before_any_download(hub, spec, folder):
    hub.publish("me/m", folder)
    with pytest.raises(RunnerError, match=r"Q4_K_X cannot be made here, only .*Q4_K_M"):
        fetch(spec("me/m:Q4_K_X"))
    assert not hub.sent


def test_only_the_weights_that_the_index_names_are_downloaded(hub, spec, folder, engine_name):
    hub.publish("me/m", folder)
    files = hub.repos["me/m"]
    files["new.safetensors"], files["model.safetensors"] = files["model.safetensors"], b"old"
    files["model.safetensors.index.json"] = b'{"weight_map": {"x": "new.safetensors"}}'
    assert fetch(spec("me/m", engine_name)) == local_files(spec("me/m", engine_name))
    assert "model.safetensors" not in hub.downloaded


@pytest.mark.parametrize(
    ("text", "engine", "words"),
    [
        ("me/a..b", "mlx", "neither a folder here nor a repo"),
        ("me/nothing", "mlx", "neither a folder here nor a repo"),
        ("me/m-GGUF:Q5_0", "llamacpp", "no Q5_0 GGUF: ask for one of Q4_K_M, Q8_0"),
        ("me/m-GGUF", "mlx", "no safetensors weights: use --engine llamacpp"),
        ("me/gated", "llamacpp", "gated: accept its terms.*HF_TOKEN"),
    ],
)
def test_a_repo_that_cannot_be_had_says_why(ggufs, spec, text, engine, words):
    ggufs.repos["me/gated"] = ggufs.repos["me/m-GGUF"]
    ggufs.gated.add("me/gated")
    with pytest.raises(RunnerError, match=words):
        fetch(spec(text, engine))


def test_no_network_is_one_line(hub, spec, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(RunnerError, match=r"^cannot download me/m from http.*$"):
        fetch(spec("me/m"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(RunnerError, match="unset HF_HUB_OFFLINE"):
        fetch(spec("me/m"))


@pytest.mark.parametrize("largest_request", [1, constants.MAX_HTTP_DOWNLOAD_SIZE])
def test_a_full_disk_is_found_before_the_download(ggufs, spec, monkeypatch, largest_request):
    monkeypatch.setattr(constants, "MAX_HTTP_DOWNLOAD_SIZE", largest_request)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=10))
    with pytest.raises(RunnerError, match="make room, or set HF_HOME"):
        fetch(spec("me/m-GGUF"))
    assert not ggufs.sent


def test_progress_is_a_bar_on_a_terminal_and_lines_in_a_log(ggufs, spec, monkeypatch, caplog):
    with caplog.at_level(logging.INFO, "runner"):
        fetch(spec("me/m-GGUF:Q8_0"))
    assert "downloading m-GGUF: 100% of" in caplog.text
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    fetch(spec("me/m-GGUF:Q4_K_M"))
    assert "m-GGUF: 100%|" in terminal.getvalue()

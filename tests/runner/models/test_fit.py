import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from runner.engines.machine import Device
from runner.errors import RunnerError
from runner.models.catalog import Catalog
from runner.models.files import fetch, stored_path
from runner.models.fit import STARTER, check_fit, default_spec, memory_need
from tests.support.models import MINILM


def machine(gigabytes):
    return Device("CPU", int(gigabytes * 10**9), 0)


def test_gpt_oss_20b_fits_a_12_gb_card_with_its_hosts_memory(hub, spec):
    check_fit(spec("gpt-oss-20b"), machine(12 + 8))
    with pytest.raises(RunnerError, match=r"needs about 66.0 GB.* has 20.0 GB.*--ignore-fit"):
        check_fit(spec("gpt-oss-120b"), machine(12 + 8))
    assert not hub.asked


@pytest.mark.parametrize("source", ["Qwen/Qwen3-8B-GGUF:Q8_0", "me/m:Q8_0"])
def test_weights_that_no_card_measures_are_measured_without_a_download(hub, spec, source):
    hub.repos[source.partition(":")[0]] = {"Q8_0.gguf": bytes(2 * 10**6), "F16.gguf": bytes(10**7)}
    with pytest.raises(RunnerError, match="needs about 302 MB"):
        check_fit(spec(source), machine(0.3))
    assert not hub.sent


@pytest.mark.parametrize(
    ("gigabytes", "better"),
    [(128, "gpt-oss-120b"), (24, "gpt-oss-20b"), (11, "Qwen3.5-9B"), (5, "Qwen3.5-4B"), (2, "")],
)
def test_with_nothing_on_disk_the_starter_runs_and_a_better_one_is_named(
    hub, engine_name, gigabytes, better
):
    chosen, hint = default_spec(Catalog.load(), engine_name, machine(gigabytes))
    assert chosen.name == STARTER and not hub.asked
    assert hint.partition(": ")[2] == (better and f"runner --engine {engine_name} --model {better}")


def test_the_best_model_on_disk_that_fits_is_served(hub, spec, gguf_bytes):
    for name in ("gpt-oss-120b", "Qwen3.5-9B", "Qwen3-8B"):
        source = spec(name).source
        hub.repos[source.location] = {f"m-{source.quant}.gguf": gguf_bytes}
        fetch(spec(name))
    hub.asked.clear()
    assert default_spec(Catalog.load(), "llamacpp", machine(128)) == (spec("gpt-oss-120b"), "")
    assert default_spec(Catalog.load(), "llamacpp", machine(24)) == (spec("Qwen3.5-9B"), "")
    assert default_spec(Catalog.load(), "mlx", machine(24))[0].name == STARTER
    assert not hub.asked


def test_a_users_chat_model_beats_the_starter_but_an_embedder_does_not(spec, folder, tmp_path):
    (tmp_path / "a.toml").write_text(f"[weights]\nllamacpp = '{stored_path(spec(MINILM))}'")
    (tmp_path / "b.toml").write_text(f"[weights]\nllamacpp = '{folder}'")
    assert default_spec(Catalog.load(tmp_path), "llamacpp", machine(2))[0].name == "b"


@pytest.fixture
def mac(monkeypatch):
    """16 GB, of which Metal may hold two thirds."""
    monkeypatch.setattr("runner.models.fit.is_apple_silicon", lambda: True)
    monkeypatch.setattr("runner.models.fit.host_memory", lambda: (16 * 2**30, 0))
    return Device("Metal (Apple M2)", 16 * 2**30 * 2 // 3, 0)


def test_a_mac_is_told_of_llamacpp_only_where_that_would_fit(hub, spec, mac):
    with pytest.raises(RunnerError, match=r"serve it with --engine llamacpp, where --cpu-moe"):
        check_fit(spec("gpt-oss-20b", "mlx"), mac)
    with pytest.raises(RunnerError, match=r"M2\)\): choose a smaller"):
        check_fit(spec("gpt-oss-120b", "mlx"), mac)


@pytest.mark.parametrize(
    ("quant", "engine", "on_mac", "gigabytes"),
    [
        ("", "llamacpp", False, 2.3),
        (":F16", "llamacpp", False, 6.8),
        ("", "mlx", True, 6.8),
        ("", "mlx", False, 13.2),
    ],
)
def test_the_need_of_unquantized_weights_follows_how_they_are_loaded(
    hub, spec, monkeypatch, quant, engine, on_mac, gigabytes
):
    monkeypatch.setattr("runner.models.fit.is_apple_silicon", lambda: on_mac)
    assert round(memory_need(spec(f"SmolLM3-3B{quant}", engine)) / 1e9, 1) == gigabytes
    assert not hub.asked


@pytest.mark.parametrize(("quantized", "megabytes"), [(False, 4.2), (True, 2.1)])
def test_mlx_on_linux_needs_float32_before_and_after_the_download(
    hub, spec, folder, monkeypatch, quantized, megabytes
):
    monkeypatch.setattr("runner.models.fit.is_apple_silicon", lambda: False)
    weights = np.zeros(500_000, np.uint32) if quantized else np.zeros(10**6, np.float16)
    save_file({"w": weights}, folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps({"quantization": {"bits": 4}} if quantized else {})
    )
    hub.publish("me/m", folder)
    for source in ("me/m", folder):
        assert round(memory_need(spec(source, "mlx")) / 1e6 - 300, 1) == megabytes
    assert hub.downloaded == {"config.json"}

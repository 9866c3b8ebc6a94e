import pytest

from runner.engines.machine import Device
from runner.errors import RunnerError
from runner.models.catalog import Catalog
from runner.models.files import fetch, stored_path
from runner.models.fit import STARTER, check_fit, default_spec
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

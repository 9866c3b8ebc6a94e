"""The probe's verdicts, on real engines in this process."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from runner.node.transfer import compare
from runner.node.transfer.probe import PROBE_TOKENS
from tests.support.random_gguf import random_gguf
from tests.support.random_pairs import random_pair


def verdict(source, target):
    return target.judge(source.reference(target.prompt).blocks)


def altered(folder, tmp_path, weights=lambda name, values: values, **config):
    copy = shutil.copytree(folder, tmp_path / "model")
    tensors = load_file(copy / "model.safetensors")
    save_file({name: weights(name, t) for name, t in tensors.items()}, copy / "model.safetensors")
    settings = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(settings | config))
    return copy


@pytest.mark.parametrize("architecture", ["llama", "smollm3", "qwen3", "gpt-oss"])
def test_the_same_weights_pass_between_engines(worker, architecture):
    one, other = (worker(name, random_pair(name, architecture)) for name in ("llamacpp", "mlx"))
    for link in (verdict(one, other), verdict(other, one)):
        assert not link.refusal
        assert link.divergence < 1e-3
        assert link.token_bytes > 0
        assert (link.checkpoint_bytes > 0) == (architecture == "gpt-oss")


def test_a_recurrent_state_passes_within_an_engine(worker):
    probe = worker("llamacpp", random_gguf("qwen35"))
    link = verdict(probe, probe)
    assert not link.refusal
    assert link.checkpoint_bytes > 0


def test_it_measures_speeds_and_leaves_no_load_and_nothing_stored(worker):
    probe = worker("llamacpp", random_pair("llamacpp", "gpt-oss"))
    verdict(probe, probe)
    load = probe._core.load()
    assert load.prefill_speed > 0 < load.decode_speed
    assert (load.running, load.waiting) == (0, 0)
    assert not probe._store._children


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"seed": 1}, "differ by"),
        ({"rope_base": 500}, "another RoPE"),
        ({"architecture": "gpt-oss"}, "other tensors"),
    ],
)
def test_another_model_under_the_same_name_is_refused(worker, options, reason):
    ours = worker("llamacpp", random_pair("llamacpp"))
    theirs = worker("mlx", random_pair("mlx", **options))
    assert reason in verdict(theirs, ours).refusal
    assert reason in verdict(ours, theirs).refusal


def test_other_weights_are_refused_where_all_distributions_are_flat(worker, tmp_path):
    flat = altered(random_pair("mlx"), tmp_path, lambda name, t: t * ("lm_head" not in name))
    other = worker("llamacpp", random_pair("llamacpp", seed=1))
    assert "differ by" in verdict(other, worker("mlx", flat)).refusal


def test_a_rope_that_differs_only_far_into_a_prompt_is_refused(worker, tmp_path, monkeypatch):
    scaling = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8192}
    scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaled = worker("mlx", altered(random_pair("mlx"), tmp_path, rope_scaling=scaling))
    plain = worker("llamacpp", random_pair("llamacpp"))
    assert "another RoPE" in verdict(scaled, plain).refusal
    monkeypatch.setattr(compare, "_MAX_ANGLE", np.pi)
    assert not verdict(scaled, plain).refusal, "the KL alone would have let it pass"


@pytest.mark.parametrize(
    ("noise", "limit", "reason"), [(0.005, 0.01, ""), (0.06, 0.01, "by a KL of"), (0.06, 1, "")]
)
def test_the_kl_decides_between_roundings_of_one_model(worker, tmp_path, noise, limit, reason):
    random = np.random.default_rng(0)

    def rounded(name, values):
        return (values * (1 + noise * random.standard_normal(values.shape))).astype(np.float32)

    theirs = worker("mlx", altered(random_pair("mlx"), tmp_path, rounded))
    link = verdict(theirs, worker("llamacpp", random_pair("llamacpp"), limit))
    assert link.divergence > 0
    assert reason in link.refusal
    assert bool(link.refusal) == bool(reason)


def test_numbers_that_are_not_finite_are_refused(worker):
    probe = worker("llamacpp", random_pair("llamacpp"))
    (block,) = probe.reference(probe.prompt).blocks
    assert block.end == PROBE_TOKENS
    poisoned = block._replace(tensors={name: t * np.nan for name, t in block.tensors.items()})
    assert "NaN" in probe.judge([poisoned]).refusal

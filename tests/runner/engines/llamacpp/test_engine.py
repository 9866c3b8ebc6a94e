import logging
import re
import subprocess
import sys
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import pytest

from runner.engines import worker_environment
from runner.engines.interface import Chunk, EngineSettings
from runner.engines.llamacpp import device, engine, native
from runner.engines.llamacpp.footprint import cache_costs
from runner.engines.llamacpp.model import measure
from runner.engines.llamacpp.offload import MemoryBudget, Placement
from runner.errors import InvalidRequest, RunnerError
from tests.support.engines import ROUNDING, PlainRequest, checked_request, run, text
from tests.support.random_gguf import ARCHITECTURES, WINDOW, random_gguf, write


def test_a_model_is_measured_without_its_weights():
    native.start()
    path = random_gguf("gpt-oss")
    model = measure(path)
    tensors = gguf.GGUFReader(path).tensors
    assert model.weights + model.input == sum(tensor.n_bytes for tensor in tensors)
    assert model.layers[0].experts == 3 * 4 * (64 * 64 + 64) * 4
    # One of the two layers sees everything: keys and values, two heads of 16, half precision.
    assert model.per_token == 2 * 2 * 16 * 2
    assert model.per_sequence >= 32 * model.per_token


def test_a_gguf_in_several_files_is_one_model(llamacpp, tmp_path):
    write(tmp_path / "model.gguf", "llama", split_max_tensors=8)
    first, whole = tmp_path / "model-00001-of-00003.gguf", random_gguf("llama")
    requests = [PlainRequest(text(1, 9), 9) for _ in range(2)]
    for path, request in zip((first, whole), requests, strict=True):
        run(llamacpp(path), request)
    assert requests[0].reply == requests[1].reply
    assert measure(first) == measure(whole)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: b"<html>" + data,
        lambda data: data[:2000],
        lambda data: data[:-2000],
        lambda data: data.replace(b"llama", b"lemur"),
    ],
    ids=["empty", "no GGUF", "cut in the header", "cut in the weights", "unknown architecture"],
)
def test_a_damaged_file_gets_one_line(llamacpp, tmp_path, capfd, damage):
    path = tmp_path / "damaged.gguf"
    path.write_bytes(damage(random_gguf("llama").read_bytes()))
    with pytest.raises(RunnerError, match=r"^llama.cpp cannot load .*damaged.gguf \(.+\): [^\n]+$"):
        llamacpp(path)
    assert capfd.readouterr() == ("", "")


def test_a_failed_allocation_is_planned_again_with_less(llamacpp, monkeypatch):
    tried, context = [], engine.Context

    def scarce(model, limits, *rest):
        tried.append(limits.cells)
        if limits.cells > 9000:
            raise native.LoadError("out of memory")
        return context(model, limits, *rest)

    monkeypatch.setattr(engine, "Context", scarce)
    monkeypatch.setattr(device, "host_memory", lambda: (10**7, 10**7))
    run(llamacpp("llama"), request := PlainRequest([1], 3))
    assert tried == sorted(set(tried), reverse=True)
    assert tried[0] > 9000 >= tried[-1]
    assert len(request.reply) == 3


def test_a_context_past_the_models_training_is_allowed_with_a_warning(llamacpp, caplog):
    with caplog.at_level(logging.WARNING):
        assert llamacpp("llama", context=5000).engine.context == 5000
    assert "trained on 4096 tokens" in caplog.text


def test_a_chat_model_makes_no_embeddings(llamacpp):
    with pytest.raises(InvalidRequest, match="name an embedding model"):
        llamacpp("llama").engine.embed([1])


def test_damaged_weights_fail_the_request_instead_of_writing_noise(llamacpp, tmp_path):
    path = tmp_path / "nan.gguf"
    path.write_bytes(random_gguf("llama").read_bytes())
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path, "r+").tensors}
    tensors["output.weight"].data[7] = np.nan
    run(llamacpp(path), request := PlainRequest([1], 3))
    assert (request.reply, "weights may be damaged" in str(request.error)) == ([], True)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_estimated_cache_is_the_size_of_llamacpps_own(architecture, cold):
    context, sizes = cold(architecture).context, []
    for length in (WINDOW + 64, 500):
        context.truncate(0, 0)
        context.evaluate([Chunk(0, 0, text(1, length), 0)])
        sizes.append(llama_cpp.llama_state_seq_get_size(context.pointer, 0))
    model = measure(random_gguf(architecture))
    grown = (sizes[1] - sizes[0]) / (500 - WINDOW - 64)
    assert 0 <= grown - model.per_token <= 24  # a saved cell also states its position
    assert sizes[1] - 500 * grown <= model.per_sequence + 256
    assert model.per_sequence <= 3 * sizes[0]


def test_layers_may_differ_in_their_cache():
    keys = {
        "attention.head_count": [8],
        "attention.head_count_kv": [2, 4, 2, 4],
        "attention.key_length": [512],
        "attention.value_length": [512],
        "attention.key_length_swa": [256],
        "attention.value_length_swa": [256],
        "attention.sliding_window_pattern": [1, 0, 1, 0],
        "attention.shared_kv_layers": [2],
    }
    assert cache_costs("gemma4", keys, [{"attn_k"}] * 4, 64) == (4 * 1024 * 2, 2 * 512 * 2 * 128)
    latent = {"attention.key_length": [576], "attention.key_length_mla": [256]}
    assert cache_costs("deepseek2", latent | {"attention.head_count_kv": [1]}, [()], 0) == (1152, 0)


@pytest.mark.parametrize("architecture", ["llama", "gpt-oss", "qwen35"])
def test_the_pool_starts_small_and_grows_without_losing_a_token(architecture, llamacpp, cold):
    scheduler = llamacpp(architecture, slots=2)
    context = scheduler.engine._context
    assert context.cells == 2048
    shared = text(1, 900)
    requests = [checked_request(shared + text(seed, 500), 150) for seed in (2, 3)]
    run(scheduler, *requests)
    assert context.cells == 4096
    run(scheduler, again := checked_request(requests[0].tokens, 3))
    assert again.cached_tokens == len(requests[0].tokens) - 1
    cold(architecture).check(*requests, again)


def test_a_trim_past_the_window_is_silently_wrong_without_a_checkpoint(cold):
    """The fault that the scheduler's tests guard against can be seen with this model."""
    model, prompt = cold("gpt-oss"), text(1, 1800)
    expected = model.logprobs(prompt, 300)[0]
    model.context.truncate(0, 300)
    assert model.context.evaluate([Chunk(0, 300, prompt[300:301], 1)])
    logits = model.context.logits(1)[0]
    assert abs(logits - np.logaddexp.reduce(logits) - expected).max() > 10 * ROUNDING


def test_loading_reports_its_progress():
    fractions = []
    engine.load(random_gguf("llama"), EngineSettings(threads=1), fractions.append).close()
    assert fractions == sorted(fractions)
    assert (fractions[0], len(fractions) > 5, fractions[-1]) == (0, True, 1)


def test_the_memory_bound_sizes_the_cache_whatever_is_free(llamacpp, monkeypatch):
    contexts = []
    for free, bound in ((10**9, 2_000_000), (10**7, 2_000_000), (10**9, 10**8)):
        monkeypatch.setattr(device, "host_memory", lambda free=free: (10**10, free))
        contexts.append(llamacpp("llama", memory_bytes=bound).engine.capabilities.cache_bytes)
    assert contexts[0] == contexts[1] < 2_000_000 < contexts[2]


def test_fewer_threads_can_be_set_while_it_runs(llamacpp, cold):
    scheduler = llamacpp("llama", threads=2)
    for asked, used in ((1, 1), (8, 2)):
        scheduler.engine.set_threads(asked)
        assert llama_cpp.llama_n_threads(scheduler.engine._context.pointer) == used
        run(scheduler, request := checked_request(text(asked, 9), 2))
        cold("llama").check(request)


@pytest.mark.linux
def test_huge_pages_are_asked_for_where_the_weights_are():
    path = random_gguf("llama", width=512, layers=8)
    code = (
        "import sys, pathlib; from runner.engines import interface, load_engine;"
        "engine = load_engine('llamacpp', pathlib.Path(sys.argv[1]), interface.EngineSettings());"
        "print(open('/proc/self/smaps').read())"
    )
    command, environment = [sys.executable, "-c", code, path], worker_environment("llamacpp")
    maps = subprocess.check_output(command, env=environment, text=True)
    regions = re.findall(r"^Size: +(\d+) kB.*?^VmFlags:([^\n]*)", maps, re.MULTILINE | re.DOTALL)
    largest = max((int(size) for size, flags in regions if " hg" in flags), default=0)
    modes = Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
    assert str(path) not in maps
    assert 1024 * largest >= measure(path).weights or "[madvise]" not in modes


def test_weights_that_nearly_fill_the_memory_stay_mapped():
    model = measure(random_gguf("llama"))
    size = model.input + model.weights
    assert engine.is_mapped(model, MemoryBudget(size), Placement(), free=size)
    assert not engine.is_mapped(model, MemoryBudget(size), Placement(), free=2 * size)

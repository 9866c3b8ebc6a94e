import logging

import gguf
import numpy as np
import pytest

from runner.engines.llamacpp import device, engine, native
from runner.engines.llamacpp.model import measure
from runner.errors import InvalidRequest, RunnerError
from tests.support.engines import PlainJob, run, text
from tests.support.random_gguf import random_gguf, write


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


def test_a_gguf_in_several_files_is_one_model(load, tmp_path):
    write(tmp_path / "model.gguf", "llama", split_max_tensors=8)
    first, whole = tmp_path / "model-00001-of-00003.gguf", random_gguf("llama")
    jobs = [PlainJob(text(1, 9), 9) for _ in range(2)]
    for path, job in zip((first, whole), jobs, strict=True):
        run(load(path), job)
    assert jobs[0].reply == jobs[1].reply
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
def test_a_damaged_file_gets_one_line(load, tmp_path, capfd, damage):
    path = tmp_path / "damaged.gguf"
    path.write_bytes(damage(random_gguf("llama").read_bytes()))
    with pytest.raises(RunnerError, match=r"^llama.cpp cannot load .*damaged.gguf \(.+\): [^\n]+$"):
        load(path)
    assert capfd.readouterr() == ("", "")


def test_a_failed_allocation_is_planned_again_with_less(load, monkeypatch):
    tried, context = [], engine.Context

    def scarce(model, cells, *rest):
        tried.append(cells)
        if cells > 9000:
            raise native.LoadError("out of memory")
        return context(model, cells, *rest)

    monkeypatch.setattr(engine, "Context", scarce)
    monkeypatch.setattr(device, "host_memory", lambda: (10**7, 10**7))
    run(load("llama"), job := PlainJob([1], 3))
    assert tried == sorted(set(tried), reverse=True)
    assert tried[0] > 9000 >= tried[-1]
    assert len(job.reply) == 3


def test_a_context_past_the_models_training_is_allowed_with_a_warning(load, caplog):
    with caplog.at_level(logging.WARNING):
        assert load("llama", context=5000).context == 5000
    assert "trained on 4096 tokens" in caplog.text


def test_a_chat_model_makes_no_embeddings(load):
    with pytest.raises(InvalidRequest, match="name an embedding model"):
        load("llama").embed([1])


def test_damaged_weights_fail_the_request_instead_of_writing_noise(load, tmp_path):
    path = tmp_path / "nan.gguf"
    path.write_bytes(random_gguf("llama").read_bytes())
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path, "r+").tensors}
    tensors["output.weight"].data[7] = np.nan
    run(load(path), job := PlainJob([1], 3))
    assert (job.reply, "weights may be damaged" in str(job.error)) == ([], True)

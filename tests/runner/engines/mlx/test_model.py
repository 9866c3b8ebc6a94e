import gc
import json
import weakref
from contextlib import closing

import mlx.core as mx
import pytest

from runner.engines import load_engine
from runner.engines.interface import EngineSettings
from runner.engines.mlx.model import MlxModel
from runner.errors import InvalidRequest, RunnerError
from runner.scheduler.scheduler import Scheduler
from tests.support.engines import PlainRequest, run
from tests.support.random_mlx import Oracle, prompt_of, write_model


def configure(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def cut(path, share):
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * share)])


def fill_with_nan(folder):
    path = str(folder / "model.safetensors")
    weights = {name: mx.full(w.shape, mx.nan) for name, w in mx.load(path).items()}
    mx.save_safetensors(path, weights)


DAMAGE = {
    "half the weights": (lambda f: cut(f / "model.safetensors", 0.5), "download it again"),
    "the last bytes lost": (lambda f: cut(f / "model.safetensors", 0.999), "download it again"),
    "empty weights": (lambda f: cut(f / "model.safetensors", 0), "download it again"),
    "a Git LFS pointer": (
        lambda f: (f / "model.safetensors").write_text("version https://git-lfs"),
        "download it again",
    ),
    "no weights": (lambda f: (f / "model.safetensors").unlink(), "No safetensors"),
    "NaN weights": (fill_with_nan, "NaN"),
    "half a config": (lambda f: cut(f / "config.json", 0.5), "download it again"),
    "a list for a config": (lambda f: (f / "config.json").write_text("[]"), "download it again"),
    "no config": (lambda f: (f / "config.json").unlink(), "config.json"),
    "another shape": (lambda f: configure(f, hidden_size=64), "shape"),
    "more layers": (lambda f: configure(f, num_hidden_layers=3), "Missing"),
    "an unknown architecture": (lambda f: configure(f, model_type="novel"), "novel not supported"),
    "an encoder": (lambda f: configure(f, model_type="bert"), "embedding model"),
    "half a tokenizer": (lambda f: cut(f / "tokenizer.json", 0.5), "tokenizer"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_model_gets_one_clear_line(tmp_path, capfd, kind):
    damage, words = DAMAGE[kind]
    damage(write_model(tmp_path))
    with pytest.raises(RunnerError, match=words) as caught:
        load_engine("mlx", tmp_path, EngineSettings())
    assert str(tmp_path) in str(caught.value)
    assert "\n" not in str(caught.value)
    assert capfd.readouterr() == ("", "")


def test_a_models_own_code_is_never_run(tmp_path):
    (write_model(tmp_path) / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    configure(tmp_path, auto_map={"AutoModel": "own.Model", "AutoTokenizer": ["own.T", None]})
    load_engine("mlx", tmp_path, EngineSettings()).close()
    configure(tmp_path, model_file="own.py")
    with pytest.raises(RunnerError, match="never run"):
        load_engine("mlx", tmp_path, EngineSettings())
    assert not (tmp_path / "ran").exists()


def test_a_quantized_model_says_what_it_says_without_a_cache(tmp_path):
    write_model(tmp_path, "gpt_oss", bits=4)
    requests = [PlainRequest(prompt_of(n), 12, top_logprobs=1) for n in (5, 20)]
    with closing(load_engine("mlx", tmp_path, EngineSettings())) as engine:
        run(Scheduler(engine), *requests)
    Oracle(tmp_path).check(*requests)


def test_a_cpu_computes_in_float32(mlx_rig):
    assert mlx_rig(dtype=mx.float16).model.weight_bytes == mlx_rig().model.weight_bytes


def test_what_mlx_does_not_do_is_refused(mlx_rig):
    with pytest.raises(InvalidRequest, match="no embeddings"):
        mlx_rig().scheduler().engine.embed([1])


def test_closing_frees_the_weights(tmp_path):
    engine = load_engine("mlx", write_model(tmp_path), EngineSettings())
    model = weakref.ref(engine._model)
    scheduler = Scheduler(engine)
    scheduler.add(PlainRequest([1, 2], 9))
    scheduler.step()
    scheduler.step()
    engine.close()
    gc.collect()
    assert model() is None


def test_loading_reports_its_progress(tmp_path):
    fractions = []
    MlxModel(write_model(tmp_path, "gemma4_text"), fractions.append)
    assert fractions == sorted(fractions)
    assert fractions[0] < fractions[-1] == 1

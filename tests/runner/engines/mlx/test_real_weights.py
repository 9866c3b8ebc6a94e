"""SmolLM2, in a process with a worker's environment: without OpenBLAS this would take minutes."""

import json
import subprocess
import sys
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from runner.engines import load_engine, worker_environment
from runner.engines.interface import EngineSettings
from runner.engines.tokenizer import Span
from tests.support.engines import PlainRequest, RecordingScheduler, run
from tests.support.models import ROOT, SMOLLM

TEXT = "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday, Monday, Tuesday, Wednesday,"


def replies(folder):
    engine = load_engine("mlx", Path(folder), EngineSettings(threads=1, context=256))
    prompt = engine.tokenizer.encode([Span(TEXT)])
    alone, *batched = requests = [PlainRequest(prompt, 8) for _ in range(3)]
    scheduler = RecordingScheduler(engine)
    steps = len(run(scheduler, alone))
    run(scheduler, *batched)
    texts = [
        b"".join(engine.tokenizer.pieces[t] for t in request.reply).decode() for request in requests
    ]
    return texts, steps, [len(prompt) - request.cached_tokens for request in batched]


def test_speculative_cached_and_batched_runs_agree():
    folder = Path(try_to_load_from_cache(SMOLLM, "config.json")).parent
    command = [sys.executable, "-m", "tests.runner.engines.mlx.test_real_weights", folder]
    output = subprocess.check_output(command, env=worker_environment("mlx"), cwd=ROOT)
    texts, steps, computed = json.loads(output)
    assert texts == [" Thursday, Friday, Saturday, Sunday,"] * 3
    assert steps < 8
    assert computed == [1, 1]


if __name__ == "__main__":
    print(json.dumps(replies(sys.argv[1])))

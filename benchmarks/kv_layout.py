"""A prompt's KV cache, moved within and between the engines, beside the target's own prefill."""

import os
import statistics
import sys
import time
from contextlib import ExitStack, closing
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

from benchmarks.local_model import SMOLLM
from benchmarks.mlx_overhead import CountedRequest
from runner.engines import load_engine
from runner.engines.interface import Chunk, Engine, EngineSettings, SamplingParams, StepPlan
from runner.engines.mlx.environment import worker_environment
from runner.engines.tokenizer import Span
from runner.models.catalog import Catalog
from runner.models.files import fetch
from runner.models.spec import parse_spec

BLOCK = 128
COLD, RESTORED = 0, 1  # sequences
TEXT = Path(__file__).parents[1] / "docs" / "architecture.md"


def logprobs_after(engine: Engine, sequence: int, start: int, tokens: list[int]) -> NDArray[Any]:
    request = CountedRequest([0], 1, SamplingParams(temperature=0))
    request.top_logprobs = engine.capabilities.vocabulary
    rows = np.zeros((len(tokens), engine.capabilities.vocabulary))
    for index, token in enumerate(tokens):
        engine.execute(StepPlan([Chunk(sequence, start + index, [token], 1)]))
        [sample] = engine.sample([(0, engine.sampler(request))])
        assert not isinstance(sample, Exception) and sample[1]
        ids, values = zip(*sample[1].top, strict=True)
        rows[index, list(ids)] = values
    return rows


def median_ms(times: list[float]) -> str:
    return f"{1000 * statistics.median(b - a for a, b in pairwise(times)):.1f}"


@click.command(help=__doc__)
@click.option("--llamacpp", default=f"{SMOLLM}:F16", help="llama.cpp's model.")
@click.option("--mlx", default=SMOLLM, help="The same model for MLX.")
@click.option("--blocks", default=4, help=f"The prompt's length, in blocks of {BLOCK} tokens.")
@click.option("--tokens", default=16, help="How many next-token distributions are compared.")
def main(llamacpp: str, mlx: str, blocks: int, tokens: int) -> None:
    length = blocks * BLOCK
    cuts = list(pairwise(range(0, length + 1, BLOCK)))
    with ExitStack() as stack:
        engines = {}
        for name, source in (("llamacpp", llamacpp), ("mlx", mlx)):
            path = fetch(parse_spec(source, Catalog.load(), name)).path
            engine = load_engine(name, path, EngineSettings(slots=2, context=length + tokens))
            engines[name] = stack.enter_context(closing(engine))
        text = engines["mlx"].tokenizer.encode([Span(TEXT.read_text())])
        text *= (length + tokens) // len(text) + 1
        reply = text[length : length + tokens]

        print(f"| Engine | Prefill, ms a block of {BLOCK} | Export | KB a token |")
        print("|---|---|---|---|")
        exports, checkpoints, expected = {}, {}, {}
        for name, engine in engines.items():
            prefill = [time.perf_counter()]
            for start, end in cuts:
                engine.execute(StepPlan([Chunk(COLD, start, text[start:end], 0)]))
                prefill.append(time.perf_counter())
            exports[name], export = list[Any](), [time.perf_counter()]
            for cut in cuts:
                exports[name].append(engine.export_tokens(COLD, *cut))
                export.append(time.perf_counter())
            if not engine.capabilities.trims_anywhere:
                checkpoints[name] = engine.export_checkpoint(engine.checkpoint(COLD), length)
            size = sum(tensor.nbytes for tensor in exports[name][0].values()) / BLOCK / 1000
            print(f"| {name} | {median_ms(prefill)} | {median_ms(export)} | {size:.0f} |")
            expected[name] = logprobs_after(engine, COLD, length, reply)

        print("\n| From | To | Import, ms a block | Same top token | Mean KL |")
        print("|---|---|---|---|---|")
        for source, target in product(engines, engines):
            engine, times = engines[target], [time.perf_counter()]
            for cut, tensors in zip(cuts, exports[source], strict=True):
                engine.import_tokens(RESTORED, *cut, tensors)
                times.append(time.perf_counter())
            if source in checkpoints:
                engine.import_checkpoint(RESTORED, length, checkpoints[source])
            cold, restored = expected[target], logprobs_after(engine, RESTORED, length, reply)
            engine.free(RESTORED)
            same = (cold.argmax(axis=1) == restored.argmax(axis=1)).sum()
            kl = (np.exp(cold) * (cold - restored)).sum(axis=1).mean()
            print(f"| {source} | {target} | {median_ms(times)} | {same} of {tokens} | {kl:.0e} |")


if __name__ == "__main__":
    if "libopenblas" not in os.environ.get("LD_PRELOAD", "") and (needed := worker_environment()):
        os.execve(sys.executable, sys.orig_argv, os.environ | needed)
    main()

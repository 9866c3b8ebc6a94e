"""The MLX engine beside a bare BatchGenerator, the loop that mlx_lm.server runs.

Both use the same weights in the same process, and take turns.
"""

import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import mlx.core as mx
from mlx_lm.generate import BatchGenerator
from mlx_lm.sample_utils import make_sampler

from runner.engines.interface import EngineSettings, SamplingParams
from runner.engines.mlx.device import use_threads
from runner.engines.mlx.engine import MlxEngine
from runner.engines.mlx.environment import worker_environment
from runner.engines.mlx.model import MlxModel
from runner.engines.mlx.tokenizer import MlxTokenizer
from runner.scheduler.scheduler import Scheduler
from tests.support.engines import PlainRequest

Prompts = list[list[int]]


class CountedRequest(PlainRequest):  # type: ignore[misc]
    def fail(self, error: Exception) -> None:
        raise SystemExit(f"a request failed: {error}")


def run_engine(
    scheduler: Scheduler, count: int, sampling: SamplingParams, prompts: Prompts
) -> None:
    requests = [CountedRequest(prompt, count, sampling) for prompt in prompts]
    for request in requests:
        scheduler.add(request)
    while not all(request.next.done for request in requests):
        scheduler.step()


def run_bare(model: MlxModel, count: int, sampling: SamplingParams, prompts: Prompts) -> None:
    generator = BatchGenerator(model, max_tokens=count)
    samplers = [make_sampler(sampling.temperature, sampling.top_p) for _ in prompts]
    generator.insert(prompts, caches=[model.new_state().layers for _ in prompts], samplers=samplers)
    while generator.next_generated():
        pass
    generator.close()


def timed(run: Callable[[Prompts], None], prompts: Prompts) -> tuple[float, float]:
    cpu, wall = time.process_time(), time.perf_counter()
    run(prompts)
    mx.synchronize()
    return time.process_time() - cpu, time.perf_counter() - wall


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--requests", multiple=True, type=int, default=(1, 4, 16))
@click.option("--prompt", default=24, help="Tokens in each prompt. No two share a prefix.")
@click.option("--tokens", default=24, help="Tokens in each reply.")
@click.option("--temperature", default=0.0)
@click.option("--top-p", default=1.0)
@click.option("--rounds", default=3)
@click.option("--threads", default=1)
def main(folder: Path, requests: tuple[int, ...], rounds: int, threads: int, **work: Any) -> None:
    use_threads(threads)
    model, count = MlxModel(folder), work["tokens"]
    settings = EngineSettings(slots=max(requests), speculate=False)
    sampling = SamplingParams(temperature=work["temperature"], top_p=work["top_p"])
    ours = partial(
        run_engine, Scheduler(MlxEngine(model, MlxTokenizer(folder), settings)), count, sampling
    )
    bare = partial(run_bare, model, count, sampling)
    ids = random.Random(0)
    print("requests  CPU ms/token: engine, bare   speed by CPU (range)   speed by wall time")
    for number in requests:
        pairs = []
        for _ in range(rounds):
            prompts = [ids.sample(range(model.vocabulary), work["prompt"]) for _ in range(number)]
            pairs.append((*timed(ours, prompts), *timed(bare, prompts)))
        our_cpu, _, bare_cpu, _ = (statistics.median(times) for times in zip(*pairs, strict=True))
        by_cpu = [pair[2] / pair[0] for pair in pairs]
        by_wall = statistics.median(pair[3] / pair[1] for pair in pairs)
        scale = 1000 / (number * count)
        print(
            f"{number:8}  {our_cpu * scale:20.2f} {bare_cpu * scale:6.2f}"
            f"   {statistics.median(by_cpu):.2f}x ({min(by_cpu):.2f}-{max(by_cpu):.2f})"
            f"      {by_wall:.2f}x"
        )


if __name__ == "__main__":
    if "libopenblas" not in os.environ.get("LD_PRELOAD", "") and (needed := worker_environment()):
        os.execve(sys.executable, sys.orig_argv, os.environ | needed)
    main()

"""What batching and speculation give on llama.cpp, and how much of a step is Python.

Requests go through a worker's own scheduler, so rendering, sampling, guards and parsing all count.
Python is all time outside llama.cpp. Cases take turns, and each ratio is taken within a round.
The run fails if a target is missed; they are set for greedy requests, as sampling is numpy's work.
"""

import statistics
import sys
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click

from runner.engines import load_engine
from runner.engines.interface import Engine, EngineSettings
from runner.engines.llamacpp import native
from runner.generation.engine_core import EngineCore
from runner.models.catalog import Catalog
from runner.models.files import fetch
from runner.models.fit import STARTER
from runner.models.profile import Profile
from runner.models.resolve import resolve_profile
from runner.models.spec import parse_spec
from tutti_proto import generation_pb2 as pb

LEAST_GAIN, MOST_PYTHON = 2.5, 0.03
TOPICS = (
    "tides, bees, glaciers, bread, jazz, chess, comets, bridges, "
    "coffee, deserts, maps, whales, clocks, paper, rivers, glass"
)
PROSE = [f"Write a long essay on {topic}." for topic in TOPICS.split(", ")]
CODE = (Path(__file__).parents[1] / "runner" / "engines" / "llamacpp" / "footprint.py").read_text()
EDIT = [f"```python\n{CODE}```\nRepeat this code exactly, with `Layer` renamed to `Block`."]


@dataclass
class Result:
    tokens: int = 0
    seconds: float = 0.0
    in_library: float = 0.0

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds

    @property
    def python(self) -> float:
        return 1 - self.in_library / self.seconds


def serve(engine: Engine, profile: Profile, requests: list[pb.Request]) -> Result:
    """From the end of the first step to the last token."""
    core, result, finished = EngineCore(engine, profile), Result(), []
    began = 0.0

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start = time.perf_counter()
            answer = function(*arguments)
            result.in_library += time.perf_counter() - start if began else 0
            return answer

        return call

    def receive(updates: list[pb.Update]) -> None:
        nonlocal began
        for update in updates:
            if update.HasField("failure") or update.HasField("busy"):
                core.stop()
            if began:
                result.tokens += len(update.tokens)
            if update.HasField("finish"):
                finished.append(update.id)
        if not began and any(update.tokens for update in updates):
            began = time.perf_counter()
        if len(finished) == len(requests):
            result.seconds = time.perf_counter() - began
            core.stop()

    with (
        patch.object(native, "process", timed(native.process)),
        patch.object(native, "get_logits", timed(native.get_logits)),  # where a GPU is waited for
    ):
        for request in requests:
            core.submit(request, receive)
        core.run()
    if not result.seconds:
        raise click.ClickException("the worker refused a request")
    return result


def chats(prompts: list[str], tokens: int, temperature: float) -> list[pb.Request]:
    return [
        pb.Request(
            id=number,
            chat=pb.Chat(messages=[pb.Message(content=prompt)]),
            sampling=pb.Sampling(temperature=temperature, seed=number),
            max_tokens=tokens,
        )
        for number, prompt in enumerate(prompts)
    ]


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


@click.command(help=__doc__)
@click.option("--model", default=STARTER, show_default=True)
@click.option("--threads", type=int, help="[default: one per core]")
@click.option("--tokens", default=64, show_default=True, help="In each reply of prose.")
@click.option("--rounds", default=3, show_default=True)
def main(model: str, threads: int | None, tokens: int, rounds: int) -> None:
    files = fetch(parse_spec(model, Catalog.load(), "llamacpp"))
    profile = resolve_profile(files)
    cases = {f"prose x {count}": chats(PROSE[:count], tokens, 0) for count in (1, 4, 16)}
    cases["code edit"] = chats(EDIT, 3 * tokens, 0)
    cases["sampled x 16"] = chats(PROSE, tokens, 0.7)

    def start(speculate: bool) -> closing[Engine]:
        settings = EngineSettings(slots=16, context=2048, threads=threads, speculate=speculate)
        return closing(load_engine("llamacpp", files.path, settings))

    results: dict[str, list[tuple[Result, Result]]] = {name: [] for name in cases}
    with start(True) as engine, start(False) as plain:
        print(f"{files.path.name} on {engine.device}; median (range) of {rounds} rounds")
        for _ in range(rounds + 1):  # the first caches the prompts, and is not counted
            for name, requests in cases.items():
                pair = serve(engine, profile, requests), serve(plain, profile, requests)
                results[name].append(pair)

    gains, pythons = {}, {}
    print(f"{'':14}{'tokens/s':22}{'over one request':24}{'over no speculation':24}Python")
    for name, (_, *pairs) in results.items():
        lone = [ours.speed for ours, _ in results["prose x 1"][1:]]
        gains[name] = [ours.speed / one for (ours, _), one in zip(pairs, lone, strict=True)]
        pythons[name] = [ours.python for ours, _ in pairs]
        print(
            f"{name:14}{spread([ours.speed for ours, _ in pairs], '.0f'):22}"
            f"{spread(gains[name], '.2f'):24}"
            f"{spread([ours.speed / other.speed for ours, other in pairs], '.2f'):24}"
            f"{spread(pythons[name], '.1%')}"
        )
    if statistics.median(gains["prose x 16"]) < LEAST_GAIN:
        sys.exit(f"16 requests should give {LEAST_GAIN} times the tokens/s of one")
    if max(statistics.median(pythons[f"prose x {count}"]) for count in (1, 16)) >= MOST_PYTHON:
        sys.exit(f"Python should take under {MOST_PYTHON:.0%} of a step")


if __name__ == "__main__":
    main()

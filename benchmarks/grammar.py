"""What a schema costs for each sampled token on llama.cpp, and what fast-forward gains.

Runs alternate, one request at a time, without speculation. Each figure is a median over rounds.
"""

import time
from collections.abc import Callable
from itertools import count
from statistics import mean, median
from typing import NamedTuple
from unittest.mock import patch

import click

from benchmarks.local_model import SMOLLM, LocalModel
from runner.engines.interface import EngineSettings
from runner.generation.grammar.matcher import Matcher
from tutti_proto import generation_pb2 as pb

TOKENS = 64
PROMPT = "Describe a customer's order in great detail."
_RUNS = count()


def _object(**properties: object) -> dict[str, object]:
    schema = {"type": "object", "properties": properties}
    return schema | {"required": list(properties), "additionalProperties": False}


_FLAG, _COUNT = {"type": "boolean"}, {"type": "integer", "minimum": 0, "maximum": 9}
_ITEM = _object(name={"type": "string"}, price={"type": "number"})
SAMPLED = {
    "strings": {"type": "array", "items": {"type": "string"}, "minItems": TOKENS},
    "objects": {"type": "array", "items": _ITEM, "minItems": TOKENS},
}
KEY_HEAVY = _object(
    customer_is_returning=_FLAG,
    number_of_items_ordered=_COUNT,
    preferred_shipping_method={"enum": ["standard", "express"]},
    requires_gift_wrapping=_FLAG,
    days_until_delivery=_COUNT,
    payment_has_cleared=_FLAG,
    customer_satisfaction_score=_COUNT,
    subscribed_to_newsletter=_FLAG,
)


class Run(NamedTuple):
    tokens: int
    steps: list[float]  # the seconds of each, the prompt's too
    single: list[float]  # those that computed one token


def run(
    local: LocalModel, schema: object, seed: int, limit: int, clock: Callable[[], float]
) -> Run:
    # Each prompt ends differently, so that no run finds its forced tokens in the cache.
    state = local.start(
        f"{PROMPT} {next(_RUNS)}", schema, limit, pb.Sampling(temperature=0.7, top_k=40, seed=seed)
    )
    steps, single = [], []
    while not state.next.done:
        forced, began = state.next.forced, clock()
        report = local.scheduler.step()
        steps.append(clock() - began)
        if not (forced or report.prefilled or state.next.done):
            single.append(steps[-1])
    return Run(len(state.tokens) - state.prompt_length, steps, single)


@click.command(help=__doc__)
@click.option("--model", default=SMOLLM)
@click.option("--rounds", default=25)
@click.option("--threads", type=int)
def main(model: str, rounds: int, threads: int | None) -> None:
    settings = EngineSettings(slots=1, context=1024, threads=threads, speculate=False)
    local = LocalModel(model, "llamacpp", settings)
    # With one thread, its CPU time is the same measure, and other programs disturb it less.
    clock = time.thread_time if threads == 1 else time.perf_counter
    for name, schema in SAMPLED.items():
        pairs = [
            [mean(run(local, each, seed, TOKENS, clock).single) for each in (None, schema)]
            for seed in range(rounds)
        ]
        added = median(constrained / free - 1 for free, constrained in pairs)
        step = median(free for free, _ in pairs)
        print(f"a schema of {name} adds {added:+.1%} to a sampled token of {step * 1000:.1f} ms")

    gains = []
    for seed in range(rounds):
        fast = run(local, KEY_HEAVY, seed, 4 * TOKENS, clock)
        with patch.object(Matcher, "forced", return_value=[]):  # the mask then allows one token
            slow = run(local, KEY_HEAVY, seed, 4 * TOKENS, clock)
        gains.append(sum(slow.steps) / slow.tokens / (sum(fast.steps) / fast.tokens))
    print(
        f"fast-forward makes a key-heavy schema {median(gains):.2f} times as fast: "
        f"{len(slow.steps)} steps become {len(fast.steps)}"
    )


if __name__ == "__main__":
    main()

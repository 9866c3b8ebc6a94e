"""How well requests are routed, by a real coordinator to mock workers, beside round-robin.

For round-robin, each worker serves a model of its own name, and the client names them in turn.
"""

import asyncio
import itertools
import random
import statistics
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

import click
import uvloop

from benchmarks.mock_engine import Pace
from benchmarks.mock_worker import MODEL, MockWorker
from benchmarks.streaming import Connection, Streamed, chat
from tests.support.processes import Coordinator

# A small GPU, at about four times its speed so that a run is short.
_PACE = Pace(slots=8, decode_speed=200, prefill_speed=20_000, batch_cost=0.4, cache_tokens=64_000)
_WORKERS = 4
_TURNS = 6
_ARRIVALS_PER_SECOND = 6.0  # a quarter of which the slow worker can keep up with


@asynccontextmanager
async def _cluster(paces: Sequence[Pace], routed: bool) -> AsyncIterator[tuple[int, Iterator[str]]]:
    """Yield the HTTP port, and the model that each request is to name."""
    models = [MODEL if routed else f"{MODEL}-{n}" for n in range(len(paces))]
    with Coordinator() as coordinator:
        tasks = [
            asyncio.create_task(MockWorker(f"n{n}", pace, models[n]).serve(coordinator.address))
            for n, pace in enumerate(paces)
        ]
        while len(coordinator.nodes()) < len(paces):
            await asyncio.sleep(0.05)
        yield coordinator.port, itertools.cycle(models)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def _text(rng: random.Random, tokens: int) -> str:
    return rng.randbytes(2 * tokens).hex()


async def _ask(port: int, body: bytes) -> Streamed:
    connection = await Connection.to(port)
    response = await connection.post(body)
    connection.close()
    assert response.finished, response
    return response


async def _agent(port: int, models: Iterator[str], seed: int) -> list[bool]:
    """Whether each follow-up found the whole of its last turn cached."""
    rng = random.Random(seed)
    turns = [_text(random.Random(0), 2000) + _text(rng, 200)]  # one system prompt for all
    usages = []
    for _ in range(_TURNS):
        await asyncio.sleep(rng.uniform(0, 0.4))
        response = await _ask(port, chat(next(models), *turns, max_tokens=rng.randint(20, 80)))
        turns += [response.text(), _text(rng, rng.randint(100, 600))]
        usages.append(response.usage)
    return [
        now["prompt_tokens_details"]["cached_tokens"] > last["prompt_tokens"] - 32
        for last, now in itertools.pairwise(usages)
    ]


async def cache_hits(agents: int, routed: bool) -> float:
    async with _cluster([_PACE] * _WORKERS, routed) as (port, models):
        runs = await asyncio.gather(*(_agent(port, models, 1 + n) for n in range(agents)))
    return statistics.mean(itertools.chain(*runs))


async def latency_p95(requests: int, routed: bool) -> float:
    """Seconds to a whole reply, with the first worker ten times slower than the rest."""
    slow = replace(
        _PACE, decode_speed=_PACE.decode_speed / 10, prefill_speed=_PACE.prefill_speed / 10
    )
    rng = random.Random(1)
    async with _cluster([slow, *[_PACE] * (_WORKERS - 1)], routed) as (port, models):
        asked = []
        for _ in range(requests):
            await asyncio.sleep(rng.expovariate(_ARRIVALS_PER_SECOND))
            body = chat(next(models), _text(rng, 200), max_tokens=rng.randint(10, 50))
            asked.append(asyncio.create_task(_ask(port, body)))
        responses = await asyncio.gather(*asked)
    return statistics.quantiles([response.seconds for response in responses], n=20)[-1]


@click.command(help=__doc__)
@click.option("--requests", default=120, help="How many to take the p95 of.")
def main(requests: int) -> None:
    for agents in (8, 32, 48):
        ours, theirs = (uvloop.run(cache_hits(agents, routed)) for routed in (True, False))
        print(
            f"{agents} agents on {_WORKERS * _PACE.slots} slots, follow-ups on their cache: "
            f"{ours:.1%}; round-robin {theirs:.1%}"
        )
    ours, theirs = (uvloop.run(latency_p95(requests, routed)) for routed in (True, False))
    print(
        f"p95 with one slow worker: {ours:.2f} s; round-robin {theirs:.2f} s; {ours / theirs:.2f}x"
    )


if __name__ == "__main__":
    main()

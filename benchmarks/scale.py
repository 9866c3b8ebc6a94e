"""A real coordinator with 200 mock workers: its cost at rest and per request, and its ceiling.

The coordinator uses one core, so its ceiling is what one second of its CPU time serves.
"""

import asyncio
import time

import click
import psutil
import uvloop

from benchmarks.mock_worker import MODEL, mock_nodes
from benchmarks.relay import cpu_seconds, megabytes
from benchmarks.streaming import allow_many_connections, chat, post_many
from tests.support.processes import Coordinator

_SLOTS = 4


async def _measure(port: int, router: psutil.Process, workers: int, requests: int) -> None:
    before = cpu_seconds(router)
    await asyncio.sleep(4)
    print(f"{workers} workers at rest: {(cpu_seconds(router) - before) / 4:.1%} of a core")
    for tokens, count in ((1, requests), (100, requests // 5)):
        bodies = (chat(MODEL, f"{n} " + "text" * 1000, max_tokens=tokens) for n in range(count))
        before, began = cpu_seconds(router), time.perf_counter()
        failed = await post_many(port, bodies, clients=workers * _SLOTS)
        cost, seconds = (cpu_seconds(router) - before) / count, time.perf_counter() - began
        print(
            f"1,000-token prompts, {tokens}-token replies: {cost * 1e3:.2f} ms of CPU each, a "
            f"ceiling of {1 / cost:,.0f} requests/s and {tokens / cost:,.0f} tokens/s; this run "
            f"served {count / seconds:,.0f} requests/s, {failed} failed, {megabytes(router):.0f} MB"
        )


@click.command(help=__doc__)
@click.option("--workers", default=200)
@click.option("--requests", default=8000)
def main(workers: int, requests: int) -> None:
    allow_many_connections()
    with Coordinator() as coordinator, mock_nodes(coordinator, workers, _SLOTS, 40):
        router = psutil.Process(coordinator.popen.pid)
        uvloop.run(_measure(coordinator.port, router, workers, requests))


if __name__ == "__main__":
    main()

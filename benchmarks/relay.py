"""What the coordinator costs: CPU per token, delay of the first token, and memory.

A mock worker gives each stream 40 tokens a second, and its first token at once. So the delay is an
upper bound, which includes the mock's and this client's own work.
"""

import asyncio
import random
import statistics
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import click
import psutil
import uvloop

from benchmarks.mock_engine import WORD
from benchmarks.mock_worker import MODEL, mock_nodes
from benchmarks.streaming import Connection, allow_many_connections, chat, post_many
from tests.support.processes import Coordinator

_PROMPT_TOKENS = (10, 1_000, 12_500, 25_000, 50_000)


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def megabytes(process: psutil.Process) -> float:
    return process.memory_info().rss / 1e6


@asynccontextmanager
async def streaming(port: int, count: int) -> AsyncIterator[list[Connection]]:
    """Hold `count` endless streams open."""
    connections = [await Connection.to(port) for _ in range(count)]
    body = chat(MODEL, "Hello", max_tokens=100_000)
    posts = [asyncio.create_task(connection.post(body)) for connection in connections]
    async with asyncio.timeout(60):
        while not all(connection.response.first_token for connection in connections):
            await asyncio.sleep(0.05)
    try:
        yield connections
    finally:
        for connection in connections:
            connection.close()
        await asyncio.gather(*posts)


async def token_cost(
    router: psutil.Process, connections: list[Connection], seconds: float
) -> tuple[float, float]:
    """The router's CPU microseconds for each token that arrives, and the tokens a second."""
    for connection in connections:
        connection.response.body.clear()
    before = cpu_seconds(router)
    await asyncio.sleep(seconds)
    spent = cpu_seconds(router) - before
    tokens = sum(connection.response.body.count(WORD.encode()) for connection in connections)
    return spent / tokens * 1e6, tokens / seconds


async def first_token_delay(port: int, prompt_tokens: int, probes: int) -> float:
    """The median, in milliseconds."""
    connection = await Connection.to(port)
    delays, dice = [], random.Random(0)
    for probe in range(probes):
        await asyncio.sleep(dice.uniform(0, 0.025))  # at any moment of the worker's step
        body = chat(MODEL, f"{probe:4}" + "text" * prompt_tokens, max_tokens=2)
        response = await connection.post(body)
        assert response.finished, response
        delays.append(response.first_token)
    connection.close()
    return statistics.median(delays) * 1e3


async def _measure(port: int, router: psutil.Process, seconds: float, requests: int) -> None:
    print(f"idle: {megabytes(router):.0f} MB")
    for count in (32, 256, 1000):
        async with streaming(port, count) as connections:
            cost, rate = await token_cost(router, connections, seconds)
            print(
                f"{count} streams: {cost:.1f} us of CPU per token at {rate:,.0f} tokens/s, "
                f"{megabytes(router):.0f} MB"
            )
    async with streaming(port, 256):
        for tokens in _PROMPT_TOKENS:
            delay = await first_token_delay(port, tokens, int(10 * seconds))
            print(f"first token beside 256 streams, {tokens:,}-token prompt: {delay:.1f} ms")
    for part in range(5):
        numbers = range(part * requests // 5, (part + 1) * requests // 5)
        bodies = (chat(MODEL, f"{n} " + "text" * 500, max_tokens=1) for n in numbers)
        failed = await post_many(port, bodies, clients=32)
        print(f"after {numbers.stop:,} requests: {megabytes(router):.0f} MB, {failed} failed")


@click.command(help=__doc__)
@click.option("--seconds", default=3.0, help="The length of each measurement.")
@click.option("--requests", default=10_000, help="How many to watch memory over.")
def main(seconds: float, requests: int) -> None:
    allow_many_connections()
    with Coordinator() as coordinator, mock_nodes(coordinator, 1, 1024, 40):
        router = psutil.Process(coordinator.popen.pid)
        uvloop.run(_measure(coordinator.port, router, seconds, requests))


if __name__ == "__main__":
    main()

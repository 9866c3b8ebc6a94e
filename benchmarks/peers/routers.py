"""The rows that need no model: the coordinator beside sglang-router, on one mock engine."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import psutil
import uvloop

from benchmarks.mock_worker import MODEL, mock_nodes
from benchmarks.peers.pairing import Rounds, interleave
from benchmarks.peers.servers import OFFLINE, TUTTI, wait_until_healthy
from benchmarks.peers.setup import Setup
from benchmarks.relay import first_token_delay, megabytes, streaming, token_cost
from benchmarks.streaming import chat, post_many
from runner.cli.bench.workloads import Figures
from runner.errors import RunnerError
from tests.support.models import ROOT
from tests.support.processes import Coordinator, Process, free_port

SGLANG = "sglang-router"
DIRECT = "no router"
_SLOTS = 2048
_STREAM_SPEED = 40
_SHORT, _QUARTER, _LONGEST = 10, 12_500, 50_000  # tokens of prompt


class _Router(NamedTuple):
    port: int
    process: psutil.Process


def relay(setup: Setup, rounds: int, streams: int) -> Rounds:
    async def measure(router: _Router) -> Figures:
        async with streaming(router.port, streams) as connections:
            await asyncio.sleep(0.3)  # for the backlog that so many starts leave
            cost, rate = await token_cost(router.process, connections, 1.5)
            memory = megabytes(router.process)
        return {"cpu_us_per_token": cost, "tokens_per_second": rate, "mb": memory}

    return _paired(setup, rounds, measure, {})


def first_token(setup: Setup, rounds: int) -> Rounds:
    async def measure(router: _Router) -> Figures:
        async with streaming(router.port, 256):
            short, quarter, longest = [
                await first_token_delay(router.port, tokens, setup.size(25))
                for tokens in (_SHORT, _QUARTER, _LONGEST)
            ]
        growth = growth_of(short, quarter, longest)
        return {"short_ms": short, "quarter_ms": quarter, "longest_ms": longest, "growth": growth}

    with _mock_server() as direct:
        return _paired(setup, rounds, measure, {DIRECT: direct})


def growth_of(short: float, quarter: float, longest: float) -> float:
    """The longest prompt's delay over that on a straight line through the other two."""
    slope = max(0.0, quarter - short) / (_QUARTER - _SHORT)
    return longest / (short + slope * (_LONGEST - _SHORT))


def endurance(setup: Setup, rounds: int) -> Rounds:
    """Growth is counted from the first tenth of the requests, by which pools have filled."""
    requests = setup.size(100_000)

    def resident_after(router: _Router, numbers: range) -> float:
        bodies = (chat(MODEL, f"{n} " + "text" * 100, max_tokens=2) for n in numbers)
        if failed := uvloop.run(post_many(router.port, bodies, clients=128)):
            raise RunnerError(f"{failed} of {len(numbers)} requests failed")
        return megabytes(router.process)

    measured = []
    for _ in range(rounds):
        with _coordinator() as router:
            early = resident_after(router, range(requests // 10))
            late = resident_after(router, range(requests // 10, requests))
        measured.append({TUTTI: {"mb": late, "grown_mb": late - early}})
    return measured


def _paired(
    setup: Setup,
    rounds: int,
    measure: Callable[[_Router], Awaitable[Figures]],
    others: dict[str, _Router],
) -> Rounds:
    async def settled(router: _Router) -> Figures:
        figures = await measure(router)
        await asyncio.sleep(0.3)  # for its streams to be cancelled
        return figures

    with _coordinator() as ours, _sglang_router(setup) as theirs:
        contenders = {TUTTI: ours, SGLANG: theirs, **others}
        return interleave(contenders, rounds, lambda router, _: uvloop.run(settled(router)))


@contextmanager
def _coordinator() -> Iterator[_Router]:
    with Coordinator() as coordinator, mock_nodes(coordinator, 1, _SLOTS, _STREAM_SPEED):
        yield _Router(coordinator.port, psutil.Process(coordinator.popen.pid))


@contextmanager
def _mock_server() -> Iterator[_Router]:
    port = free_port()
    mock = ("-m", "benchmarks.peers.mock_http", port, _SLOTS, _STREAM_SPEED)
    with Process("python", *mock, env={"PYTHONPATH": str(ROOT)}) as server:
        wait_until_healthy(server, port)
        yield _Router(port, psutil.Process(server.popen.pid))


@contextmanager
def _sglang_router(setup: Setup) -> Iterator[_Router]:
    with _mock_server() as worker:
        port = free_port()
        flags = (
            *("-m", "sglang_router.launch_router", "--host", "127.0.0.1", "--port", port),
            *("--worker-urls", f"http://127.0.0.1:{worker.port}", "--log-level", "warn"),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()),
            *("--tokenizer-path", setup.tokenizer),
        )
        unproxied = OFFLINE | {"NO_PROXY": "127.0.0.1"}
        with Process(setup.sglang_python, *flags, env=unproxied) as router:
            wait_until_healthy(router, port, "/readiness")
            yield _Router(port, psutil.Process(router.popen.pid))

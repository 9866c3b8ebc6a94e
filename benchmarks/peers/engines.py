"""The rows that run a model. Each starts its own servers, so it can run alone."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path

from benchmarks.peers import servers
from benchmarks.peers.pairing import Rounds, interleave
from benchmarks.peers.servers import (
    LLAMA,
    LLAMA_DRAFTING,
    LLAMA_NO_FLASH,
    LLAMA_ONE_SLOT,
    LLAMA_SPECULATING,
    MLX_LM,
    TUTTI,
    TUTTI_PLAIN,
    Served,
)
from benchmarks.peers.setup import Setup
from benchmarks.relay import megabytes
from runner.cli.bench import workloads
from runner.cli.bench.client import BenchClient
from runner.cli.bench.workloads import Figures, Round
from runner.errors import RunnerError
from tests.support.models import LONG, script_lengths

Work = Callable[[BenchClient, Round], Figures]

_SMALL_POOL, _DRAFT_POOL = 2048, 4096
# What llama-server is given, beside its defaults, in the rows that it helps.
_TUNINGS = {
    LLAMA_SPECULATING: ("--spec-default",),
    LLAMA_NO_FLASH: ("--flash-attn", "off"),
    LLAMA_ONE_SLOT: ("--parallel", "1"),
}


def prose(setup: Setup, rounds: int, requests: int) -> Rounds:
    work = partial(workloads.prose, requests=requests, tokens=setup.size(64))
    with _on_llamacpp(setup, setup.gguf, LLAMA_SPECULATING) as contenders:
        return _timed(setup, contenders, rounds, work, warm_up=True)


def mlx_prose(setup: Setup, rounds: int, requests: int) -> Rounds:
    work = partial(workloads.prose, requests=requests, tokens=setup.size(32))
    with (
        servers.tutti("mlx", setup.mlx_weights, setup.threads) as ours,
        servers.mlx_lm_server(setup.mlx_weights, setup.threads) as theirs,
    ):
        return _timed(setup, {TUTTI: ours, MLX_LM: theirs}, rounds, work, warm_up=True)


def edit(setup: Setup, rounds: int) -> Rounds:
    with _on_llamacpp(setup, setup.gguf, LLAMA_SPECULATING) as contenders:
        return _timed(setup, contenders, rounds, workloads.edit, warm_up=True)


def deep(setup: Setup, rounds: int, model: str, depth: int) -> Rounds:
    work = partial(workloads.deep, system_tokens=setup.size(depth), tokens=setup.size(128))
    with _on_llamacpp(setup, getattr(setup, model), LLAMA_NO_FLASH) as contenders:
        return _timed(setup, contenders, rounds, work)


def drafted(setup: Setup, rounds: int, text: str) -> Rounds:
    prose = partial(workloads.prose, requests=1)
    work = partial(workloads.code if text == "code" else prose, tokens=setup.size(128))
    context = ("--context", _DRAFT_POOL // 2)  # the draft's cache comes out of the same bound
    ours = partial(
        servers.tutti, "llamacpp", setup.draft_target, setup.threads, _DRAFT_POOL, *context
    )
    peer = partial(_llama_server, setup, setup.draft_target, _DRAFT_POOL)
    starting = {
        TUTTI: ours("--draft", setup.gguf),
        TUTTI_PLAIN: ours(),
        LLAMA_DRAFTING: peer("--model-draft", str(setup.gguf), "--spec-type", "draft-simple"),
        LLAMA: peer(),
    }
    with _started(starting) as contenders:
        return _timed(setup, contenders, rounds, work, warm_up=True)


def agents(setup: Setup, rounds: int) -> Rounds:
    work = partial(workloads.agents, count=8, turns=setup.size(4), system_tokens=setup.size(2000))
    with _on_llamacpp(setup, setup.gguf, LLAMA_ONE_SLOT) as contenders:
        return _timed(setup, contenders, rounds, work)


def cached(setup: Setup, rounds: int) -> Rounds:
    work = partial(workloads.cached, system_tokens=setup.size(2000))
    with _on_llamacpp(setup, setup.gguf) as contenders:
        return _timed(setup, contenders, rounds, work)


def pause(setup: Setup, rounds: int) -> Rounds:
    work = partial(workloads.pause, prompt_tokens=setup.size(4000))
    with _on_llamacpp(setup, setup.gguf) as contenders:
        return _timed(setup, contenders, rounds, work)


def long_reply(setup: Setup, rounds: int) -> Rounds:
    [script] = LONG
    length = script_lengths(script["format"], LONG)[script["id"]]

    def work(endpoint: BenchClient, _: Round) -> Figures:
        reply = endpoint.chat([{"role": "user", "content": script["id"]}], 2 * length)
        if reply.content != script["expect"]["content"]:
            raise RunnerError(f"{endpoint} did not say the script, but {reply.content[:80]!r}")
        return workloads.totals([reply])

    with _on_llamacpp(setup, setup.scripted, LLAMA_SPECULATING) as contenders:
        return _timed(setup, contenders, rounds, work, warm_up=True)


def worker_memory(setup: Setup, rounds: int) -> Rounds:
    """The pool is small enough to be filled, since Tutti's grows as it is used."""

    def measure(served: Served, number: int) -> Figures:
        for half in (2 * number, 2 * number + 1):
            this = Round(setup.seed, half)
            workloads.prose(served.endpoint, this, servers.SLOTS, setup.size(48))
        parent = megabytes(served.process)
        children = sum(map(megabytes, served.process.children(recursive=True)))
        return {"worker_mb": children or parent, "total_mb": parent + children}

    with (
        servers.tutti("llamacpp", setup.gguf, setup.threads, _SMALL_POOL) as ours,
        # Without its second cache, which would hold up to 8 GB beyond the pool.
        _llama_server(setup, setup.gguf, _SMALL_POOL, "--cache-ram", "0") as theirs,
    ):
        return interleave({TUTTI: ours, LLAMA: theirs}, rounds, measure)


def _on_llamacpp(
    setup: Setup, weights: Path, *tuned: str
) -> AbstractContextManager[dict[str, Served]]:
    peer = partial(_llama_server, setup, weights, servers.POOL)
    starting = {TUTTI: servers.tutti("llamacpp", weights, setup.threads), LLAMA: peer()}
    return _started(starting | {name: peer(*_TUNINGS[name]) for name in tuned})


@contextmanager
def _started(starting: dict[str, AbstractContextManager[Served]]) -> Iterator[dict[str, Served]]:
    with ExitStack() as stack:
        yield {name: stack.enter_context(server) for name, server in starting.items()}


def _llama_server(
    setup: Setup, weights: Path, pool: int, *flags: str
) -> AbstractContextManager[Served]:
    program = setup.llama_server
    return servers.llama_server(program, weights, setup.threads, pool, *flags, *setup.llama_flags)


def _timed(
    setup: Setup, contenders: dict[str, Served], rounds: int, work: Work, warm_up: bool = False
) -> Rounds:
    """Short work gets a warm-up round, as a first pass compiles kernels and touches buffers."""

    def measure(served: Served, number: int) -> Figures:
        before = served.cpu_seconds()
        figures = work(served.endpoint, Round(setup.seed, number))
        spent = served.cpu_seconds() - before
        return figures | {
            "cpu_ms_per_token": spent * 1e3 / figures["tokens"],
            "cpu_ms_per_prompt_token": spent * 1e3 / figures["prompt_tokens"],
        }

    if warm_up:
        for served in contenders.values():
            measure(served, -1)
    return interleave(contenders, rounds, measure)

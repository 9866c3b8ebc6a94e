"""Tutti and the peers that run models, started on equal terms."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

from runner.cli.bench.client import BenchClient
from runner.engines import worker_environment
from runner.models.headers import read_gguf_header
from tests.support.processes import Process, Runner, free_port

TUTTI = "Tutti"
TUTTI_PLAIN = "Tutti, no draft"
LLAMA = "llama-server"
LLAMA_SPECULATING = "llama-server, n-gram"
LLAMA_NO_FLASH = "llama-server, -fa off"
LLAMA_ONE_SLOT = "llama-server, 1 slot"
LLAMA_DRAFTING = "llama-server, draft"
MLX_LM = "mlx_lm.server"

SLOTS = 16
POOL = 24_576  # tokens of KV cache: enough for eight agents that share none of it
_CONTEXT = 8192
OFFLINE = {"HF_HUB_OFFLINE": "1"}
# The servers' defaults differ.
_SAMPLING = {"top_k": 40, "min_p": 0.0}


@dataclass(frozen=True)
class Served:
    endpoint: BenchClient
    process: psutil.Process

    def cpu_seconds(self) -> float:
        """Of all its processes. Tutti's include the coordinator."""
        family = [self.process, *self.process.children(recursive=True)]
        return sum(sum(process.cpu_times()[:2]) for process in family)


@contextmanager
def tutti(
    engine: str, weights: Path, threads: int, pool: int = POOL, *extra: object
) -> Iterator[Served]:
    flags: list[object] = ["--threads", threads, "--slots", SLOTS, "--context", min(pool, _CONTEXT)]
    if engine == "llamacpp":
        flags += ["--cache-memory", f"{pool * _kv_bytes_per_token(weights) // 1024}K"]
    with (
        Runner(engine, {"bench": weights}, *flags, *extra, env=OFFLINE) as runner,
        _served(runner, runner.port, "bench") as served,
    ):
        yield served


@contextmanager
def llama_server(
    program: Path, weights: Path, threads: int, pool: int, *extra: str
) -> Iterator[Served]:
    port = free_port()
    flags = (
        *("--model", weights, "--port", port, "--offline", "--threads", threads),
        # Naming a number of slots would otherwise turn its default, one shared pool, off.
        *("--parallel", SLOTS, "--kv-unified", "--ctx-size", pool),
        *("--kv-unified-per-slot", min(pool, _CONTEXT)),
    )
    with Process(program, *flags, *extra) as process, _served(process, port, "bench") as served:
        yield served


@contextmanager
def mlx_lm_server(weights: Path, threads: int) -> Iterator[Served]:
    port = free_port()
    flags = ("--model", weights, "--port", port, "--decode-concurrency", SLOTS)
    environment = worker_environment("mlx") | OFFLINE | {"OPENBLAS_NUM_THREADS": str(threads)}
    with (
        Process("mlx_lm.server", *flags, env=environment) as process,
        _served(process, port, "default_model") as served,
    ):
        yield served


def wait_until_healthy(process: Any, port: int, path: str = "/health") -> None:
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
        process.wait_for(lambda: http.get(path).is_success, "the server to answer")


@contextmanager
def _served(process: Any, port: int, model: str) -> Iterator[Served]:
    wait_until_healthy(process, port)
    with closing(BenchClient(f"127.0.0.1:{port}", model, fields=_SAMPLING)) as endpoint:
        endpoint.warm_up()
        yield Served(endpoint, psutil.Process(process.popen.pid))


def _kv_bytes_per_token(weights: Path) -> int:
    """Keys and values, in float16."""
    header = read_gguf_header(weights)
    facts = {key.removeprefix(f"{header['general.architecture']}."): header[key] for key in header}
    head = facts.get("attention.key_length") or (
        facts["embedding_length"] // facts["attention.head_count"]
    )
    return int(4 * facts["block_count"] * facts["attention.head_count_kv"] * head)

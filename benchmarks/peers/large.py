"""The rows at real size. Two such servers do not fit in memory, so each round starts each anew."""

import time
from collections.abc import Callable
from pathlib import Path

import httpx
import psutil

from benchmarks.peers.pairing import Rounds, interleave
from benchmarks.peers.servers import LLAMA, OFFLINE, TUTTI
from benchmarks.peers.setup import Setup
from benchmarks.relay import megabytes
from runner.cli.bench import texts
from runner.cli.bench.workloads import Figures, Round
from runner.cli.client import SseDecoder
from tests.support.processes import Process, free_port

_CONTEXT, _TIMEOUT = 8192, 900


def measure(setup: Setup, rounds: int, model: str) -> Rounds:
    """Both servers have their defaults, but for the context."""
    weights: Path = getattr(setup, model)
    shared = ("--threads", setup.threads)

    def tutti(port: int) -> Process:
        flags = ("--engine", "llamacpp", "--model", f"bench={weights}", "--context", _CONTEXT)
        ports = ("--port", port, "--grpc-port", free_port())
        return Process("runner", *flags, *ports, *shared, env=OFFLINE)

    def llama_server(port: int) -> Process:
        flags = ("--model", weights, "--ctx-size", _CONTEXT, "--port", port, "--offline")
        return Process(setup.llama_server, *flags, *shared, *setup.llama_flags)

    def one_round(start: Callable[[int], Process], number: int) -> Figures:
        random = Round(setup.seed, number).random("large")
        prompt = f"{texts.instructions(random, setup.size(400))}\n\n{texts.story_request(random)}"
        port, began = free_port(), time.perf_counter()
        with (
            start(port) as server,
            httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=_TIMEOUT) as http,
        ):
            while not _answers(http):
                assert server.popen.poll() is None, "the server exited"
                time.sleep(0.1)
            started = time.perf_counter() - began
            figures = _stream(http, prompt, setup.size(64))
            parent = psutil.Process(server.popen.pid)
            children = sum(map(megabytes, parent.children(recursive=True)))
            return figures | {"start_s": started, "worker_mb": children or megabytes(parent)}

    return interleave({TUTTI: tutti, LLAMA: llama_server}, rounds, one_round)


def _answers(http: httpx.Client) -> bool:
    body = {"model": "bench", "prompt": "Hello", "max_tokens": 1}
    try:
        return http.post("/v1/completions", json=body).is_success
    except httpx.TransportError:
        return False


def _stream(http: httpx.Client, prompt: str, tokens: int) -> Figures:
    """A raw prompt, since random weights follow no chat format."""
    body = {"model": "bench", "prompt": prompt, "max_tokens": tokens, "seed": 1, "stream": True}
    body |= {"temperature": 0.7, "top_p": 0.9, "top_k": 40, "min_p": 0}
    body |= {"stream_options": {"include_usage": True}}
    usage: dict[str, int] = {}
    decoder, arrivals, sent = SseDecoder(), [], time.perf_counter()
    with http.stream("POST", "/v1/completions", json=body) as response:
        for data in response.raise_for_status().iter_bytes():
            for chunk in filter(None, decoder.decode(data)):
                usage = chunk.get("usage") or usage
                if any(choice.get("text") for choice in chunk.get("choices", ())):
                    arrivals.append(time.perf_counter())
    return {
        "prefill": usage["prompt_tokens"] / (arrivals[0] - sent),
        "decode": (usage["completion_tokens"] - 1) / (arrivals[-1] - arrivals[0]),
    }

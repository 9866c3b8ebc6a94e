"""Builds and sends requests, and measures their time and the server's memory."""

import json
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil

from tests.support.models import chat_body
from tests.support.processes import Runner

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
FINAL = "<|channel|>final<|message|>"
SCRIPTS = [
    {"id": "count", "format": "harmony", "say": FINAL + "go", "forever": " one two three"},
    {"id": "moan", "format": "harmony", "say": FINAL + "a", "forever": "a"},
]
PROSE = "The tide turns twice a day. "
TEXT = {"type": "string"}

Send = Callable[[], str]  # sends a request, and returns its status


def endless(cue: str, tokens: int, **fields: object) -> object:
    return chat_body(text=cue, max_tokens=tokens, loop_guard=False, **fields)


def function(name: str, parameters: object) -> dict[str, object]:
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def schema_format(schema: object) -> dict[str, object]:
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}


def post(runner: Runner, body: object, route: str = CHAT) -> Send:
    """Encodes the body now, so that the client's own work is not timed."""
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"content-type": "application/json"}
    return lambda: str(runner.http.post(route, content=content, headers=headers).status_code)


def memory(runner: Runner) -> list[int]:
    """Each process's resident bytes."""
    root, sizes = psutil.Process(runner.popen.pid), []
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.Error):
            sizes.append(process.memory_info().rss)
    return sizes


@contextmanager
def sampling_memory(runner: Runner) -> Iterator[list[list[int]]]:
    samples, stop = [memory(runner)], threading.Event()

    def sample() -> None:
        while not stop.wait(0.02):
            samples.append(memory(runner))
        samples.append(memory(runner))

    with ThreadPoolExecutor(1) as threads:
        threads.submit(sample)
        try:
            yield samples
        finally:
            stop.set()


def timed(send: Send) -> tuple[str, float]:
    began = time.perf_counter()
    return send(), time.perf_counter() - began

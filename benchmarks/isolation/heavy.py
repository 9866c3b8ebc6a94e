"""Each heavy request, beside a bystander that streams one long reply after another."""

import json
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import pairwise

from benchmarks.isolation.measuring import (
    CHAT,
    PROSE,
    RESPONSES,
    TEXT,
    Send,
    endless,
    function,
    memory,
    post,
    sampling_memory,
    schema_format,
    timed,
)
from tests.support.generation import closed
from tests.support.models import ANSWER, answer_from, chat_body
from tests.support.processes import Runner

MESSAGES = "/v1/messages"


def send_raw(runner: Runner, data: bytes) -> str:
    with socket.create_connection(("127.0.0.1", runner.port), timeout=100) as connection:
        with suppress(ConnectionError):
            connection.sendall(data)
        try:
            return connection.recv(12)[9:].decode() or "closed"
        except ConnectionError:
            return "closed"
        except TimeoutError:
            return "open"


def stored_item(runner: Runner, characters: int) -> str:
    """The id of a stored item. A long call id makes it large, yet short in a prompt."""
    call = {"call_id": "c" * characters, "name": "f", "arguments": "{}"}
    items = [{"type": "function_call", **call}, {"role": "user", "content": "Hello"}]
    response = runner.http.post(RESPONSES, json={"model": "m", "input": items})
    listed = runner.http.get(f"{RESPONSES}/{response.raise_for_status().json()['id']}/input_items")
    return next(str(item["id"]) for item in listed.json()["data"] if "call_id" in item)


def heavy_requests(runner: Runner) -> Iterator[tuple[str, Send]]:
    call = {"id": "c", "type": "function", "function": {"name": "n" * 90_000, "arguments": "{}"}}
    results = [{"role": "tool", "tool_call_id": "c", "content": ""}] * 3000
    messages = [{"role": "assistant", "tool_calls": [call]}, *results]
    yield "a long call name, 3,000 results", post(runner, chat_body(messages=messages))
    references = [{"type": "item_reference", "id": stored_item(runner, 90_000)}] * 3000
    yield "3,000 item references", post(runner, {"model": "m", "input": references}, RESPONSES)

    for megabytes in (12, 30):
        prose = PROSE * (megabytes * 10**6 // len(PROSE))
        yield f"{megabytes} MB of prose", post(runner, chat_body(text=prose))
    yield "30 MB as a raw prompt", post(runner, {"model": "m", "prompt": prose}, "/v1/completions")
    yield "30 MB to count", post(runner, chat_body(text=prose), f"{MESSAGES}/count_tokens")

    schema: object = TEXT | {"description": "a\n" * 120_000}
    for _ in range(25):
        schema = closed(inner=schema)
    yield "120,000 newlines, 25 deep", post(runner, chat_body(tools=[function("f", schema)]))

    start = json.dumps(chat_body()).encode()[:-1] + b', "extra": '
    yield "15 million numbers, then NaN", post(runner, start + b"[" + b"1," * 15_000_000 + b"NaN]}")
    yield "30 MB of half surrogates", post(runner, start + b'"' + b"\\ud800" * 5_000_000 + b'"}')

    yield "1.9 million token ids", post(runner, {"prompt": [5] * 1_900_000}, "/v1/completions")
    values = {"default": {key: [[1.5, "a"], *"bcdef"] for key in range(240_000)}}
    yield "1.9 million values in a schema", post(runner, chat_body(tools=[function("f", values)]))
    greetings = [{"role": "user", "content": "Hi"}] * 20_000
    yield "20,000 input items", post(runner, {"input": greetings}, RESPONSES)
    parts = [{"type": "text", "text": "a"}] * 140_000
    yield "140,000 text blocks", post(runner, chat_body(text=parts, max_tokens=1), MESSAGES)

    head = f"POST {CHAT} HTTP/1.1\r\nHost: 127.0.0.1\r\n".encode()
    yield (
        "8 MB of headers",
        partial(send_raw, runner, head + b"X: " + b"x" * 8 * 10**6 + b"\r\n\r\n"),
    )

    stops = ["a" + f"{n:02}".ljust(1023, "x") for n in range(63)] + ["a" * 1023 + "b"]
    yield "1,500 tokens, no stop strings", post(runner, endless("moan", 1500))
    yield "1,500 tokens, 64 stop strings", post(runner, endless("moan", 1500, stop=stops))


class Bystander:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._times: list[float] = []
        self._expected = self._stream()

    def run(self, stop: threading.Event) -> tuple[float, bool]:
        """The longest wait for text, and whether every reply was the one that it gets alone."""
        self._times = [time.perf_counter()]
        unaltered = True
        while not stop.is_set():
            unaltered &= self._stream() == self._expected
        return max(later - earlier for earlier, later in pairwise(self._times)), unaltered

    def _stream(self) -> str:
        text = ""
        with self._runner.http.stream(
            "POST", CHAT, json=endless("count", 600, stream=True)
        ) as reply:
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    self._times.append(time.perf_counter())
                    for choice in json.loads(line[5:]).get("choices", ()):
                        text += choice["delta"].get("content") or ""
        return text


def measure(runner: Runner, bystander: Bystander, name: str, send: Send) -> None:
    stop = threading.Event()
    with ThreadPoolExecutor(1) as threads, sampling_memory(runner) as samples:
        beside = threads.submit(bystander.run, stop)
        time.sleep(0.2)
        try:
            status, seconds = timed(send)
        finally:
            stop.set()
        pause, unaltered = beside.result()
    print(
        f"| {name} | {status} | {seconds:.2f} s | {pause * 1000:.0f} ms | "
        f"{'yes' if unaltered else 'NO'} | {max(map(max, samples)) / 1e6:.0f} MB |",
        flush=True,
    )


def isolation(runner: Runner) -> None:
    print("| Request | Status | Answered in | Bystander's pause | Unaltered | Largest process |")
    print("|---|---|---|---|---|---|")
    bystander = Bystander(runner)
    measure(runner, bystander, "a short chat", post(runner, chat_body()))
    head = f"POST {CHAT} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 99\r\n".encode()
    # These wait for timeouts, so they stay open beside all of the others.
    halves = {"half of the headers": head, "half of a body": head + b"\r\n{"}
    with ThreadPoolExecutor(len(halves)) as threads:
        waits = [threads.submit(timed, partial(send_raw, runner, data)) for data in halves.values()]
        for name, send in heavy_requests(runner):
            measure(runner, bystander, name, send)
        for name, (status, seconds) in zip(halves, (wait.result() for wait in waits), strict=True):
            print(f"| {name} | {status} | {seconds:.2f} s | as above | | |")


def slow_schema(runner: Runner) -> None:
    """On a worker of its own, since a schema is shown in the prompt and needs the context."""
    patterns = {f"^k{n}_[a-z]+$": TEXT for n in range(300)}
    schema = {"type": "object", "patternProperties": patterns, "additionalProperties": False}
    send = post(runner, chat_body(response_format=schema_format(schema)))
    measure(runner, Bystander(runner), "300 patternProperties", send)


def turns(runner: Runner) -> None:
    """Ask for model `b` while `m`, which fills the node, gets a request every 0.2 s."""
    runner.http.post(f"/api/nodes/{next(iter(runner.nodes()))}/unload", json={"model": "b"})
    answer_from(runner)
    with ThreadPoolExecutor(256) as threads:
        other, busy = threads.submit(timed, post(runner, chat_body("b"))), []
        while not other.done():
            busy.append(threads.submit(timed, partial(answer_from, runner)))
            time.sleep(0.2)
        answers, waits = zip(*(each.result() for each in busy), strict=True)
    status, seconds = other.result()
    print(
        f"| a second model's turn | {status} | {seconds:.2f} s | {max(waits):.1f} s, to reload | "
        f"{'yes' if set(answers) == {ANSWER} else 'NO'} | {max(memory(runner)) / 1e6:.0f} MB |"
    )

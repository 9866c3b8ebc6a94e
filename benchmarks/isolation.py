"""Whether one request can hurt the others, and how a request's cost grows with its size.

A scripted gpt-oss model runs on llama.cpp, with each process capped at 3 GB of address space.
Beside each heavy request, a bystander streams one long reply after another. Every request is within
the limit on a body's size.
"""

import json
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count, pairwise
from statistics import median

import click
import psutil

from tests.support.generation import closed
from tests.support.models import ANSWER, answer_from, chat_body, scripted_model, small_model
from tests.support.processes import Runner, keep_to_loopback

CAPPED = ("sh", "-c", 'ulimit -v 2929687 && exec "$@"', "sh")  # in KiB
CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
FINAL = "<|channel|>final<|message|>"
SCRIPTS = [
    {"id": "count", "format": "harmony", "say": FINAL + "go", "forever": " one two three"},
    {"id": "moan", "format": "harmony", "say": FINAL + "a", "forever": "a"},
]
PROSE = "The tide turns twice a day. "
TEXT = {"type": "string"}
_UNIQUE = count()

Send = Callable[[], str]  # sends a request, and returns its status


def endless(cue: str, tokens: int, **fields: object) -> dict[str, object]:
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
    return next(item["id"] for item in listed.json()["data"] if item["type"] == "function_call")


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

    schema: object = TEXT | {"description": "a\n" * 120_000}
    for _ in range(25):
        schema = closed(inner=schema)
    yield "120,000 newlines, 25 deep", post(runner, chat_body(tools=[function("f", schema)]))

    start = json.dumps(chat_body()).encode()[:-1] + b', "extra": '
    yield "15 million numbers, then NaN", post(runner, start + b"[" + b"1," * 15_000_000 + b"NaN]}")
    yield "30 MB of half surrogates", post(runner, start + b'"' + b"\\ud800" * 5_000_000 + b'"}')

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


# Each request is new in every part, so that no cache answers it.
def many_messages(runner: Runner, size: int) -> Send:
    texts = [f"{next(_UNIQUE)} {PROSE}" for _ in range(size)]
    messages = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    return post(runner, chat_body(messages=messages[:-1]), "/apply-template")


def many_tools(runner: Runner, size: int) -> Send:
    tools = [function(f"f{next(_UNIQUE)}", closed(path=TEXT, text=TEXT)) for _ in range(size)]
    return post(runner, chat_body(tools=tools), "/apply-template")


def large_schema(runner: Runner, size: int) -> Send:
    """With a raw prompt, since a chat would show the schema and time its prefill."""
    schema = closed(**{f"k{next(_UNIQUE)}": TEXT for _ in range(size)})
    body = {"model": "m", "prompt": "x", "max_tokens": 32, "response_format": schema_format(schema)}
    return post(runner, body, "/v1/completions")


def many_stops(runner: Runner, size: int) -> Send:
    stops = [str(next(_UNIQUE)).rjust(1024, "a") for _ in range(size)]
    return post(runner, endless("moan", 1500, stop=stops))


def long_history(runner: Runner, size: int) -> Send:
    body = {"model": "m", "previous_response_id": None}
    for _ in range(size):
        response = runner.http.post(RESPONSES, json=body | {"input": str(next(_UNIQUE))})
        body["previous_response_id"] = response.raise_for_status().json()["id"]
    return post(runner, body | {"input": "Hello"}, f"{RESPONSES}/input_tokens")


SCALED = {
    "messages": (many_messages, 1000),
    "tools": (many_tools, 100),
    "keys in a schema": (large_schema, 100),
    "stop strings": (many_stops, 6),
    "stored turns": (long_history, 10),
}


def scaling(runner: Runner, name: str, rounds: int) -> None:
    build, size = SCALED[name]
    # These start the child processes, whose memory is no part of an input's cost.
    build(runner, 2)()
    post(runner, chat_body(padding=" " * 2**20))()
    idle, seconds, added = sum(memory(runner)), [], []
    for scaled in (size, 10 * size):
        sends = [build(runner, scaled) for _ in range(rounds)]
        with sampling_memory(runner) as samples:
            statuses, times = zip(*map(timed, sends), strict=True)
        assert set(statuses) == {"200"}, f"{scaled} {name} got {statuses}"
        seconds.append(median(times))
        added.append((max(map(sum, samples)) - idle) / 1e6)
    print(
        f"| {name} | {size:,} and {10 * size:,} | {seconds[0] * 1000:.0f} and "
        f"{seconds[1] * 1000:.0f} ms | {seconds[1] / seconds[0]:.1f} | "
        f"{added[0]:.1f} and {added[1]:.1f} MB |",
        flush=True,
    )


@click.command(help=__doc__)
@click.option("--only", type=click.Choice(["isolation", "turns", "scaling"]))
@click.option("--rounds", default=3, help="Requests of each size.")
def main(only: str | None, rounds: int) -> None:
    keep_to_loopback()
    model = scripted_model("harmony", "llamacpp", SCRIPTS)
    serve = partial(Runner, "llamacpp", prefix=CAPPED)
    if only in (None, "isolation"):
        with serve({"m": model}, "--context", 2048) as runner:
            isolation(runner)
        with serve({"m": model}, "--stall-timeout", 5) as runner:
            slow_schema(runner)
    if only in (None, "turns"):
        models = dict.fromkeys("mb", small_model())
        with serve(models, "--memory", "1K", "--ignore-fit") as runner:
            turns(runner)
    if only in (None, "scaling"):
        print("\n| Input | Sizes | Median times | Ratio | Memory added |\n|---|---|---|---|---|")
        for name in SCALED:
            with serve({"m": model}) as runner:  # a new one, with no freed memory to reuse
                scaling(runner, name, rounds)


if __name__ == "__main__":
    main()

"""The time and memory of an input, and of ten times as much."""

from itertools import count
from statistics import median

from benchmarks.isolation.measuring import (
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
from tests.support.models import chat_body
from tests.support.processes import Runner

_UNIQUE = count()  # each request is new in every part, so that no cache answers it


def many_messages(runner: Runner, size: int) -> Send:
    texts = [f"{next(_UNIQUE)} {PROSE}" for _ in range(size)]
    messages = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    return post(runner, chat_body(messages=messages[:-1]), "/apply-template")


def many_calls(runner: Runner, size: int) -> Send:
    ids = [str(next(_UNIQUE)) for _ in range(size)]
    calls = [{"id": each, "function": {"name": "f", "arguments": "{}"}} for each in ids]
    results = [{"role": "tool", "tool_call_id": each, "content": each} for each in reversed(ids)]
    messages = [{"role": "assistant", "tool_calls": calls}, *results]
    return post(runner, chat_body(messages=messages), "/apply-template")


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
    "calls with results": (many_calls, 1000),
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

"""What one large request costs, and how long it pauses another stream.

A real runner serves scripted models with a context of 2,048 tokens. Times include sending the body.
`--scaling` instead compares the coordinator's CPU time for an input and for ten times as much.
"""

import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import click
import psutil

from benchmarks.mock_worker import MODEL, mock_nodes
from tests.support.agents import AGENT_SCRIPTS, Bystander, repeated_name
from tests.support.models import chat_body, scripted_model
from tests.support.processes import Coordinator, Runner

_CHAT, _RESPONSES = "/v1/chat/completions", "/v1/responses"
Body = dict[str, Any]


def _tool(name: str, schema: Body) -> Body:
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def _bodies(server: Any) -> Iterator[tuple[str, str, Body | bytes]]:
    yield "A long name, 3,000 results", _CHAT, repeated_name(_CHAT)
    turns = [{"role": "user", "content": text} for text in ("a" * 1_000_000, "Hello")]
    first = {"model": "harmony", "input": turns, "truncation": "auto"}
    stored = server.http.post(_RESPONSES, json=first).json()["id"]
    item = server.http.get(f"{_RESPONSES}/{stored}/input_items").json()["last_id"]
    yield "3,000 references to 1 MB", _RESPONSES, {"input": [{"id": item}] * 3000}
    yield "30 MB of prose", _CHAT, chat_body(text="The tide turns, twice a day. " * 1_030_000)
    schema: Body = {"type": "string", "description": "\n" * 120_000}
    for _ in range(25):
        schema = {"type": "object", "properties": {"a": schema}}
    yield "120,000 newlines, 25 deep", _CHAT, chat_body(tools=[_tool("f", schema)])
    yield "15 million numbers, then NaN", _CHAT, b'{"x":[%bNaN]}' % (b"0," * 15_000_000)
    yield "30 MB of half surrogates", _CHAT, chat_body(text="\ud800" * 5_000_000)
    yield "20,000 messages", _CHAT, {"messages": [{"role": "user", "content": "Hi"}] * 20_000}
    yield "20,000 items", _RESPONSES, {"input": [{"role": "user", "content": "Hi"}] * 20_000}
    parts = [{"role": "user", "content": [{"type": "text", "text": "a"}] * 140_000}]
    yield "140,000 parts", "/v1/messages", {"messages": parts, "max_tokens": 1}
    keys = {"type": "object", "default": dict.fromkeys(range(240_000), [[1.5, "a"]] + ["b"] * 5)}
    yield "1.9 million values in a schema", _CHAT, chat_body(tools=[_tool("f", keys)])
    yield "1.9 million token ids", "/v1/completions", {"prompt": [5] * 1_900_000}


def _pauses() -> None:
    model = scripted_model("harmony", "llamacpp", AGENT_SCRIPTS)
    with Runner("llamacpp", {"harmony": model}, "--context", 2048) as server:
        for name, path, body in _bodies(server):
            data = body if isinstance(body, bytes) else json.dumps(body | {"model": "harmony"})
            data = data if isinstance(data, bytes) else data.encode()
            with Bystander(server, "harmony") as bystander:
                began = time.monotonic()
                status = server.http.post(path, content=data).status_code
                seconds = time.monotonic() - began
            pause = bystander.longest_pause * 1e3
            print(f"{name}: {status} in {seconds:.2f} s; longest pause {pause:.0f} ms")


def _scaling() -> None:
    with Coordinator() as server, mock_nodes(server, 1, 4, 1000):
        process = psutil.Process(server.popen.pid)

        def post(path: str, body: Body) -> Any:
            limits = {"model": MODEL, "max_tokens": 1, "max_output_tokens": 1}
            return server.http.post(path, json=body | limits).raise_for_status().json()

        def cpu_seconds() -> float:
            return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children()))

        def turns(count: int, role: str = "user") -> list[Body]:
            return [{"role": role, "content": "Some words. " * 5}] * count

        def tools(count: int) -> Body:
            schema = {"properties": {f"p{n}": {"type": "string"} for n in range(30)}}
            functions = [{"type": "function", "name": f"f{n}"} for n in range(count)]
            choice = {"type": "allowed_tools", "tools": functions}
            offered = [each | {"parameters": schema} for each in functions]
            return {"input": "Hi", "tools": offered, "tool_choice": choice}

        def history(count: int) -> Body:
            return {"previous_response_id": post(_RESPONSES, {"input": turns(count)})["id"]}

        kinds: list[tuple[str, str, int, Callable[[int], Body]]] = [
            ("messages", _CHAT, 1900, lambda count: {"messages": turns(count)}),
            ("items of one reply", _RESPONSES, 1900, lambda n: {"input": turns(n, "assistant")}),
            ("tools", _RESPONSES, 100, tools),
            ("stored items", _RESPONSES, 1900, history),
        ]
        for name, path, count, make in kinds:
            costs = []
            for body, repeats in ((make(count), 30), (make(10 * count), 5)):
                post(path, body)  # starts the child that parses large bodies
                before = cpu_seconds()
                for _ in range(repeats):
                    post(path, body)
                costs.append((cpu_seconds() - before) / repeats * 1e3)
            small, large = costs
            print(
                f"{count:,} {name}: {small:.0f} ms; tenfold: {large:.0f} ms, {large / small:.1f}x"
            )


@click.command(help=__doc__)
@click.option("--scaling", is_flag=True)
def main(scaling: bool) -> None:
    (_scaling if scaling else _pauses)()


if __name__ == "__main__":
    main()

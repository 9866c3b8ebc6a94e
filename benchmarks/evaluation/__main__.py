"""python -m benchmarks.evaluation: runs the tasks that have no saved result, and prints scores."""

import json
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import click
import httpx

from benchmarks.evaluation.dialects import check_dialects
from benchmarks.evaluation.tasks import KINDS, TASKS, TOOLS, Call, Json, Task, run_tool
from benchmarks.peers import install
from benchmarks.peers.servers import wait_until_healthy
from runner.models.catalog import Catalog
from runner.models.files import fetch
from runner.models.spec import parse_spec
from tests.support.processes import Process, Runner, free_port, keep_to_loopback

SERVERS = ("llama-server", "tutti")
MAX_TOKENS = {False: 200, True: 640}  # in one round, by whether the model thinks
MAX_ROUNDS = 5
SLOTS, CONTEXT = 3, 4096
_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


@click.command()
@click.option("--model", default="HuggingFaceTB/SmolLM3-3B:Q4_K_M", show_default=True)
@click.option("--server", "servers", multiple=True, type=click.Choice(SERVERS), default=SERVERS)
@click.option("--threads", default=1, show_default=True)
@click.option("--results", type=Path, default=Path(".cache/evaluation"), show_default=True)
def main(model: str, servers: list[str], threads: int, results: Path) -> None:
    """Score MODEL on each server. Delete the results folder to start afresh."""
    weights = fetch(parse_spec(model, Catalog.load(), "llamacpp")).path
    program = install.llama_server() if "llama-server" in servers else None
    keep_to_loopback()
    for server in servers:
        (folder := results / server).mkdir(parents=True, exist_ok=True)
        with _serve(program if server == "llama-server" else None, weights, threads) as url:
            _run_missing(url, folder)
            if server == "tutti":
                check_dialects(url, "model")
    _print_scores(results)


@contextmanager
def _serve(llama_server: Path | None, weights: Path, threads: int) -> Iterator[str]:
    if not llama_server:
        limits = ("--threads", threads, "--slots", SLOTS, "--context", CONTEXT)
        with Runner("llamacpp", {"model": weights}, *limits) as runner:
            yield runner.url
        return
    port = free_port()
    flags = ("--model", weights, "--port", port, "--offline", "--jinja", "--threads", threads)
    pool = ("--parallel", SLOTS, "--kv-unified", "--ctx-size", SLOTS * CONTEXT)
    with Process(llama_server, *flags, *pool) as process:
        wait_until_healthy(process, port)
        yield f"http://127.0.0.1:{port}"


def _run_missing(url: str, folder: Path) -> None:
    missing = [(n, task) for n, task in enumerate(TASKS) if not (folder / f"{n}.json").exists()]
    with httpx.Client(base_url=url, timeout=None) as http, ThreadPoolExecutor(SLOTS) as pool:
        run = partial(_run_and_save, http, folder)
        # The first of each group runs alone, so that the others find its prefix in the cache.
        for _, group in groupby(missing, lambda item: (item[1].thinks, bool(item[1].schema))):
            first, *others = group
            run(first)
            list(pool.map(run, others))


def _run_and_save(http: httpx.Client, folder: Path, numbered: tuple[int, Task]) -> None:
    number, task = numbered
    messages: list[Json] = [{"role": "user", "content": task.question}]
    calls: list[Call] = []
    replies, content, parsed = [], "", True
    for _ in range(MAX_ROUNDS):
        response = http.post("/v1/chat/completions", json=_body(task, messages))
        replies.append(response.json())
        if response.is_error:
            break
        messages.append(message := replies[-1]["choices"][0]["message"])
        made = [(call["id"], call["function"]) for call in message.get("tool_calls") or ()]
        # What a server leaves in the text is read here, to tell its faults from the model's.
        text = message.get("content") or ""
        made += [("", _loads(block)) for block in _CALL.findall(text.rpartition("</think>")[2])]
        content = _CALL.sub("", text.rpartition("</think>")[2])
        parsed = parsed and content == text
        for call_id, function in made:
            calls.append((function.get("name", ""), _loads(function.get("arguments"))))
            result = run_tool(*calls[-1])
            messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
        if not made or task.kind != "loop":
            break
    right = response.is_success and task.is_solved(calls, content)
    solved = right and parsed
    saved = {"question": task.question, "solved": solved, "right": right, "replies": replies}
    (folder / f"{number}.json").write_text(json.dumps(saved))
    click.echo(f"{folder.name} {number}: {'solved' if solved else 'failed'}: {task.question}")


def _body(task: Task, messages: list[Json]) -> Json:
    body = {
        "model": "model",
        "messages": messages,
        "temperature": 0,
        "max_tokens": MAX_TOKENS[task.thinks],
        "chat_template_kwargs": {"enable_thinking": task.thinks},
        # llama-server then returns its tokens too.
        "verbose": True,
        "return_tokens": True,
    }
    if task.schema:
        schema = {"name": "answer", "strict": True, "schema": task.schema}
        return body | {"response_format": {"type": "json_schema", "json_schema": schema}}
    return body | {"tools": TOOLS, "parallel_tool_calls": True}


def _loads(value: Any) -> Json:
    try:
        return dict(json.loads(value) if isinstance(value, str) else value)
    except (TypeError, ValueError):
        return {"unreadable": value}


def _print_scores(results: Path) -> None:
    rows: dict[str, Any] = {kind: lambda task, kind=kind: task.kind == kind for kind in KINDS}
    rows["thinking off"], rows["thinking on"] = lambda t: not t.thinks, lambda t: t.thinks
    rows["all"] = lambda _: True
    columns = [("tutti", "solved"), ("llama-server", "solved"), ("llama-server", "right")]
    click.echo("| Tasks | Tutti | llama-server | With our client parsing its text |")
    click.echo("|---|---|---|---|")
    for label, belongs in rows.items():
        cells = []
        for server, score in columns:
            paths = [results / server / f"{n}.json" for n, t in enumerate(TASKS) if belongs(t)]
            scores = [json.loads(path.read_text())[score] for path in paths if path.exists()]
            cells.append(f"{sum(scores)} of {len(scores)}")
        click.echo(f"| {label} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

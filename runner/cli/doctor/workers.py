"""Real requests to each worker."""

import secrets
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any
from urllib.parse import quote

from runner.cli.client import Client
from runner.cli.config.target import AGENT_CONTEXT
from runner.cli.doctor.checks import Finding
from runner.cli.doctor.dialects import DIALECTS, ToolLoop
from runner.errors import RunnerError

_TOO_WEAK = "the API works, but agents need a model trained for tools, or a larger one"


def check_workers(
    client: Client, cluster: Any, model: str | None, node: str | None
) -> Iterator[Finding]:
    model = model and _describe(client, model)["id"]
    workers = [
        (each["name"], worker["model"], worker["context"])
        for each in cluster["nodes"]
        for worker in each["workers"]
        if worker["state"] == "serving"
        and node in (None, each["name"])
        and model in (None, worker["model"])
    ]
    for name, served, context in workers:
        # With this header a request goes to that node, and fails rather than moves.
        pinned = Client(client.url, client.key, headers={"X-Tutti-Node": quote(name, safe="")})
        yield from _check(pinned, _describe(client, served), context, f"{served} on {name}")
    if workers or not cluster["nodes"]:
        return
    if model and not node:
        described = _describe(client, model)
        yield from _check(client, described, described["context_length"], model)
    elif node:
        problem = f"serves {f'no {model}' if model else 'nothing'}: `runner status` shows who does"
        yield Finding("FAIL", node, problem)
    elif on_disk := ", ".join(cluster["models"]):
        yield Finding("warn", "workers", f"none is serving: try one of {on_disk} with --model")
    else:
        yield Finding("FAIL", "workers", "no node has a model: start `runner` with --model")


def _describe(client: Client, model: str) -> Any:
    return client.get(f"/v1/models/{quote(model, safe='')}")


def _check(client: Client, model: Any, context: int, subject: str) -> Iterator[Finding]:
    name, capabilities = model["id"], model["capabilities"]
    if capabilities["embedding_size"]:
        yield _embed(client, name, f"{subject}, embeddings")
        return
    if capabilities.get("reranking"):
        yield _rerank(client, name, f"{subject}, reranking")
        return
    if not capabilities["tools"]:
        yield Finding("warn", subject, "cannot call tools, so only a plain reply is tried")
    elif context < AGENT_CONTEXT:
        cure = f"for agents, start the node with --context {AGENT_CONTEXT} or more"
        yield Finding("warn", subject, f"has a context of {context} tokens: {cure}")
    for dialect in DIALECTS:
        where = f"{subject}, {dialect.title}"
        try:
            with closing(dialect(client, name, capabilities["tools"])) as loop:
                finding = (_tool_loop if capabilities["tools"] else _plain)(loop, where)
        except RunnerError as error:
            finding = Finding("FAIL", where, str(error))
        yield finding


def _tool_loop(loop: ToolLoop, subject: str) -> Finding:
    started, warning = time.monotonic(), ""
    reply = loop.ask()
    if reply.call is None:
        warning = "the model did not call the tool of its own accord"
        reply = loop.force()
    if reply.call is None:
        problem = "a forced call did not come: check the call format that `runner show` gives"
        return Finding("FAIL", subject, problem)
    code = str(100 + secrets.randbelow(900))
    answer = loop.answer(reply, f"The code is {code}.")
    if code not in answer.text:
        warning = warning or f"the answer ({answer.text!r:.60}) ignores the tool's result"
    if warning:
        return Finding("warn", subject, f"{warning}: {_TOO_WEAK}")
    return Finding("ok", subject, f"call, result and answer in {time.monotonic() - started:.1f} s")


def _plain(loop: ToolLoop, subject: str) -> Finding:
    if loop.ask().text.strip():
        return Finding("ok", subject, "answers")
    return Finding("warn", subject, "the reply is empty: check its template with `runner show`")


def _embed(client: Client, model: str, subject: str) -> Finding:
    try:
        reply = client.request("POST", "/v1/embeddings", {"model": model, "input": "A check."})
    except RunnerError as error:
        return Finding("FAIL", subject, str(error))
    return Finding("ok", subject, f"gives vectors of {len(reply['data'][0]['embedding'])}")


def _rerank(client: Client, model: str, subject: str) -> Finding:
    body = {"model": model, "query": "A check?", "documents": ["A check."]}
    try:
        client.request("POST", "/v1/rerank", body)
    except RunnerError as error:
        return Finding("FAIL", subject, str(error))
    return Finding("ok", subject, "scores documents")

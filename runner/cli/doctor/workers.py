"""Real requests to each worker."""

import secrets
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any
from urllib.parse import quote

from runner.cli.client import Client
from runner.cli.config.target import AGENT_CONTEXT
from runner.cli.doctor.client import NodeClient
from runner.cli.doctor.conversation import Conversation
from runner.cli.doctor.dialects import DIALECTS
from runner.cli.doctor.finding import Finding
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
        subject = f"{served} on {name}"
        yield from _check(NodeClient(client, name), _describe(client, served), context, subject)
    if workers or not cluster["nodes"]:
        return
    if model and not node:
        described = _describe(client, model)
        yield from _check(NodeClient(client), described, described["context_length"], model)
    elif node:
        problem = f"serves {f'no {model}' if model else 'nothing'}: `runner status` shows who does"
        yield Finding("FAIL", node, problem)
    elif on_disk := ", ".join(cluster["models"]):
        yield Finding("warn", "workers", f"none is serving: try one of {on_disk} with --model")
    else:
        yield Finding("FAIL", "workers", "no node has a model: start `runner` with --model")


def _describe(client: Client, model: str) -> Any:
    return client.get(f"/v1/models/{quote(model, safe='')}")


def _check(client: NodeClient, model: Any, context: int, subject: str) -> Iterator[Finding]:
    name, can = model["id"], model["capabilities"]
    if can["embedding_size"]:
        yield _embed(client, name, f"{subject}, embeddings")
        return
    if not can["tools"]:
        yield Finding("warn", subject, "cannot call tools, so only a plain reply is tried")
    elif context < AGENT_CONTEXT:
        cure = f"for agents, start the node with --context {AGENT_CONTEXT} or more"
        yield Finding("warn", subject, f"has a context of {context} tokens: {cure}")
    for dialect in DIALECTS:
        where = f"{subject}, {dialect.title}"
        try:
            with closing(dialect(client, name, can["tools"])) as conversation:
                finding = (_tool_loop if can["tools"] else _plain)(conversation, where)
        except RunnerError as error:
            finding = Finding("FAIL", where, str(error))
        yield finding


def _tool_loop(conversation: Conversation, subject: str) -> Finding:
    started, doubt = time.monotonic(), ""
    reply = conversation.ask()
    if reply.call is None:
        doubt = "the model did not call the tool of its own accord"
        reply = conversation.force()
    if reply.call is None:
        problem = "a forced call did not come: check the call format that `runner show` gives"
        return Finding("FAIL", subject, problem)
    code = str(100 + secrets.randbelow(900))
    answer = conversation.answer(reply, f"The code is {code}.")
    if code not in answer.text:
        doubt = doubt or f"the answer ({answer.text!r:.60}) ignores the tool's result"
    if doubt:
        return Finding("warn", subject, f"{doubt}: {_TOO_WEAK}")
    return Finding("ok", subject, f"call, result and answer in {time.monotonic() - started:.1f} s")


def _plain(conversation: Conversation, subject: str) -> Finding:
    if conversation.ask().text.strip():
        return Finding("ok", subject, "answers")
    return Finding("warn", subject, "the reply is empty: check its template with `runner show`")


def _embed(client: Client, model: str, subject: str) -> Finding:
    try:
        reply = client.post("/v1/embeddings", {"model": model, "input": "A check."})
    except RunnerError as error:
        return Finding("FAIL", subject, str(error))
    return Finding("ok", subject, f"gives vectors of {len(reply['data'][0]['embedding'])}")

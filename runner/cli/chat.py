"""`runner chat`: a conversation in the terminal."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click

from coordinator.flags import option
from runner.cli.client import Client, with_client
from runner.errors import RunnerError

# A model's text must not be able to command the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@click.command()
@click.argument("prompt", required=False)
@option("--model", help="The served model.  [default: the first that is loaded]")
@option("--system", metavar="TEXT", help="Instructions for the model.")
@option("--effort", metavar="LEVEL", help="How hard to think: none, low, medium or high.")
@with_client
def chat(
    client: Client, prompt: str | None, model: str | None, system: str | None, effort: str | None
) -> None:
    """Chat with a running cluster, or ask it PROMPT and exit. Reasoning is dimmed."""
    options = {"model": model or default_model(client), "reasoning_effort": effort}
    opening = [{"role": "system", "content": system}] if system else []
    if prompt:
        print_reply(client, [*opening, {"role": "user", "content": prompt}], **options)
        return
    if sys.stdin.isatty():
        click.secho(f"{options['model']}. /new starts over, Ctrl-D leaves.", dim=True)
    history = opening
    for line in _typed_lines():
        if line == "/new":
            history = opening
            continue
        asked = [*history, {"role": "user", "content": line}]
        try:
            history = [*asked, print_reply(client, asked, **options)]
        except KeyboardInterrupt:
            click.secho("\n[stopped]", dim=True)
        except RunnerError as error:
            if not sys.stdin.isatty():
                raise
            click.secho(f"\n{_sanitize(str(error))}", fg="red", err=True)


def default_model(client: Client) -> str:
    served = [entry["id"] for entry in client.get("/v1/models")["data"] if _chats(entry)]
    loaded = {name for node in client.get("/api/cluster")["nodes"] for name in node["models"]}
    if not served:
        raise RunnerError(f"{client.url} has no chat model yet: start a `runner` that joins it")
    return str(min(served, key=lambda name: name not in loaded))


def _chats(entry: dict[str, Any]) -> bool:
    return not entry["capabilities"]["embedding_size"]


def print_reply(client: Client, messages: list[dict[str, str]], **options: Any) -> dict[str, str]:
    """Stream a reply to the terminal, and return it as a message."""
    content, thinking = "", False
    body = {"messages": messages, "stream": True, **options}
    for chunk in client.stream("/v1/chat/completions", body):
        for choice in chunk["choices"]:
            delta = choice["delta"]
            if reasoning := delta.get("reasoning_content") or delta.get("reasoning"):
                click.secho(_sanitize(reasoning), dim=True, nl=False)
                thinking = True
            if text := delta.get("content"):
                click.echo(("\n\n" if thinking else "") + _sanitize(text), nl=False)
                content, thinking = content + text, False
            if choice.get("finish_reason") == "length":
                click.secho("\n[cut short]", dim=True, nl=False)
    click.echo()
    return {"role": "assistant", "content": content}


def _typed_lines() -> Iterator[str]:
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
    while True:
        try:
            line = input("\n> " if sys.stdin.isatty() else "").strip()
        except (EOFError, KeyboardInterrupt):
            return
        if line:
            yield line.encode(errors="replace").decode()


def _sanitize(text: str) -> str:
    return _CONTROL_CHARACTERS.sub("\ufffd", text.replace("\r", ""))

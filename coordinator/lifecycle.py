"""Signal handling and start-up output for long-running commands."""

import asyncio
import json
import shlex
import signal
import sys
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

import click
import uvloop

from coordinator.app import Coordinator
from coordinator.logs import printable

Lines = Iterable[tuple[str, str]]


def run_until_stopped(main: Callable[[asyncio.Event], Awaitable[None]]) -> None:
    """SIGTERM sets the event, asking for a graceful stop. Ctrl-C or a second signal cancels."""

    async def supervised() -> None:
        stopping = asyncio.Event()
        task = asyncio.ensure_future(main(stopping))

        def on_signal(graceful: bool) -> None:
            if graceful and not stopping.is_set():
                stopping.set()
            elif not task.cancelling():
                task.cancel()

        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, on_signal, True)
        loop.add_signal_handler(signal.SIGINT, on_signal, False)
        with suppress(asyncio.CancelledError):
            await task

    uvloop.run(supervised())


def print_lines(lines: Lines) -> None:
    for label, text in lines:
        click.echo(f"{click.style(label.ljust(10), bold=True)} {printable(text)}")


def reach_lines(coordinator: Coordinator, model: str | None = None) -> Lines:
    """Where the coordinator is, with a request to paste."""
    access = coordinator.access
    # Output that is not a terminal is usually a log, which gets secrets only when they are new.
    show_secrets = not access.secrets or access.is_new or sys.stdout.isatty()
    yield "API", f"{coordinator.url}/v1"
    yield "Dashboard", f"{coordinator.url}/"
    if show_secrets:
        yield from access.secret_lines(coordinator.cluster.grpc_port)
    else:
        yield "Keys", "`runner keys` prints the keys, and the line that adds a node"
    curl = f"curl {coordinator.url}/v1/{'chat/completions' if model else 'models'}"
    if access.secrets:
        generated = show_secrets and not access.settings.api_keys
        key = access.secrets.api_key if generated else "$KEY"
        curl += f' -H "Authorization: Bearer {key}"'
    if model:
        body = {"model": model, "messages": [{"role": "user", "content": "Hello!"}]}
        curl += f" -H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}"
    yield "Try", curl

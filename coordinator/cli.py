"""The `coordinator` command."""

import asyncio
from contextlib import suppress
from typing import Any

import click

from coordinator.app import run_coordinator
from coordinator.errors import StartupError
from coordinator.lifecycle import print_lines, reach_lines, run_until_stopped
from coordinator.logs import configure_logs
from coordinator.options import coordinator_options, settings_from


@click.command(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="tutti-runner")
@coordinator_options
def main(**flags: Any) -> None:
    """Serve the HTTP APIs, and route requests to the nodes that join."""
    configure_logs(flags["log_format"], flags["log_level"])
    settings = settings_from(flags)

    async def serve(stopping: asyncio.Event) -> None:
        async with run_coordinator(settings) as coordinator:
            print_lines(reach_lines(coordinator))
            await stopping.wait()
            with suppress(TimeoutError):
                await asyncio.wait_for(coordinator.finish_replies(), flags["drain_timeout"])

    try:
        run_until_stopped(serve)
    except StartupError as error:
        raise click.ClickException(str(error)) from None

"""The `coordinator` command."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any

import click

from coordinator.app import run_coordinator
from coordinator.errors import StartupError
from coordinator.lifecycle import print_lines, reach_lines, run_until_stopped
from coordinator.logs import configure_logs, printable
from coordinator.options import coordinator_options, settings_from
from coordinator.reload import reloading_on_hangup
from coordinator.settings_file import RunningSettings


@click.command(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="tutti-runner")
@coordinator_options
@click.pass_context
def main(context: click.Context, /, **_: Any) -> None:
    """Serve the HTTP APIs, and route requests to the nodes that join."""
    try:
        settings = RunningSettings(context)
        configure_logs(settings.flags["log_format"], settings.flags["log_level"])
        settings.log_start()
        run_until_stopped(partial(_serve, settings))
    except StartupError as error:
        raise click.ClickException(printable(str(error))) from None


async def _serve(settings: RunningSettings, stopping: asyncio.Event) -> None:
    flags = settings.flags
    async with run_coordinator(settings_from(flags)) as coordinator:
        coordinator.reloader.settings = settings
        async with reloading_on_hangup(coordinator.reloader.reload):
            print_lines(reach_lines(coordinator))
            await stopping.wait()
        with suppress(TimeoutError):
            await asyncio.wait_for(coordinator.finish_replies(), flags["drain_timeout"])

"""`runner cache`: the prompts that this machine keeps on disk."""

import os
from pathlib import Path

import click

from coordinator.logs import printable
from coordinator.options import home_option
from runner.cli.options import CACHE_FOLDER
from runner.models.progress import format_size
from runner.scheduler.tiers.disk import cache_files


@click.command()
@click.argument("action", type=click.Choice(["show", "clear"]), default="show")
@home_option
def cache(action: str, home: Path) -> None:
    """Show or clear the KV cache on disk. Nodes may go on running."""
    folder = home / CACHE_FOLDER
    try:
        # Listed first, since a search would take a folder that cannot be read for an empty one.
        files = cache_files(folder) if folder.exists() and os.listdir(folder) else []
        for file in files if action == "clear" else ():
            file.path.unlink(missing_ok=True)
    except OSError as error:
        message = f"cannot {action} {folder} ({error.strerror}): check --home, or run as its owner"
        raise click.ClickException(printable(message)) from None
    size = format_size(sum(file.size for file in files))
    click.echo(printable(f"{'Removed ' * (action == 'clear')}{size} of saved prompts in {folder}"))

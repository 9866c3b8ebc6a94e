"""`runner keys`: the secrets of this machine's coordinator."""

from pathlib import Path

import click

from coordinator.lifecycle import print_lines
from coordinator.options import advertise_option, grpc_port_option, home_option
from coordinator.security.access import Access
from coordinator.settings import Settings


@click.command()
@home_option
@advertise_option
@grpc_port_option
def keys(home: Path, advertise: str | None, grpc_port: int) -> None:
    """Print the keys and the line that adds a node, making them if there are none yet."""
    access = Access.of(Settings(home, host="0.0.0.0", advertise=advertise))
    print_lines(access.secret_lines(grpc_port))

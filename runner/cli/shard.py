"""`runner shard`: lend this machine to a model that is too large for another."""

import ipaddress
import signal

import click

from coordinator.flags import option
from runner.engines import choose_engines


@click.command()
# These have variables of their own: a node's TUTTI_HOST must never expose a shard.
@option(
    "--host",
    default="127.0.0.1",
    prefix="TUTTI_SHARD_",
    help="One of this machine's IPv4 addresses, on a network that you trust.",
)
@option(
    "--port",
    type=click.IntRange(0, 65535),
    default=50052,
    prefix="TUTTI_SHARD_",
    help="The port to listen on; 0 picks a free one.",
)
@option("--threads", type=click.IntRange(1, 512), help="Compute threads.  [default: one per core]")
def shard(host: str, port: int, threads: int | None) -> None:
    """Hold part of a model for a `runner --shards` elsewhere."""
    choose_engines("llamacpp")
    from runner.engines.llamacpp.shard import serve_shard

    # A shard keeps nothing, and Python cannot wind down a thread that is computing in ggml.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    serve_shard(host, port, threads, _announce)


def _announce(address: str, device: str) -> None:
    if not ipaddress.ip_address(address.partition(":")[0]).is_loopback:
        click.secho(
            f"Warning: ggml RPC has no authentication or encryption. Whoever can reach {address} "
            "can read what the model is told, and may be able to run code as this user. Keep it "
            "on a network that you trust.",
            fg="yellow",
            err=True,
        )
    click.echo(f"Shard on {address}, lending its {device}")
    click.echo(f"On the head, run: runner --engine llamacpp --model MODEL --shards {address}")

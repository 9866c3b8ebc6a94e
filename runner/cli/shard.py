"""`runner shard`: lend this machine to a model that is too large for another."""

import ipaddress
import logging
import shlex
import signal
from dataclasses import replace
from typing import Any, NoReturn

import click

from coordinator.flags import option
from coordinator.logs import printable
from runner.cli.catalog import cards_option, load_catalog
from runner.cli.options import parse_size, parse_size_or_zero
from runner.engines import ENGINES, choose_engines
from runner.engines.interface import EngineSettings
from runner.models.files import fetch
from runner.models.fit import check_fit
from runner.models.spec import parse_spec
from runner.node.launcher import probe_device

log = logging.getLogger(__name__)

_MLX_FLAGS = ("model", "cards", "memory", "wired_memory", "ignore_fit")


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
@option(
    "--engine",
    type=click.Choice(ENGINES),
    default="llamacpp",
    prefix="TUTTI_SHARD_",
    help="The same as the head's.",
)
@option(
    "--model",
    metavar="SOURCE",
    prefix="TUTTI_SHARD_",
    help="MLX: the head's model, which each machine reads from its own disk.",
)
@cards_option
@option("--memory", metavar="SIZE", callback=parse_size, help="MLX: what this part may take.")
@option(
    "--wired-memory",
    metavar="SIZE",
    callback=parse_size_or_zero,
    help="MLX on a Mac: what it may keep from being paged out; 0 is none.",
)
@option("--ignore-fit", is_flag=True, help="MLX: load a part that seems too large.")
@click.pass_context
def shard(context: click.Context, /, engine: str, **flags: Any) -> None:
    """Hold part of a model for a `runner --shards` elsewhere."""
    choose_engines(engine)
    # A shard keeps nothing, and Python cannot wind down a thread that is computing in ggml.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if engine == "mlx":
        _serve_mlx(flags)
    for name in _MLX_FLAGS:
        if context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(f"--{name.replace('_', '-')} needs --engine mlx")
    from runner.engines.llamacpp.shard import serve_shard

    serve_shard(flags["host"], flags["port"], flags["threads"], _announce)


def _serve_mlx(flags: dict[str, Any]) -> NoReturn:
    from runner.engines.mlx.split.shard import Shard, listen

    if not flags["model"]:
        raise click.UsageError("an MLX shard reads its own weights: give it the head's --model")
    spec = parse_spec(flags["model"], load_catalog(flags["cards"]), "mlx")
    with listen(flags["host"], flags["port"]) as listener:
        device, path = probe_device("mlx"), fetch(spec).path
        if device.warning:
            log.warning("%s", device.warning)
        settings = EngineSettings(
            threads=flags["threads"],
            memory_bytes=flags["memory"] or device.memory_total,
            wired_bytes=flags["wired_memory"],
        )

        def check_part(ranks: int) -> None:
            if not flags["ignore_fit"]:
                check_fit(replace(spec, ranks=ranks), device)

        host, port = listener.getsockname()
        _announce(f"{host}:{port}", device.name, "mlx", shlex.quote(flags["model"]))
        Shard(path, settings, check_part).serve(listener)


def _announce(address: str, device: str, engine: str = "llamacpp", model: str = "MODEL") -> None:
    if not ipaddress.ip_address(address.partition(":")[0]).is_loopback:
        protocol = "MLX's ring" if engine == "mlx" else "ggml RPC"
        click.secho(
            f"Warning: {protocol} has no authentication or encryption. Whoever can reach {address} "
            "can read what the model is told, and may be able to run code as this user. Keep it "
            "on a network that you trust.",
            fg="yellow",
            err=True,
        )
    click.echo(f"Shard on {address}, lending its {device}")
    command = f"runner --engine {engine} --model {model} --shards {address}"
    click.echo(printable(f"On the head, run: {command}"))

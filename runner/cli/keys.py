"""`runner keys`: the secrets of this machine's coordinator, and a cluster's named keys."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click
import psutil
from click.core import ParameterSource

from coordinator.flags import Command, option
from coordinator.lifecycle import print_lines
from coordinator.options import advertise_option, grpc_port_option
from coordinator.security.access import Access
from coordinator.security.keys import Key
from coordinator.security.last_start import LastStart, last_start
from coordinator.security.secrets import read_secrets
from coordinator.settings import Settings
from runner.cli.client import Client, with_client
from runner.cli.table import print_table, print_warnings
from runner.errors import RunnerError

# Not TUTTI_MODEL and the like, which are the server's.
_option = partial(option, prefix="TUTTI_KEYS_")
_NO_KEY = ("Keys", "None is needed, on loopback. `runner keys add NAME` turns them on.")


@click.group(invoke_without_command=True, subcommand_metavar="[COMMAND [ARGS]...]")
@advertise_option
@grpc_port_option
@with_client
def keys(client: Client, advertise: str | None, grpc_port: int) -> None:
    """Add, list and revoke named keys, or print the generated keys and the line that adds a node.

    With no command, this prints what the coordinator of --home accepts, or makes the keys for its
    first start.
    """
    context = click.get_current_context()
    typed = _given(context, ParameterSource.COMMANDLINE)
    if command := context.invoked_subcommand:
        if typed:
            raise click.UsageError(f"put flags after the command: runner keys {command} --url ...")
        return
    home = context.params["home"]
    if "url" in typed:
        return print_lines(_asked_lines(client, home))
    start = last_start(home)
    if start and (not start.keyless or psutil.pid_exists(start.pid)):
        given = _given(context, ParameterSource.COMMANDLINE, ParameterSource.ENVIRONMENT)
        port = given.get("grpc_port", start.grpc_port)
        return print_lines(_started_lines(start, home, given.get("advertise"), port))
    access = Access.of(Settings(home, host="0.0.0.0", advertise=advertise))
    print_lines(access.secret_lines(grpc_port))
    print_warnings(["These are for a start with --host 0.0.0.0, and no --api-key or --admin-key."])


def _given(context: click.Context, *sources: ParameterSource) -> dict[str, Any]:
    flags = context.params.items()
    return {name: value for name, value in flags if context.get_parameter_source(name) in sources}


def _started_lines(
    start: LastStart, home: Path, advertise: str | None, grpc_port: int
) -> Iterator[tuple[str, str]]:
    settings = Settings(home, host=start.host, advertise=advertise or start.advertise)
    access = Access.of(settings, needs_keys=not start.keyless)
    if not (secrets := access.secrets):
        yield _NO_KEY
    else:
        yield "API key", "Set with --api-key" if start.api_key_given else secrets.api_key
        yield "Admin key", "Set with --admin-key" if start.admin_key_given else secrets.admin_key
    yield "Add a node", access.join_command(grpc_port)


def _asked_lines(client: Client, home: Path) -> Iterator[tuple[str, str]]:
    """Of this machine's generated keys, those that the coordinator at --url accepts."""
    listing = client.get("/api/keys")
    if not listing["required"]:
        yield _NO_KEY
    elif secrets := read_secrets(home):
        accepted = {key["id"] for key in listing["configured"]}
        for label, secret in (("API key", secrets.api_key), ("Admin key", secrets.admin_key)):
            if secret == client.key or Key.parse(secret).caller.id in accepted:
                yield label, secret
    yield "Add a node", client.get("/api/join")["command"]


def _limit_options(command: Command) -> Command:
    # fmt: off
    options: list[Callable[[Command], Command]] = [
        _option("--rate", "--rate-limit", "--per-minute", "per_minute", metavar="N",
                type=click.IntRange(0), help="At most N requests a minute. 0 is no limit."),
        _option("--model", "--models", "models", multiple=True, metavar="PATTERN",
                help="A model that it may use. Repeat it, or use commas. '*' is all."),
        _option("--reasoning-field",
                type=click.Choice(["reasoning_content", "reasoning", "default"], False),
                help="Where Chat Completions puts its reasoning."),
    ]
    # fmt: on
    for add_option in reversed(options):
        command = add_option(command)
    return command


def _limits(
    per_minute: int | None, models: tuple[str, ...], reasoning_field: str | None
) -> dict[str, Any]:
    """Those that were given, with None for one that is lifted."""
    limits: dict[str, Any] = {}
    if per_minute is not None:
        limits["per_minute"] = per_minute or None
    if models:
        patterns = [each.strip() for text in models for each in text.strip(", ").split(",")]
        limits["models"] = None if "*" in patterns else patterns
    if reasoning_field:
        limits["reasoning_field"] = None if reasoning_field == "default" else reasoning_field
    return limits


_json_option = _option("--json", "as_json", is_flag=True, help="Print JSON.")


@keys.command()
@click.argument("name")
@_limit_options
@_json_option
@with_client
def add(client: Client, name: str, as_json: bool, **limits: Any) -> None:
    """Make a key, and show it this once."""
    _print_secret(client.request("POST", "/api/keys", {"name": name} | _limits(**limits)), as_json)


@keys.command("list")
@_json_option
@with_client
def list_keys(client: Client, as_json: bool) -> None:
    """Show the keys' names and limits."""
    listing = client.get("/api/keys")
    if as_json:
        click.echo(json.dumps(listing, indent=2))
    elif listing["required"]:
        _print_keys([*listing["keys"], *listing["configured"]])
    else:
        print_lines([_NO_KEY])


@keys.command()
@click.argument("name")
@_limit_options
@with_client
def edit(client: Client, name: str, **limits: Any) -> None:
    """Change a key's limits. Those that are not given stay."""
    if not (changes := _limits(**limits)):
        raise RunnerError("say what to change: --rate, --model or --reasoning-field")
    reply = client.request("POST", "/api/keys/edit", {"name": name} | changes)
    _print_keys([reply])
    print_warnings(reply["warnings"])


@keys.command()
@click.argument("name")
@_json_option
@with_client
def replace(client: Client, name: str, as_json: bool) -> None:
    """Give a key a new secret. It keeps its limits, usage and stored responses."""
    _print_secret(client.request("POST", "/api/keys/replace", {"name": name}), as_json)


@keys.command()
@click.argument("name")
@with_client
def revoke(client: Client, name: str) -> None:
    """Refuse a key from now on. Its running replies finish."""
    reply = client.request("POST", "/api/keys/revoke", {"name": name})
    print_lines([("Revoked", reply["name"])])
    print_warnings(reply["warnings"])


def _print_secret(reply: dict[str, Any], as_json: bool) -> None:
    """The key is all of stdout, so that a script can capture it."""
    click.echo(json.dumps(reply, indent=2) if as_json else reply["key"])
    notes = [f"This is the key of {reply['name']}. Copy it now: it is not shown again."]
    notes += reply["warnings"]
    if admin_key := reply.get("admin_key"):
        notes.append(f"`runner` on that machine finds the admin key by itself. It is {admin_key}")
    print_warnings(notes)


def _print_keys(entries: list[dict[str, Any]]) -> None:
    rows = [
        [
            key["name"],
            str(key["per_minute"] or "-"),
            ", ".join(key.get("models", ())) or "all",
            key.get("reasoning_field") or "-",
            key.get("created", "-")[:10],
        ]
        for key in entries
    ]
    print_table([["NAME", "PER MINUTE", "MODELS", "REASONING FIELD", "CREATED"], *rows])

"""The coordinator's flags, which `runner` shares since it can host one."""

from dataclasses import fields
from ipaddress import ip_network
from pathlib import Path
from typing import Any

import click

from coordinator.flags import Command, option
from coordinator.settings import Settings

PORT = click.IntRange(0, 65535)
SECONDS = click.FloatRange(0, min_open=True)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _aliases(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> object:
    pairs = tuple(tuple(part.strip() for part in text.split("=", 1)) for text in texts)
    if not all(len(pair) == 2 and all(pair) for pair in pairs):
        raise click.BadParameter("write PATTERN=MODEL, such as 'claude-*=gpt-oss-20b'")
    return pairs


def _origins(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> object:
    if not all(text == "*" or "://" in text for text in texts):
        raise click.BadParameter("write a whole origin, such as https://app.example.com, or '*'")
    return tuple(text.rstrip("/").lower() for text in texts)


def _subnets(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> object:
    try:
        return tuple(ip_network(text.strip(), strict=False) for text in texts)
    except ValueError:
        raise click.BadParameter("write an address or a subnet, such as 192.168.1.0/24") from None


home_option = option(
    "--home",
    type=click.Path(file_okay=False, path_type=Path),
    default="~/.tutti",
    callback=lambda _, __, path: path.expanduser(),
    help="Where keys, stored responses and saved prompts are kept.",
)
grpc_port_option = option(
    "--grpc-port", type=PORT, default=Settings.grpc_port, help="The port that nodes join."
)
advertise_option = option(
    "--advertise", metavar="HOST", help="The name or address by which nodes reach this machine."
)

# fmt: off
_OPTIONS = [
    option("--host", default=Settings.host,
           help="The address to listen on. Any but loopback turns on keys and gRPC TLS."),
    option("--port", type=PORT, default=Settings.port, help="The HTTP port."),
    grpc_port_option,
    advertise_option,
    home_option,
    option("--settings", "settings_file", type=click.Path(dir_okay=False, path_type=Path),
           callback=lambda _, __, path: path and path.expanduser(),
           help="A TOML file with a key for each flag.  [default: settings.toml in --home]"),
    option("--redis", metavar="URL", help="Share state with other coordinators."),
    option("--alias", "aliases", multiple=True, metavar="PATTERN=MODEL", callback=_aliases,
           help="Serve names that match PATTERN with MODEL."),
    option("--reasoning-field", type=click.Choice(["reasoning_content", "reasoning"]),
           default=Settings.reasoning_field, help="Where Chat Completions puts reasoning."),
    option("--queue-limit", type=click.IntRange(0), default=Settings.queue_limit,
           help="Requests that may wait for a worker; more get 429."),
    option("--queue-timeout", type=SECONDS, default=Settings.queue_timeout,
           help="Seconds that a request waits while no worker of its model runs."),
    option("--stall-timeout", type=SECONDS, default=Settings.stall_timeout,
           help="Seconds without an engine step after which a worker counts as hung."),
    option("--cache-transfer", type=click.Choice(["auto", "always", "never"]),
           default=Settings.cache_transfer,
           help="Copy a prompt's cache between nodes; auto does if that is faster than prefill."),
    option("--keep-alive", type=SECONDS, default=Settings.keep_alive,
           help="Seconds of silence before a stream gets a keep-alive."),
    option("--read-timeout", type=SECONDS, default=Settings.read_timeout,
           help="Seconds that a request's headers may take, or its body may pause."),
    option("--drain-timeout", type=SECONDS, default=120.0,
           help="Seconds that running replies get to finish or move after SIGTERM."),
    option("--response-days", type=SECONDS, default=Settings.response_days,
           help="Days that stored responses are kept."),
    option("--api-key", "api_keys", multiple=True, metavar="KEY[:PER_MINUTE]",
           help="Accept this key instead of the generated one. May be repeated."),
    option("--admin-key", metavar="KEY", help="The key that may manage nodes."),
    option("--trusted-subnet", "trusted_subnets", multiple=True, metavar="CIDR", callback=_subnets,
           help="Let clients in this subnet use models without a key. May be repeated."),
    option("--share-cache", is_flag=True,
           help="Let all keys share cached prompts. One can then test guesses at another's."),
    option("--allow-host", "allowed_hosts", multiple=True, metavar="PATTERN",
           help="Another name that clients call this server by."),
    option("--cors", "cors_origins", multiple=True, metavar="ORIGIN", callback=_origins,
           help="Let pages from this origin call the API."),
    option("--tls-cert", type=_FILE, help="Serve HTTPS with this PEM certificate."),
    option("--tls-key", type=_FILE, help="The certificate's key, if it is in another file."),
    option("--searxng", metavar="URL", help="Search the web through this SearXNG server."),
    option("--browse-host", "browse_hosts", multiple=True, metavar="HOST",
           help="Let the browser tools and --fetch-urls reach this host although it is private."),
    option("--fetch-urls", is_flag=True,
           help="Download the images and files that requests name by URL."),
    option("--hosted-search", is_flag=True,
           help="Serve the Responses API's web_search tool with the browser tools."),
    option("--log-format", type=click.Choice(["text", "json"]), default="text"),
    option("--log-level", type=click.Choice(["debug", "info", "warning", "error"]), default="info"),
]
# fmt: on


def coordinator_options(command: Command) -> Command:
    for add in reversed(_OPTIONS):
        command = add(command)
    return command


def settings_from(flags: dict[str, Any]) -> Settings:
    settings = Settings(**{field.name: flags[field.name] for field in fields(Settings)})
    if settings.tls_key and not settings.tls_cert:
        raise click.UsageError("--tls-key needs --tls-cert")
    if settings.keyless and "*" in settings.cors_origins:
        raise click.UsageError(
            "--cors '*' lets any web page drive this cluster: add --api-key, or name the origin"
        )
    return settings

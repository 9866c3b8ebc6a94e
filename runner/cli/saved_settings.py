"""Gives subcommands the settings file's values for the flags that they share with `runner`."""

import logging
from copy import copy
from typing import Any

import click
from click.core import ParameterSource

from coordinator.errors import StartupError
from coordinator.settings import Settings
from coordinator.settings_file import Flags, SettingsFile, completed
from tutti_proto.joining import is_loopback, join_address

log = logging.getLogger(__name__)

_PLACE = ("home", "settings_file")


def with_settings(command: click.Command, server: click.Command) -> click.Command:
    """A copy that takes --home and --settings too, if it has any use for the file."""
    command = copy(command)
    if isinstance(command, click.Group):
        command.commands = {n: with_settings(c, server) for n, c in command.commands.items()}
    # `runner chat --model` and `runner shard --host` only look like the server's flags.
    variables = {option.name: option.envvar for option in server.params if option.envvar}
    own = {parameter.name for parameter in command.params}
    shared = {p.name for p in command.params if p.envvar and variables.get(p.name) == p.envvar}
    if not shared or not (callback := command.callback):
        return command
    added = [option for option in server.params if option.name in _PLACE and option.name not in own]
    command.params = [*command.params, *added]

    def run(**flags: Any) -> Any:
        context = click.get_current_context()
        saved = {} if context.invoked_subcommand else _read(context)
        context.params = completed(context, {n: v for n, v in saved.items() if n in shared})
        # The admin key stays out of `params`, where `runner config` finds a key to print.
        is_client = {"url", "key", "home"} <= own
        values = completed(context, _connection(context, saved) if is_client else {})
        return callback(**{name: values[name] for name in flags if name in own})

    command.callback = run
    return command


def _read(context: click.Context) -> Flags:
    try:
        return SettingsFile(context.find_root(), context.params).read()
    except StartupError as error:
        if context.get_parameter_source("url") in (None, ParameterSource.DEFAULT):
            raise
        log.warning("%s", error)  # a server that is named can be reached without the file
        return {}


def _connection(context: click.Context, saved: Flags) -> Flags:
    """--url and --key for the coordinator that the file describes."""
    # Slow imports, which such a command has already made.
    from coordinator.security.access import inside_host
    from runner.cli.client import parse_url

    values: Flags = {}
    flags = completed(context.find_root(), saved)
    if saved.keys() & {"host", "port", "tls_cert"} and not flags["join"]:
        inside = inside_host(Settings(flags["home"], flags["host"]))
        host = (flags["tls_cert"] and flags["advertise"]) or inside  # the certificate's name
        scheme = "https" if flags["tls_cert"] else "http"
        values["url"] = f"{scheme}://{join_address(host, flags['port'])}"
    named = context.get_parameter_source("url") is not ParameterSource.DEFAULT
    is_own = not named or is_loopback(parse_url(context.params["url"], "/v1").host)
    return values | ({"key": flags["admin_key"]} if "admin_key" in saved and is_own else {})

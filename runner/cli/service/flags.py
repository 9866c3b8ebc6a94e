"""Turns the flags of `runner service install` into the command and environment of a service."""

import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from coordinator.options import coordinator_options
from runner.cli.options import node_options
from runner.cli.service.manager import ServiceDefinition
from runner.errors import RunnerError
from runner.models.catalog import Catalog
from runner.models.source import split_quant
from runner.models.spec import parse_spec

# These go in the environment, since other users can read a command line. A URL may hold a password.
_SECRETS = ("join_token", "api_keys", "admin_key", "redis", "searxng")
# A service inherits nothing from the shell, and without these it may miss the weights or the GPU.
_INHERITED = re.compile(
    r"(HF|GGML|MLX)_[A-Z0-9_]+|CUDA_VISIBLE_DEVICES|LD_LIBRARY_PATH|XDG_CACHE_HOME"
    r"|SSL_CERT_(FILE|DIR)|(?i:(https?|all|no)_proxy)"
)
_UNWRITABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff\ufffe\uffff]")
_LONGEST_STOP = 24 * 3600
_EXIT_SECONDS = 15

Callback = Callable[[click.Context, click.Parameter, Any], Any]


def _options_of(declare: Callable[[Any], Any]) -> list[click.Parameter]:
    return click.command("options")(declare(lambda: None)).params


class ServiceFlags:
    """`runner`'s own options, which here also record each value as it was given."""

    def __init__(self) -> None:
        self._node = [option for option in _options_of(node_options) if option.name != "ask"]
        self._coordinator = _options_of(coordinator_options)
        self.options = [*self._node, *self._coordinator]
        for option in self.options:
            option.callback = _recording(option.callback)

    def refuse_node_flags(self, context: click.Context) -> None:
        for option in self._node:
            if context.get_parameter_source(str(option.name)) is ParameterSource.COMMANDLINE:
                raise click.UsageError(f"{option.opts[0]} is for a node: leave out --coordinator")

    def definition(self, context: click.Context, engines: Sequence[str]) -> ServiceDefinition:
        """A node's service, or without engines a coordinator's."""
        command = [_program("runner" if engines else "coordinator")]
        environment = {n: v for n, v in sorted(os.environ.items()) if _INHERITED.fullmatch(n)}
        for option in self.options if engines else self._coordinator:
            name = str(option.name)
            if context.get_parameter_source(name) is ParameterSource.DEFAULT:
                continue
            given = context.meta[f"given.{name}"]
            values = list(given) if option.multiple else [given]
            if name == "models" and engines:
                catalog = Catalog.load(context.params["cards"])
                values = [_absolute_model(text, catalog, engines) for text in values]
            if name in _SECRETS:
                environment[str(option.envvar)] = " ".join(values)
            else:
                command += _arguments(option, values)
        _check_writable(command, environment)
        # A node drains, and then the coordinator that it hosts.
        draining = min(2 * context.params["drain_timeout"], _LONGEST_STOP)
        return ServiceDefinition(command, environment, math.ceil(draining) + _EXIT_SECONDS)


def _recording(convert: Callback | None) -> Callback:
    def record(context: click.Context, option: click.Parameter, value: Any) -> Any:
        context.meta[f"given.{option.name}"] = value
        return convert(context, option, value) if convert else value

    return record


def _program(name: str) -> str:
    """The command that was installed beside this one. Links stay, so that they can be upgraded."""
    path = Path(os.path.abspath(sys.argv[0])).with_name(name)
    if not os.access(path, os.X_OK):
        raise RunnerError(f"there is no {path} for the service to run: install Tutti again")
    return str(path)


def _arguments(option: click.Parameter, values: list[Any]) -> Iterator[str]:
    for value in values:
        if isinstance(value, bool):
            yield from option.opts[:1] if value else option.secondary_opts[:1]
        elif isinstance(value, Path):
            yield f"{option.opts[0]}={os.path.abspath(value.expanduser())}"
        else:
            yield f"{option.opts[0]}={value}"


def _absolute_model(text: str, catalog: Catalog, engines: Sequence[str]) -> str:
    """The same model from any working directory."""
    source = parse_spec(text, catalog, *engines, offline=True).source
    named = "=" in text and not os.path.exists(text)
    name, equals, wanted = text.strip().partition("=") if named else ("", "", text.strip())
    if source.is_repo or catalog.named(wanted) or catalog.named(split_quant(wanted)[0]):
        return text
    return f"{name}{equals}{source}"


def _check_writable(command: list[str], environment: dict[str, str]) -> None:
    flags = [(argument.partition("=")[0], argument) for argument in command]
    for name, text in [*flags, *environment.items()]:
        if _UNWRITABLE.search(text):
            raise RunnerError(
                f"{name} holds a control character or is not UTF-8, which a service file cannot "
                "carry: rename or retype it"
            )

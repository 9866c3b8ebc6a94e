"""Turns the flags of `runner service install` into the command and environment of a service."""

import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from coordinator.options import coordinator_options
from coordinator.settings_file import SettingsFile
from runner.cli.options import node_options
from runner.cli.service.manager import ServiceDefinition
from runner.engines.interface import MTP
from runner.errors import RunnerError
from runner.models.card import OFF
from runner.models.catalog import Catalog
from runner.models.source import split_quant
from runner.models.spec import parse_spec, with_drafts

# These go in the environment, since other users can read a command line. A URL may hold a password.
SECRETS = ("join_token", "api_keys", "admin_key", "redis", "searxng")
# A service inherits nothing from the shell, and without these it may miss the weights or the GPU.
INHERITED = re.compile(
    r"(HF|GGML|MLX)_[A-Z0-9_]+|CUDA_VISIBLE_DEVICES|LD_LIBRARY_PATH|XDG_CACHE_HOME"
    r"|OLLAMA_MODELS|LMSTUDIO_HOME|SSL_CERT_(FILE|DIR)|(?i:(https?|all|no)_proxy)"
)
_FOLDERS = ("HF_HOME", "HF_HUB_CACHE", "OLLAMA_MODELS", "LMSTUDIO_HOME")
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

    def definition(
        self, context: click.Context, engines: Sequence[str], variables: Mapping[str, str]
    ) -> ServiceDefinition:
        """A node's service, or without engines a coordinator's."""
        command = [_program("runner" if engines else "coordinator")]
        environment = dict(variables)
        with _folders_of(variables):
            sources = _absolute_sources(context.params, engines) if engines else {}
        for option in self.options if engines else self._coordinator:
            name = str(option.name)
            if context.get_parameter_source(name) is ParameterSource.DEFAULT:
                continue
            given = context.meta[f"given.{name}"]
            values = sources.get(name) or (list(given) if option.multiple else [given])
            if name in SECRETS:
                if not all(map(str.strip, values)):
                    flag = option.opts[0]
                    raise RunnerError(f"{flag} is empty: to remove it, write --unset {flag[2:]}")
                environment[str(option.envvar)] = " ".join(values)
            else:
                command += _arguments(option, values)
        _check_writable(command, environment)
        # A node drains, and then the coordinator that it hosts.
        draining = min(2 * context.params["drain_timeout"], _LONGEST_STOP)
        return ServiceDefinition(command, environment, math.ceil(draining) + _EXIT_SECONDS)


def shell_variables() -> dict[str, str]:
    """An empty one counts as unset, but for the one that hides every GPU that way."""
    return {
        name: os.path.abspath(os.path.expanduser(text.strip("\"' "))) if name in _FOLDERS else text
        for name, text in sorted(os.environ.items())
        if INHERITED.fullmatch(name) and (text or name == "CUDA_VISIBLE_DEVICES")
    }


def settings_file_of(place: Mapping[str, Any], alone: bool) -> SettingsFile:
    """As the service's own program will read it."""
    options = _options_of(coordinator_options) + ([] if alone else _options_of(node_options))
    return SettingsFile(click.Context(click.Command("service", params=options)), place)


@contextmanager
def _folders_of(variables: Mapping[str, str]) -> Iterator[None]:
    """Models are looked for where the service will look, which this shell may not know."""
    added = {n: variables[n] for n in _FOLDERS if n in variables and n not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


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


def _absolute_sources(flags: Mapping[str, Any], engines: Sequence[str]) -> dict[str, list[str]]:
    """Also checks the models and drafts that the settings file names."""
    catalog = Catalog.load(flags["cards"])
    if specs := [parse_spec(text, catalog, *engines, offline=True) for text in flags["models"]]:
        with_drafts(specs, flags["drafts"], catalog)
    return {
        name: [_absolute_source(text, catalog, engines) for text in flags[name]]
        for name in ("models", "drafts")
    }


def _absolute_source(text: str, catalog: Catalog, engines: Sequence[str]) -> str:
    """The same model from any working directory."""
    named = "=" in text and not os.path.exists(text)
    name, equals, wanted = text.strip().partition("=") if named else ("", "", text.strip())
    if wanted.strip().lower() in (MTP, OFF):
        return text
    spec = parse_spec(text, catalog, *engines, offline=True)
    is_card = catalog.named(wanted) or catalog.named(split_quant(wanted)[0])
    # Ollama's file for a name changes with each pull.
    return (
        text if spec.source.is_repo or spec.program or is_card else f"{name}{equals}{spec.source}"
    )


def _check_writable(command: list[str], environment: dict[str, str]) -> None:
    flags = [(argument.partition("=")[0], argument) for argument in command]
    for name, text in [*flags, *environment.items()]:
        if _UNWRITABLE.search(text):
            raise RunnerError(
                f"{name} holds a control character or is not UTF-8, which a service file cannot "
                "carry: rename or retype it"
            )

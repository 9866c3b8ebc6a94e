"""`runner service install`, `status`, `show` and `uninstall`."""

import re
import shlex
import sys
from functools import partial
from pathlib import Path
from typing import Any

import click

from coordinator.flags import option
from coordinator.lifecycle import print_lines
from coordinator.options import settings_from
from coordinator.security.access import Access
from coordinator.store.files import write_atomically
from runner.cli.options import engines_from
from runner.cli.service.flags import Callback, ServiceFlags, settings_file_of, shell_variables
from runner.cli.service.installed import Installed
from runner.cli.service.kept import Kept
from runner.cli.service.launchd import Launchd
from runner.cli.service.manager import Manager, output_of
from runner.cli.service.systemd import Systemd
from runner.errors import RunnerError
from tutti_proto.joining import is_loopback, split_address

_FLAGS = ServiceFlags()
_option = partial(option, prefix="TUTTI_SERVICE_")


def _label(_: click.Context, __: click.Parameter, text: str | None) -> str:
    if text is not None and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", text):
        raise click.BadParameter("use up to 64 letters, digits, dashes and underscores")
    return f"tutti-{text}" if text else "tutti"


_label_option = partial(
    _option, "--label", "service", help="Tells several services on one machine apart."
)


def _keeping(convert: Callback) -> Callback:
    """Once --label and --unset are both read, what is kept becomes the other flags' defaults."""

    def keep(context: click.Context, option: click.Parameter, given: Any) -> Any:
        read = context.meta.setdefault("early", {})
        read[option.name] = convert(context, option, given)
        if len(read) == 2:
            manager, unset = _manager(read["service"]), read["unset"]
            kept = context.meta["kept"] = Kept(manager, _FLAGS.options, unset)
            context.default_map = kept.defaults()
        return read[option.name]

    return keep


@click.group()
def service() -> None:
    """Keep Tutti running, as a launchd agent on a Mac or a systemd unit on Linux."""


@service.command(params=[*_FLAGS.options])
@_option("--now", is_flag=True, help="Also start the service, or restart it.")
@_option("--coordinator", "alone", is_flag=True, help="Run a coordinator without a node.")
@_option(
    "--unset",
    multiple=True,
    metavar="NAME",
    is_eager=True,
    callback=_keeping(lambda _, __, names: names),
    help="Do not keep this from the earlier service: api-key, HF_TOKEN and so on, or `all`.",
)
@_label_option(callback=_keeping(_label), is_eager=True)
@click.pass_context
def install(context: click.Context, /, service: str, now: bool, alone: bool, **flags: Any) -> None:
    """Write a service that runs `runner` with these flags.

    It replaces an earlier one, but keeps its keys and other secrets, its variables, --home and
    --settings.
    """
    kept: Kept = context.meta["kept"]
    kept.refuse_given(context)
    if alone:
        _FLAGS.refuse_node_flags(context)
        settings_file_of(flags, alone).read()
    engines = () if alone else _checked_engines(flags)
    definition = _FLAGS.definition(context, engines, kept.variables(shell_variables()))
    lines = _keys(flags) if alone or not flags["join"] else []
    manager = _manager(service)
    try:
        manager.prepare()
        for path, content in manager.render(definition).items():
            write_atomically(path, content)
    except OSError as error:
        raise RunnerError(f"cannot write {manager.files[0]}: {error.strerror}") from None
    installed = Installed(definition, _FLAGS.options)
    lines += [("Wrote", str(path)) for path in manager.files]
    lines += [("Runs", shlex.join(definition.command))]
    lines += [("With", ", ".join(definition.environment))] if definition.environment else []
    print_lines([*lines, *kept.changes(installed), *installed.file_lines(values=False)])
    starting = manager.start_commands()
    if now:
        for command in starting:
            if failure := _failure_of(command):
                raise RunnerError(f"the service is written, but {failure}")
    start = " && ".join(map(shlex.join, starting))
    print_lines([("Started", service) if now else ("Start", start), *_command_lines(manager)])


@service.command()
@_label_option(callback=_label)
def status(service: str) -> None:
    """Say whether the service runs, and show its settings."""
    manager = _existing(service)
    try:
        state = manager.state()
    except RunnerError as error:
        state = f"unknown, since {error}"
    print_lines([("Service", service), ("State", state)])
    print_lines([*_setting_lines(manager), *_command_lines(manager)])


@service.command()
@_label_option(callback=_label)
def show(service: str) -> None:
    """Show the service's flags, variables and settings file, with secrets hidden."""
    print_lines(_setting_lines(_existing(service)))


@service.command()
@_label_option(callback=_label)
def uninstall(service: str) -> None:
    """Drain and stop the service, and remove it. What is in --home stays, and so do weights."""
    manager = _existing(service)
    if failure := _failure_of(manager.stop_command()):
        click.echo(f"Warning: if the service is running, it runs on, since {failure}", err=True)
    for path in filter(Path.exists, manager.files):
        try:
            path.unlink()
        except OSError as error:
            raise RunnerError(f"cannot remove {path}: {error.strerror}") from None
        print_lines([("Removed", str(path))])


def _existing(service: str) -> Manager:
    manager = _manager(service)
    if not any(map(Path.exists, manager.files)):
        cure = "check --label, or run `runner service install`"
        raise RunnerError(f"{service} is not installed, as there is no {manager.files[0]}: {cure}")
    return manager


def _setting_lines(manager: Manager) -> list[tuple[str, str]]:
    installed = Installed.read(manager, _FLAGS.options)
    files = [("File", str(path)) for path in manager.files]
    return [*files, *installed.lines(), *installed.file_lines(values=True)]


def _command_lines(manager: Manager) -> list[tuple[str, str]]:
    commands = {"Reload": manager.reload_command(), "Logs": manager.log_command()}
    return [(label, shlex.join(command)) for label, command in commands.items()]


def _manager(service: str) -> Manager:
    return Launchd(service) if sys.platform == "darwin" else Systemd(service)


def _checked_engines(flags: dict[str, Any]) -> tuple[str, ...]:
    """Flags that cannot work are refused here, where someone is reading."""
    engines = engines_from(flags)
    remote = [address for address in flags["join"] if not is_loopback(split_address(address)[0])]
    if remote and not flags["join_token"]:
        raise RunnerError(f"joining {remote[0]} needs --join-token: `runner keys` there prints it")
    return engines


def _keys(flags: dict[str, Any]) -> list[tuple[str, str]]:
    """Made now, since the start that makes them prints them, and a service prints to its log."""
    access = Access.of(settings_from(flags))
    if not access.keys:
        return [("Keys", "none, so any program on this machine may use it")]
    if access.is_new or sys.stdout.isatty():
        return access.secret_lines(flags["grpc_port"])
    return [("Keys", "`runner keys` prints them")]


def _failure_of(command: list[str]) -> str:
    try:
        output_of(command)
    except RunnerError as error:
        return str(error)
    return ""

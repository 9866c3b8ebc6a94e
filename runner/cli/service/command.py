"""`runner service install` and `uninstall`."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import click

from coordinator.flags import option
from coordinator.lifecycle import print_lines
from coordinator.options import settings_from
from coordinator.security.access import Access
from runner.cli.options import engines_from
from runner.cli.service.flags import ServiceFlags
from runner.cli.service.launchd import Launchd
from runner.cli.service.manager import Manager
from runner.cli.service.systemd import Systemd
from runner.errors import RunnerError
from tutti_proto.ipc import child_environment
from tutti_proto.joining import is_loopback, split_address

_FLAGS = ServiceFlags()
_option = partial(option, prefix="TUTTI_SERVICE_")


def _label(_: click.Context, __: click.Parameter, text: str | None) -> str:
    if text is not None and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", text):
        raise click.BadParameter("use up to 64 letters, digits, dashes and underscores")
    return f"tutti-{text}" if text else "tutti"


_label_option = _option(
    "--label", "service", callback=_label, help="Tells several services on one machine apart."
)


@click.group()
def service() -> None:
    """Keep Tutti running, as a launchd agent on a Mac or a systemd unit on Linux."""


@service.command(params=[*_FLAGS.options])
@_option("--now", is_flag=True, help="Also start the service, or restart it.")
@_option("--coordinator", "alone", is_flag=True, help="Run a coordinator without a node.")
@_label_option
@click.pass_context
def install(context: click.Context, /, service: str, now: bool, alone: bool, **flags: Any) -> None:
    """Write a service that runs `runner` with these flags, replacing an earlier one."""
    if alone:
        _FLAGS.refuse_node_flags(context)
    definition = _FLAGS.definition(context, () if alone else _checked_engines(flags))
    lines = _keys(flags) if alone or not flags["join"] else []
    manager = _manager(service)
    try:
        manager.prepare()
        for path, content in manager.render(definition).items():
            _write_privately(path, content)
    except OSError as error:
        raise RunnerError(f"cannot write {manager.files[0]}: {error.strerror}") from None
    lines += [("Wrote", str(path)) for path in manager.files]
    lines += [("Runs", shlex.join(definition.command))]
    lines += [("With", ", ".join(definition.environment))] if definition.environment else []
    print_lines(lines)
    starting = manager.start_commands()
    if now:
        for command in starting:
            if failure := _failure_of(command):
                raise RunnerError(f"the service is written, but {failure}")
    start = " && ".join(map(shlex.join, starting))
    print_lines([("Started", service) if now else ("Start", start)])
    print_lines([("Logs", shlex.join(manager.log_command()))])


@service.command()
@_label_option
def uninstall(service: str) -> None:
    """Drain and stop the service, and remove it. Keys, responses and weights stay."""
    manager = _manager(service)
    if not (found := [path for path in manager.files if path.exists()]):
        raise RunnerError(f"there is no {manager.files[0]}: check --label")
    if failure := _failure_of(manager.stop_command()):
        click.echo(f"Warning: if the service is running, it runs on, since {failure}", err=True)
    for path in found:
        try:
            path.unlink()
        except OSError as error:
            raise RunnerError(f"cannot remove {path}: {error.strerror}") from None
        print_lines([("Removed", str(path))])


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
        return []
    if access.is_new or sys.stdout.isatty():
        return access.secret_lines(flags["grpc_port"])
    return [("Keys", "`runner keys` prints them")]


def _write_privately(path: Path, content: bytes) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        temporary = Path(folder, path.name)
        temporary.touch(0o600)
        temporary.write_bytes(content)
        os.replace(temporary, path)


def _failure_of(command: list[str]) -> str:
    try:
        environment = child_environment("XDG_.*|DBUS_.*|SYSTEMD_.*|USER|LOGNAME")
        done = subprocess.run(command, stderr=subprocess.PIPE, errors="replace", env=environment)
    except OSError as error:
        return f"{command[0]} cannot be run ({error.strerror})"
    reason = " ".join(done.stderr.split()) or f"status {done.returncode}"
    return f"`{shlex.join(command)}` failed ({reason})" if done.returncode else ""

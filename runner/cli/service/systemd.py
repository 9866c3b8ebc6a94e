"""A systemd unit for the current user."""

import os
import re
from pathlib import Path

from runner.cli.service.manager import ServiceDefinition

_UNIT = """\
# Written by `runner service install`, which replaces it each time.
[Unit]
Description=Tutti ({name})
StartLimitIntervalSec=0

[Service]
Type=exec
# The colon turns off the expansion of variables.
ExecStart=:{command}
EnvironmentFile={environment}
Restart=on-failure
RestartSec=5
# Wrong flags stay wrong.
RestartPreventExitStatus=2
# SIGTERM goes to the supervisor alone, which drains its workers.
KillMode=mixed
TimeoutStopSec={stop_seconds}
# The supervisor restarts a worker that ran out of memory.
OOMPolicy=continue

[Install]
WantedBy=default.target
"""


class Systemd:
    def __init__(self, name: str) -> None:
        config = Path(os.environ.get("XDG_CONFIG_HOME", ""))
        folder = (config if config.is_absolute() else Path.home() / ".config") / "systemd" / "user"
        self._name = name
        self._unit = folder / f"{name}.service"
        # Apart from the unit, whose Environment= lines `systemctl show` would print.
        self._environment = folder / f"{name}.env"

    @property
    def files(self) -> list[Path]:
        return [self._unit, self._environment]

    def render(self, definition: ServiceDefinition) -> dict[Path, bytes]:
        unit = _UNIT.format(
            name=self._name,
            command=" ".join(map(_word, _runnable(definition.command))),
            # It is read as a glob, and takes no quotes.
            environment=_escape(r"\*?[]", str(self._environment)).replace("%", "%%"),
            stop_seconds=definition.stop_seconds,
        )
        lines = [_assignment(name, value) for name, value in definition.environment.items()]
        return {self._environment: "".join(lines).encode(), self._unit: unit.encode()}

    def start_commands(self) -> list[list[str]]:
        return [
            ["systemctl", "--user", "daemon-reload"],
            ["systemctl", "--user", "enable", self._unit.name],
            ["systemctl", "--user", "restart", self._unit.name],
            ["loginctl", "enable-linger"],  # or it would run only while the user is logged in
        ]

    def stop_command(self) -> list[str]:
        return ["systemctl", "--user", "disable", "--now", self._unit.name]

    def log_command(self) -> list[str]:
        return ["journalctl", "--follow", "--user-unit", self._unit.name]

    def prepare(self) -> None:
        self._unit.parent.mkdir(parents=True, exist_ok=True)


def _runnable(command: list[str]) -> list[str]:
    """systemd refuses a program whose path holds a quote or a backslash, however it is written."""
    if re.search(r"""["'\\]""", command[0]):
        return ["/bin/sh", "-c", 'exec "$0" "$@"', *command]
    return command


def _word(text: str) -> str:
    return '"' + _escape('\\"', text).replace("%", "%%") + '"'


def _assignment(name: str, value: str) -> str:
    return name + '="' + _escape('\\"$`', value) + '"\n'


def _escape(specials: str, text: str) -> str:
    return "".join("\\" + letter if letter in specials else letter for letter in text)

"""A systemd unit for the current user."""

import os
import re
import shlex
from pathlib import Path

from runner.cli.service.manager import ServiceDefinition, output_of
from tutti_proto.toml_files import read_text

_UNIT = """\
# Written by `runner service install`, which replaces it each time.
[Unit]
Description=Tutti ({name})
StartLimitIntervalSec=0

[Service]
Type=exec
# The colon turns off the expansion of variables.
ExecStart=:{command}
ExecReload=/bin/sh -c "kill -HUP $MAINPID"
EnvironmentFile={environment}
Restart=on-failure
RestartSec=5
# A reload in the first moments ends the process, which systemd would take for a clean exit.
RestartForceExitStatus=SIGHUP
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
_THROUGH_SHELL = ["/bin/sh", "-c", 'exec "$0" "$@"']
_PROPERTIES = "ActiveState,SubState,MainPID,ExecMainStatus,NRestarts,UnitFileState"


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

    def read(self) -> ServiceDefinition:
        unit, variables = (read_text(path) if path.exists() else "" for path in self.files)
        starts = re.findall(r"(?m)^ExecStart *= *:?(.*)", unit.replace("\\\n", " "))
        command = shlex.split(starts[-1].replace("%%", "%")) if starts else []
        if command[: len(_THROUGH_SHELL)] == _THROUGH_SHELL:
            command = command[len(_THROUGH_SHELL) :]
        assignments = re.findall(r"(?m)^[ \t]*(\w+)[ \t]*=(.*)", variables)
        return ServiceDefinition(command, {name: _value(text) for name, text in assignments})

    def state(self) -> str:
        show = ["systemctl", "--user", "show", self._unit.name, f"--property={_PROPERTIES}"]
        facts = dict(re.findall(r"(?m)^(\w+)=(.+)$", output_of(show)))
        parts = [f"{facts.get('ActiveState', 'unknown')} ({facts.get('SubState', 'unknown')})"]
        counts = {
            "MainPID": "process",
            "ExecMainStatus": "last exit status",
            "NRestarts": "restarts",
        }
        parts += [f"{word} {facts[n]}" for n, word in counts.items() if facts.get(n, "0") != "0"]
        at_boot = facts.get("UnitFileState") == "enabled"
        return ", ".join([*parts, "enabled" if at_boot else "not enabled"])

    def start_commands(self) -> list[list[str]]:
        return [
            ["systemctl", "--user", "daemon-reload"],
            ["systemctl", "--user", "enable", self._unit.name],
            ["systemctl", "--user", "restart", self._unit.name],
            ["loginctl", "enable-linger"],  # or it would run only while the user is logged in
        ]

    def stop_command(self) -> list[str]:
        return ["systemctl", "--user", "disable", "--now", self._unit.name]

    def reload_command(self) -> list[str]:
        return ["systemctl", "--user", "reload", self._unit.name]

    def log_command(self) -> list[str]:
        return ["journalctl", "--follow", "--user-unit", self._unit.name]

    def prepare(self) -> None:
        self._unit.parent.mkdir(parents=True, exist_ok=True)


def _runnable(command: list[str]) -> list[str]:
    """systemd refuses a program whose path holds a quote or a backslash, however it is written."""
    if re.search(r"""["'\\]""", command[0]):
        return [*_THROUGH_SHELL, *command]
    return command


def _word(text: str) -> str:
    return '"' + _escape('\\"', text).replace("%", "%%") + '"'


def _assignment(name: str, value: str) -> str:
    return name + '="' + _escape('\\"$`', value) + '"\n'


def _value(text: str) -> str:
    """Undoes `_assignment`, and reads the other quoting that a person may have added."""
    text = text.strip()
    if quoted := re.fullmatch(r"'(.*)'", text):
        return quoted[1]
    if quoted := re.fullmatch(r'"(.*)"', text):
        return re.sub(r'\\([\\"$`])', r"\1", quoted[1])
    return re.sub(r"\\(.)", r"\1", text)


def _escape(specials: str, text: str) -> str:
    return "".join("\\" + letter if letter in specials else letter for letter in text)

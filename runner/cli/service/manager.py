"""What a service runs, and what a service manager must do for it."""

import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from runner.errors import RunnerError
from tutti_proto.ipc import child_environment


@dataclass(frozen=True)
class ServiceDefinition:
    command: list[str]
    environment: dict[str, str]  # may hold secrets
    stop_seconds: int = 0  # from SIGTERM to SIGKILL


class Manager(Protocol):
    """One named service of the current user."""

    @property
    def files(self) -> list[Path]: ...

    def render(self, definition: ServiceDefinition) -> dict[Path, bytes]:
        """The content of each of `files`."""

    def read(self) -> ServiceDefinition:
        """The command and environment in those `files` that exist. Raises OSError or ValueError."""

    def state(self) -> str:
        """Whether it runs, in a few words. Raises RunnerError."""

    def start_commands(self) -> list[list[str]]: ...

    def stop_command(self) -> list[str]:
        """Returns once the service has drained."""

    def reload_command(self) -> list[str]: ...

    def log_command(self) -> list[str]: ...

    def prepare(self) -> None:
        """Make what the manager needs and will not make itself."""


class CommandFailed(RunnerError):
    """It ran, and its status was not 0."""


def output_of(command: list[str]) -> str:
    """Runs a service manager's command. Raises RunnerError."""
    environment = child_environment("XDG_.*|DBUS_.*|SYSTEMD_.*|USER|LOGNAME")
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", env=environment)
    except OSError as error:
        raise RunnerError(f"{command[0]} cannot be run ({error.strerror})") from None
    if done.returncode:
        reason = " ".join(done.stderr.split()) or f"status {done.returncode}"
        raise CommandFailed(f"`{shlex.join(command)}` failed ({reason})")
    return done.stdout

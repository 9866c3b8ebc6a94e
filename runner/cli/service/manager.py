"""What a service runs, and what a service manager must do for it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol


@dataclass(frozen=True)
class ServiceDefinition:
    command: list[str]
    environment: dict[str, str]  # may hold secrets
    stop_seconds: int  # from SIGTERM to SIGKILL


class Manager(Protocol):
    """One named service of the current user."""

    @property
    def files(self) -> list[Path]: ...

    def render(self, definition: ServiceDefinition) -> dict[Path, bytes]:
        """The content of each of `files`."""

    def start_commands(self) -> list[list[str]]: ...

    def stop_command(self) -> list[str]:
        """Returns once the service has drained."""

    def log_command(self) -> list[str]: ...

    def prepare(self) -> None:
        """Make what the manager needs and will not make itself."""

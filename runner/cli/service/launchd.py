"""A launchd agent for the current user."""

import os
import plistlib
import re
from pathlib import Path
from xml.parsers.expat import ExpatError

from runner.cli.service.manager import CommandFailed, ServiceDefinition, output_of

# `bootout` can return while the agent is still draining, and fails if it is not loaded.
_UNLOAD = (
    'launchctl bootout "$0" 2>/dev/null; '
    'while launchctl print "$0" >/dev/null 2>&1; do sleep 1; done'
)


class Launchd:
    def __init__(self, name: str) -> None:
        library = Path.home() / "Library"
        self._label = f"local.{name}"
        self._domain = f"gui/{os.getuid()}"
        self._target = f"{self._domain}/{self._label}"
        self._agent = library / "LaunchAgents" / f"{self._label}.plist"
        self._log = library / "Logs" / f"{name}.log"

    @property
    def files(self) -> list[Path]:
        return [self._agent]

    def render(self, definition: ServiceDefinition) -> dict[Path, bytes]:
        agent = {
            "Label": self._label,
            "ProgramArguments": definition.command,
            "EnvironmentVariables": definition.environment,
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ExitTimeOut": definition.stop_seconds,
            # Any other type has its CPU and disk throttled.
            "ProcessType": "Interactive",
            "StandardOutPath": str(self._log),
            "StandardErrorPath": str(self._log),
        }
        return {self._agent: plistlib.dumps(agent)}

    def read(self) -> ServiceDefinition:
        try:
            agent = plistlib.loads(self._agent.read_bytes())
            variables = agent.get("EnvironmentVariables", {})
            environment = {name: str(value) for name, value in variables.items()}
            return ServiceDefinition(list(map(str, agent["ProgramArguments"])), environment)
        except (ExpatError, KeyError, AttributeError, TypeError) as error:
            raise ValueError(f"not an agent's property list: {error}") from None

    def state(self) -> str:
        try:
            printed = output_of(["launchctl", "print", self._target])
        except CommandFailed:
            return "not loaded"
        # Nested sections, which are indented further, have a `state` too.
        facts = dict(re.findall(r"(?m)^\t(\w[\w ]*) = (.*)$", printed))
        state = facts.get("state", "loaded")
        if "pid" in facts:
            return f"{state}, process {facts['pid']}"
        return f"{state}, last exit code {facts.get('last exit code', 'unknown')}"

    def start_commands(self) -> list[list[str]]:
        # launchd keeps an agent's old flags until it is unloaded, and refuses to load it twice.
        return [self.stop_command(), ["launchctl", "bootstrap", self._domain, str(self._agent)]]

    def stop_command(self) -> list[str]:
        return ["sh", "-c", _UNLOAD, self._target]

    def reload_command(self) -> list[str]:
        return ["launchctl", "kill", "SIGHUP", self._target]

    def log_command(self) -> list[str]:
        return ["tail", "-f", str(self._log)]

    def prepare(self) -> None:
        for path in (self._agent, self._log):
            path.parent.mkdir(parents=True, exist_ok=True)

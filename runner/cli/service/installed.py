"""The settings of a service that is installed, and how they are shown without their secrets."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from coordinator.errors import StartupError
from runner.cli.service.flags import INHERITED, SECRETS, settings_file_of
from runner.cli.service.manager import Manager, ServiceDefinition
from runner.errors import RunnerError

_HIDDEN = "(hidden)"


class Installed:
    """`values` is by flag or variable. A flag's own variable counts as the flag."""

    def __init__(self, definition: ServiceDefinition, options: Sequence[click.Parameter]) -> None:
        self.program, *arguments = definition.command or [""]
        self.options = {option.opts[0]: option for option in options}
        self.values: dict[str, list[str]] = {}
        flag = "--"
        for argument in arguments:
            if argument.startswith("--"):
                flag, equals, value = argument.partition("=")
                self.values.setdefault(flag, []).extend([value] if equals else [])
            else:
                self.values.setdefault(flag, []).append(argument)
        flags = {option.envvar: flag for flag, option in self.options.items()}
        for variable, text in definition.environment.items():
            if variable not in flags:
                self.values[variable] = [text]
            elif text:
                is_list = self.options[flags[variable]].multiple
                self.values.setdefault(flags[variable], text.split() if is_list else [text])

    @classmethod
    def read(cls, manager: Manager, options: Sequence[click.Parameter]) -> "Installed":
        try:
            return cls(manager.read(), options)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            files = " and ".join(map(str, manager.files))
            cure = "mend that, or start afresh with `runner service install --unset all`"
            raise RunnerError(f"cannot read {files} ({reason}): {cure}") from None

    def shown(self, name: str) -> str:
        values = self.values[name]
        return " ".join(
            [name, *(_HIDDEN if self._hides(name, v) else shlex.quote(v) for v in values)]
        )

    def lines(self) -> list[tuple[str, str]]:
        lines = [("Flag" if n.startswith("--") else "Variable", self.shown(n)) for n in self.values]
        return [("Runs", self.program), *lines]

    def file_lines(self, values: bool) -> list[tuple[str, str]]:
        """The settings file, with the keys that a flag overrides or, if `values`, all."""
        home, named = (self.values.get(flag) for flag in ("--home", "--settings"))
        place = {
            "home": Path(home[-1] if home else "~/.tutti").expanduser(),
            "settings_file": Path(named[-1]).expanduser() if named else None,
        }
        file = settings_file_of(place, alone=Path(self.program).name == "coordinator")
        try:
            saved = file.read()
        except StartupError as error:
            return [("Settings", str(error))]
        lines = [("Settings", f"{file.path}{'' if file.path.exists() else ', if you write it'}")]
        for name, value in saved.items():
            option = file.options[name]
            line = f"{file.key_of(name)} = {_HIDDEN if name in SECRETS else _written(value)}"
            if flag := next(
                (f for f in option.opts + option.secondary_opts if f in self.values), ""
            ):
                lines.append(("", f"{line}, but the service's {flag} wins"))
            elif values:
                lines.append(("", line))
        return lines

    def _hides(self, name: str, value: str) -> bool:
        """What we do not know may be a secret, and so may a proxy's URL."""
        if option := self.options.get(name):
            return option.name in SECRETS
        is_secret = re.search("TOKEN|KEY|SECRET|PASSWORD", name) or "@" in value
        return bool(is_secret) or not INHERITED.fullmatch(name)


def _written(value: Any) -> str:
    if not isinstance(value, tuple):
        return str(value).lower() if value is None or isinstance(value, bool) else str(value)
    return ", ".join("=".join(each) if isinstance(each, tuple) else str(each) for each in value)

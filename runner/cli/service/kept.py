"""What `runner service install` carries over from the service that it replaces."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import click
from click.core import ParameterSource

from runner.cli.service.flags import INHERITED, SECRETS
from runner.cli.service.installed import Installed
from runner.cli.service.manager import Manager, ServiceDefinition
from runner.errors import RunnerError
from tutti_proto.toml_files import nearest

# Keys are also stored in the home folder and the settings file.
_KEPT_OPTIONS = (*SECRETS, "home", "settings_file")
_ALL = "all"


class Kept:
    def __init__(
        self, manager: Manager, options: Sequence[click.Parameter], unset: Sequence[str]
    ) -> None:
        words = [word.strip() for text in unset for word in text.split(",")]
        afresh = _ALL in map(_plain, words)
        self._old = Installed(ServiceDefinition([], {}), options)
        self._replaces = any(map(Path.exists, manager.files))
        try:
            self._old = Installed.read(manager, options) if self._replaces else self._old
        except RunnerError:
            if not afresh:
                raise
        self._options = {o.opts[0]: o for o in options if o.name in _KEPT_OPTIONS}
        names = [*self._options, *(name for name in self._old.values if not name.startswith("--"))]
        self._unset = {_name_for(word, names) for word in words if _plain(word) != _ALL}
        self._values = {
            name: values
            for name, values in self._old.values.items()
            if values and name in names and name not in self._unset and not afresh
        }

    def defaults(self) -> dict[str, Callable[[], object]]:
        """For click's `default_map`. As functions, so that --help does not print them."""
        return {
            str(option.name): _returning(values if option.multiple else values[-1])
            for flag, option in self._options.items()
            if (values := self._values.get(flag))
        }

    def refuse_given(self, context: click.Context) -> None:
        for flag in self._unset & self._options.keys():
            option = self._options[flag]
            if context.get_parameter_source(str(option.name)) is not ParameterSource.DEFAULT:
                raise click.UsageError(f"{flag} or {option.envvar} is set: leave out it or --unset")

    def variables(self, shell: Mapping[str, str]) -> dict[str, str]:
        kept = {
            name: values[0] for name, values in self._values.items() if name not in self._options
        }
        return kept | {name: text for name, text in shell.items() if name not in self._unset}

    def changes(self, new: Installed) -> Iterator[tuple[str, str]]:
        if not self._replaces:
            return
        old = self._old
        if same := [name for name in self._values if new.values.get(name) == old.values[name]]:
            yield "Kept", f"{', '.join(same)}. `--unset {same[0].lstrip('-')}` would remove one"
        if old.program and old.program != new.program:
            yield "Changed", f"{new.program}, from {old.program}"
        for name in old.values | new.values:
            if name not in new.values:
                yield "Removed", old.shown(name)
            elif name not in old.values:
                yield "Added", new.shown(name)
            elif old.values[name] != new.values[name]:
                yield "Changed", f"{new.shown(name)}, from {old.shown(name)}"


def _returning(value: object) -> Callable[[], object]:
    return lambda: value


def _plain(name: str) -> str:
    return name.lower().replace("_", "-").removeprefix("tutti-").lstrip("-")


def _name_for(word: str, names: Sequence[str]) -> str:
    if word in names or INHERITED.fullmatch(word):
        return word
    if name := next((name for name in names if _plain(name) == _plain(word)), None):
        return name
    meant = nearest(word, [_ALL, *(name.lstrip("-") for name in names)])
    raise click.UsageError(f"--unset: nothing called {word!r} is kept; the nearest is {meant}")

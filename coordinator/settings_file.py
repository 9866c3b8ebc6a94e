"""The settings file. Its keys are a command's options, which also check and convert its values."""

import logging
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from coordinator.errors import StartupError
from tutti_proto.toml_files import BadFile, read_toml, unknown_key

log = logging.getLogger(__name__)

FILE_NAME = "settings.toml"  # in --home
VERSION = 1
# The options that a reload applies, by their Python names.
COORDINATOR_LIVE = ("aliases", "api_keys", "admin_key", "trusted_subnets")
NODE_LIVE = ("models", "drafts", "cards")

_NODE_TABLE = "node"  # what `coordinator` skips, so that it can share a file with `runner`
_KEYS = ("api_keys", "admin_key", "join_token")
_URLS = ("redis", "searxng")

Flags = dict[str, Any]  # by the options' Python names


class SettingsFile:
    """`context` is that of `runner` or `coordinator`. `place` has `home` and `settings_file`."""

    def __init__(self, context: click.Context, place: Mapping[str, Any] | None = None) -> None:
        place = place or context.params
        self._context = context
        self._required = place["settings_file"] is not None
        self.path: Path = (place["settings_file"] or place["home"] / FILE_NAME).absolute()
        self.options = {
            str(option.name): option
            for option in context.command.params
            if isinstance(option, click.Option) and option.envvar and option.name != "settings_file"
        }

    def key_of(self, name: str) -> str:
        return self.options[name].opts[0].removeprefix("--").replace("-", "_")

    def read(self) -> Flags:
        """What the file states. Raises StartupError."""
        # A file that goes missing must not take its keys with it on a reload.
        self._required = self._required or os.path.lexists(self.path)
        if not self._required:
            return {}
        try:
            saved: Flags = {}
            for name, value in self._entries(read_toml(self.path, "settings file", VERSION)):
                if name in saved:
                    raise BadFile(f"`{self.key_of(name)}` is set twice: keep one")
                saved[name] = self._converted(name, value)
        except BadFile as error:
            raise StartupError(f"{self.path}: {error}") from None
        return saved

    def warn_if_exposed(self, saved: Flags) -> None:
        passwords = ("@" in saved.get(name, "") for name in _URLS)
        with suppress(OSError):
            if any([*map(saved.get, _KEYS), *passwords]) and self.path.stat().st_mode & 0o044:
                log.warning("%s holds keys, and other users can read it: chmod 600 it", self.path)

    def _entries(self, table: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        is_node = "join" in self.options
        keys = {self.key_of(name): name for name in self.options}
        for key, value in table.items():
            spelt = key.strip().lstrip("-").replace("-", "_").lower()
            if spelt == _NODE_TABLE and isinstance(value, dict):
                yield from self._entries(value) if is_node else ()
            elif (name := keys.get(spelt, spelt)) in self.options:
                yield name, value
            else:
                inner = f".{next(iter(value))}" if value and isinstance(value, dict) else ""
                hint = "" if is_node else f" (a node's keys go under [{_NODE_TABLE}])"
                raise BadFile(f"{unknown_key(key + inner, keys)}{hint}")

    def _converted(self, name: str, value: Any) -> Any:
        option = self.options[name]
        try:
            texts = [_text(option, item, self.path.parent) for item in _items(option, value)]
            return option.process_value(
                self._context, texts if option.multiple else ",".join(texts)
            )
        except click.BadParameter as error:
            reason = error.message.rstrip(".")
            raise BadFile(f"bad value for `{self.key_of(name)}`: {reason}") from None


class RunningSettings:
    """A server's flags as they are in force, and their file."""

    def __init__(self, context: click.Context) -> None:
        self._context = context
        self.file = SettingsFile(context)
        self._saved = self.file.read()
        self.flags = completed(context, self._saved)

    def log_start(self) -> None:
        """For once the log is set up, which takes the flags."""
        if self._saved:
            log.info("read the settings", extra={"fields": {"file": self.file.path}})
        self.file.warn_if_exposed(self._saved)

    def read(self) -> tuple[Flags, list[str]]:
        """The flags as a start would find them now, and the file's keys that are overridden."""
        saved = self.file.read()
        self.file.warn_if_exposed(saved)
        flags = completed(self._context, saved)
        return flags, [self.file.key_of(name) for name in saved if saved[name] != flags[name]]

    def changed(self, flags: Flags, but: Collection[str] = ()) -> list[str]:
        names = (name for name in self.file.options if name not in but)
        return [self.file.key_of(name) for name in names if flags[name] != self.flags[name]]

    def needs_restart(self, flags: Flags) -> list[str]:
        return self.changed(flags, but=COORDINATOR_LIVE + NODE_LIVE)


def completed(context: click.Context, saved: Flags) -> Flags:
    """A command's flags, with the file's value for each that no flag or variable sets."""
    return context.params | {
        name: value
        for name, value in saved.items()
        if context.get_parameter_source(name) is ParameterSource.DEFAULT
    }


def _items(option: click.Option, value: Any) -> list[Any]:
    """An option's metavar says whether it takes NAME=VALUE pairs, or a list with commas."""
    shape = option.metavar or ""
    if isinstance(value, dict) and "=" in shape:
        if not all(isinstance(each, str) for each in value.values()):
            raise click.BadParameter('write "NAME" = "VALUE" on each line, with the quotes')
        return [f"{name}={each}" for name, each in value.items()]
    return value if isinstance(value, list) and (option.multiple or "," in shape) else [value]


def _text(option: click.Option, value: Any, folder: Path) -> str:
    """The value as it would be typed after the flag, with a relative path starting at `folder`."""
    if isinstance(value, bool) and not option.is_bool_flag:
        choices = getattr(option.type, "choices", ())
        if "on" not in choices:
            raise click.BadParameter(f"it is no switch: give it a value as for {option.opts[0]}")
        value = "on" if value else "off"
    if not isinstance(value, str | int | float) or value != value:
        raise click.BadParameter("expected a string or a number")
    if not (text := str(value).strip()) or "\0" in text:
        raise click.BadParameter("it is empty or unprintable: fill it in, or leave the key out")
    if isinstance(option.type, click.Path):
        return str(folder / os.path.expanduser(text))
    if isinstance(option.type, click.Choice):
        return text.lower()
    return _source(text, folder) if (option.metavar or "").endswith("SOURCE") else text


def _source(text: str, folder: Path) -> str:
    """A bare word stays a card's name, and OWNER/NAME a repo unless there is such a folder."""
    name, equals, source = text.partition("=") if "=" in text else ("", "", text)
    source = source.strip()
    place = source.partition(":")[0]
    is_path = place.startswith(".") or place.lower().endswith(".gguf")
    if is_path or ("/" in place and os.path.exists(folder / place)):
        source = os.path.normpath(folder / os.path.expanduser(source))
    return f"{name.strip()}{equals}{source}"

"""Command-line options, each of which can also be set by its TUTTI_* variable."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])


def option(
    flag: str, *names: str, prefix: str = "TUTTI_", **settings: Any
) -> Callable[[Command], Command]:
    variable = prefix + flag.split("/")[0].removeprefix("--").replace("-", "_").upper()
    settings.setdefault("show_default", True)
    return click.option(flag, *names, envvar=variable, show_envvar=True, **settings)

"""The `runner` command."""

from contextlib import closing
from functools import partial
from importlib import import_module
from typing import Any

import click

from coordinator.errors import StartupError
from coordinator.logs import configure_logs, printable
from coordinator.options import coordinator_options
from coordinator.settings_file import RunningSettings
from runner.cli.options import engines_from, node_options
from runner.cli.saved_settings import with_settings
from runner.cli.suggestions import command_hint, flag_hint
from runner.errors import RunnerError
from runner.node.launcher import WorkerLauncher

# Each subcommand's module in this package, imported when it is wanted.
_COMMANDS = {
    "chat": "chat",
    "models": "catalog",
    "pull": "catalog",
    "show": "catalog",
    "load": "manage",
    "unload": "manage",
    "rm": "remove",
    "status": "status",
    "reload": "reload",
    "drain": "drain",
    "doctor": "doctor",
    "config": "config",
    "keys": "keys",
    "usage": "usage",
    "cache": "cache",
    "shard": "shard",
    "service": "service.command",
    "bench": "bench.command",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = import_module(f"runner.cli.{_COMMANDS[cmd_name]}")
        return with_settings(getattr(module, cmd_name), self)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, list(args))
        except click.NoSuchOption:
            if hint := flag_hint(args):
                ctx.fail(hint)
            raise

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _COMMANDS and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}: {command_hint(args[0], _COMMANDS)}")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (RunnerError, StartupError) as error:
            raise click.ClickException(printable(str(error))) from None


@click.command(
    cls=_Commands,
    invoke_without_command=True,
    subcommand_metavar="[COMMAND [ARGS]...]",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="tutti-runner")
@node_options
@coordinator_options
@click.pass_context
def main(context: click.Context, /, **flags: Any) -> None:
    """Serve models on this machine, alone or as a node of a cluster."""
    if command := context.invoked_subcommand:
        configure_logs(flags["log_format"], flags["log_level"])
        for parameter in context.command.params:
            source = context.get_parameter_source(parameter.name or "")
            if source is click.core.ParameterSource.COMMANDLINE:
                flag = parameter.opts[0]
                raise click.UsageError(f"put flags after the command: runner {command} {flag} ...")
        return

    settings = RunningSettings(context)
    configure_logs(settings.flags["log_format"], settings.flags["log_level"])
    settings.log_start()
    engines = engines_from(settings.flags)
    with closing(WorkerLauncher()) as launcher:
        launcher.prestart(engines[0])  # before the slow imports below

        from coordinator.lifecycle import run_until_stopped
        from runner.cli.serve import serve

        run_until_stopped(partial(serve, settings, engines, launcher))

"""Reloading: what a running process takes from its settings file, and POST /api/reload."""

import asyncio
import logging
import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, field

import click
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from coordinator.api.wire import json_response
from coordinator.cluster.members import Node
from coordinator.errors import ApiError, StartupError
from coordinator.options import settings_from
from coordinator.security.caller import caller_of
from coordinator.services import Services
from coordinator.settings_file import COORDINATOR_LIVE, Flags, RunningSettings
from tutti_proto.cluster_pb2 import NodeCommand

log = logging.getLogger(__name__)

_UNKNOWN_COMMAND = "does not know that command"  # how an older node answers


@dataclass
class Outcome:
    """Of one process. Settings are named by their keys in the file."""

    applied: list[str] = field(default_factory=list)
    needs_restart: list[str] = field(default_factory=list)
    overridden: list[str] = field(default_factory=list)  # by a flag or a variable
    warning: str = ""
    error: str = ""


class Reloader:
    def __init__(self, services: Services) -> None:
        self.settings: RunningSettings | None = None
        # Raises StartupError if the node in this process could not use the flags.
        self.check: Callable[[Flags], Awaitable[None]] | None = None
        self._services = services
        self._one_at_a_time = asyncio.Lock()

    @property
    def route(self) -> Route:
        return Route("/api/reload", self._respond, methods=["POST"])

    async def reload(self) -> tuple[Outcome, dict[str, Outcome]]:
        """This coordinator's outcome, and each node's. A StartupError has changed nothing."""
        async with self._one_at_a_time:
            own = await self._reload_own()
        if self._services.settings.redis:
            own.warning = "Other coordinators keep their settings: reload each of them too."
        log.info("reloaded", extra={"fields": {k: v for k, v in asdict(own).items() if v}})
        nodes = sorted(self._services.cluster.registry.nodes.items())
        # One after another, so that the others serve a model while one restarts it.
        return own, {name: await _reload_node(node) for name, node in nodes}

    async def _reload_own(self) -> Outcome:
        if not (running := self.settings):
            return Outcome()
        flags, overridden = await asyncio.to_thread(running.read)
        live = running.flags | {name: flags[name] for name in COORDINATOR_LIVE}
        try:
            settings_from(flags)  # the next start must work too
            settings = settings_from(live)
        except click.UsageError as error:
            raise StartupError(f"{running.file.path}: {error.message}") from None
        if self.check:
            await self.check(flags)
        await self._services.keys.configure(settings)
        self._services.cluster.registry.aliases = settings.aliases
        applied = [f"changed {key}" for key in running.changed(live)]
        running.flags = live
        return Outcome(applied, running.needs_restart(flags), overridden)

    async def _respond(self, request: Request) -> Response:
        caller_of(request.scope).check_admin("Reloading")
        try:
            own, nodes = await self.reload()
        except StartupError as error:
            log.error("nothing was reloaded: %s", error)
            message = f"{error}. The running settings stay."
            raise ApiError(409, message, code="bad_settings") from None
        listed = [{"name": name, **asdict(outcome)} for name, outcome in nodes.items()]
        return json_response({"coordinator": asdict(own), "nodes": listed})


async def _reload_node(node: Node) -> Outcome:
    """No timeout: a node answers once a changed model's replies end, and a lost one is dropped."""
    result = await node.call(NodeCommand(reload=True))
    if _UNKNOWN_COMMAND in result.error:
        return Outcome(warning="It is too old to reload: restart it if its cards have changed.")
    return Outcome(list(result.applied), list(result.needs_restart), error=result.error)


@asynccontextmanager
async def reloading_on_hangup(reload: Callable[[], Awaitable[object]]) -> AsyncIterator[None]:
    """SIGHUP reloads, unless it says that the terminal has closed: that still ends the process."""
    terminals = [stream for stream in range(3) if os.isatty(stream)]
    tasks: set[asyncio.Task[None]] = set()

    async def logged() -> None:
        try:
            await reload()
        except StartupError as error:
            log.error("nothing was reloaded: %s", error)

    def on_hangup() -> None:
        if not all(map(os.isatty, terminals)):
            return signal.raise_signal(signal.SIGINT)
        tasks.add(task := asyncio.create_task(logged()))
        task.add_done_callback(tasks.discard)

    # Under nohup it stays ignored, here and in the workers, so that they outlast a logout.
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, on_hangup)
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

"""What bare `runner` does: run a node, and a coordinator unless it joins one."""

import asyncio
import itertools
import logging
import platform
import socket
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import click
from filelock import FileLock, Timeout

from coordinator.app import Coordinator, run_coordinator
from coordinator.errors import StartupError
from coordinator.lifecycle import print_lines, reach_lines
from coordinator.options import settings_from
from coordinator.reload import reloading_on_hangup
from coordinator.security.secrets import read_secrets
from coordinator.settings_file import RunningSettings
from runner.cli.chat import print_reply
from runner.cli.client import Client
from runner.cli.node_models import NodeModels
from runner.cli.options import cache_settings_from, engine_settings_from
from runner.errors import RunnerError
from runner.models.spec import ModelSpec
from runner.node.awake import keep_awake
from runner.node.health import serve_health
from runner.node.launcher import WorkerLauncher
from runner.node.membership import JoinConfig
from runner.node.messages import Ready
from runner.node.node import Node, NodeSettings
from runner.node.tasks import finish_unless, in_background, running
from tutti_proto.joining import is_loopback, split_address

log = logging.getLogger(__name__)

_JOIN_SECONDS = 15.0


async def serve(
    configured: RunningSettings,
    engines: Sequence[str],
    launcher: WorkerLauncher,
    stopping: asyncio.Event,
) -> None:
    flags, models = configured.flags, NodeModels(configured, engines, launcher)
    async with AsyncExitStack() as stack:
        node: Node | None = None
        if port := flags["probe_port"]:
            probes = serve_health(flags["host"], port, lambda: bool(node and node.is_ready))
            await stack.enter_async_context(probes)
        coordinator = None
        if not flags["join"]:
            coordinator = await stack.enter_async_context(run_coordinator(settings_from(flags)))
            coordinator.reloader.settings, coordinator.reloader.check = configured, models.check
        reload = coordinator.reloader.reload if coordinator else models.reload
        await stack.enter_async_context(reloading_on_hangup(reload))
        join = _join_config(flags, coordinator)
        settings = NodeSettings(
            name=flags["name"] or _default_name(engines[0], flags["home"], stack),
            engine=engines[0],
            engine_settings=engine_settings_from(flags),
            memory=flags["memory"],
            stall_timeout=flags["stall_timeout"],
            drain_timeout=flags["drain_timeout"],
            cache=cache_settings_from(flags),
            idle_timeout=flags["idle_timeout"],
        )
        store, specs, hint = await in_background(models.prepare)
        node = Node(settings, launcher, store, join)
        node.on_reload = models.reload
        stack.push_async_callback(node.close)
        if flags["keep_awake"] and platform.system() == "Darwin":
            await stack.enter_async_context(running(keep_awake(node.has_work)))

        async def announce() -> None:
            loaded = [(spec, ready) for spec in specs if (ready := await node.start(spec.name))]
            launcher.close()
            models.node = node
            await _announce(settings.name, loaded, hint, coordinator, flags)

        joined = await stack.enter_async_context(running(node.run()))
        starting = await stack.enter_async_context(running(announce()))
        if await finish_unless(stopping, starting, joined):
            await finish_unless(stopping, joined)
        await node.drain()
        if coordinator:
            with suppress(TimeoutError):
                await asyncio.wait_for(coordinator.finish_replies(), flags["drain_timeout"])


def _default_name(engine: str, home: Path, stack: AsyncExitStack) -> str:
    """The same after a restart, and different for each runner on one machine."""
    name = base = f"{socket.gethostname().partition('.')[0].lower()}-{engine}"
    with suppress(OSError):  # a read-only home: the coordinator reports a clash if there is one
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        for number in itertools.count(2):
            with suppress(Timeout):
                stack.enter_context(FileLock(home / f"{name}.lock", blocking=False))
                break
            name = f"{base}-{number}"
    return name


def _join_config(flags: dict[str, Any], coordinator: Coordinator | None) -> JoinConfig:
    if coordinator:
        return JoinConfig([coordinator.inside_grpc_address], coordinator.access.join_token)
    if flags["ask"]:
        raise click.UsageError("--ask needs a coordinator here: with --join, use `runner chat`")
    if flags["join_token"]:
        return JoinConfig(flags["join"], flags["join_token"], token_needed=True)
    for address in flags["join"]:
        if not is_loopback(split_address(address)[0]):
            raise RunnerError(
                f"joining {address} needs --join-token: start the coordinator with --host 0.0.0.0 "
                "and paste the line that it prints"
            )
    with suppress(StartupError):
        if secrets := read_secrets(flags["home"]):
            return JoinConfig(flags["join"], secrets.join_token)
    return JoinConfig(flags["join"])


async def _announce(
    node: str,
    loaded: list[tuple[ModelSpec, Ready]],
    hint: str,
    coordinator: Coordinator | None,
    flags: dict[str, Any],
) -> None:
    by_engine: dict[str, list[Ready]] = {}
    for spec, ready in loaded:
        by_engine.setdefault(f"{spec.engine} on {ready.device}", []).append(ready)
    lines = []
    for engine, models in by_engine.items():
        for ready in models:
            limits = f"{ready.info.context:,} tokens, {ready.slots} slots"
            lines.append(("Model", f"{ready.info.name}, {limits}"))
        lines.append(("Engine", engine))
    lines += [("Next", hint)] if hint else []
    if not coordinator:
        return print_lines([*lines, ("Node", f"{node}, for {', '.join(flags['join'])}")])
    # Requests may already have made the models take turns, so only the last is waited for.
    with suppress(TimeoutError):  # a short --idle-timeout may have unloaded it
        async with asyncio.timeout(_JOIN_SECONDS):
            while loaded and loaded[-1][0].name not in coordinator.cluster.loaded():
                await asyncio.sleep(0.02)
    infos = (ready.info for _, ready in loaded)
    model = next((info.name for info in infos if not (info.embedding_size or info.reranks)), None)
    print_lines([*lines, *reach_lines(coordinator, model)])
    if flags["ask"] and model:
        await in_background(_ask, coordinator, model, flags["ask"])


def _ask(coordinator: Coordinator, model: str, question: str) -> None:
    click.secho(f"\n> {question}", bold=True)
    # The certificate is for the server's public name, and this request never leaves the machine.
    client = Client(coordinator.inside_url, coordinator.access.admin_key, verify=False)
    logging.disable(logging.INFO)  # the request's own log line would land inside the reply
    try:
        print_reply(client, [{"role": "user", "content": question}], model=model)
    except RunnerError as error:
        log.error("--ask failed: %s", error)
    finally:
        logging.disable(logging.NOTSET)
    click.secho("\nStill serving. Ctrl-C stops.", dim=True)

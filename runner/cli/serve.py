"""What bare `runner` does: run a node, and a coordinator unless it joins one."""

import asyncio
import itertools
import logging
import socket
from collections import Counter
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import click
from filelock import FileLock, Timeout

from coordinator.app import Coordinator, run_coordinator
from coordinator.errors import StartupError
from coordinator.lifecycle import print_lines, reach_lines
from coordinator.options import settings_from
from coordinator.security.secrets import read_secrets
from runner.cli.chat import print_reply
from runner.cli.client import Client
from runner.cli.options import engine_settings_from
from runner.engines import choose_engine, probe_device
from runner.engines.machine import Device
from runner.errors import RunnerError
from runner.models.catalog import Catalog
from runner.models.fit import check_fit, default_spec
from runner.models.spec import ModelSpec, catalog_specs, parse_spec
from runner.node.health import serve_health
from runner.node.membership import JoinConfig
from runner.node.messages import Ready
from runner.node.model_store import ModelStore
from runner.node.node import Node, NodeSettings
from runner.node.tasks import finish_unless, in_background, running
from tutti_proto.joining import is_loopback, split_address

log = logging.getLogger(__name__)


async def serve(flags: dict[str, Any], stopping: asyncio.Event) -> None:
    async with AsyncExitStack() as stack:
        engine = choose_engine(flags["engine"])
        engine_settings = engine_settings_from(flags, engine)
        node: Node | None = None
        if port := flags["probe_port"]:
            probes = serve_health(flags["host"], port, lambda: bool(node and node.is_ready))
            await stack.enter_async_context(probes)
        coordinator = None
        if not flags["join"]:
            coordinator = await stack.enter_async_context(run_coordinator(settings_from(flags)))
        join = _join_config(flags, coordinator)
        device = await in_background(probe_device, engine)
        settings = NodeSettings(
            name=flags["name"] or _default_name(engine, flags["home"], stack),
            engine=engine,
            device=device,
            engine_settings=engine_settings,
            memory=flags["memory"] or device.memory_total,
            stall_timeout=flags["stall_timeout"],
            drain_timeout=flags["drain_timeout"],
        )
        catalog = Catalog.load(flags["cards"])
        for problem in [*catalog.problems, *filter(None, [device.warning])]:
            log.warning("%s", problem)
        specs, hint = await in_background(_choose_models, flags, catalog, engine, device)
        # A split model has its shards to itself.
        store = ModelStore([] if flags["shards"] else catalog_specs(catalog, engine))
        for spec in specs:
            if not await finish_unless(stopping, asyncio.create_task(store.add(spec))):
                return
        node = Node(settings, store, join)
        stack.push_async_callback(node.close)

        async def announce() -> None:
            loaded = [ready for spec in specs if (ready := await node.start(spec.name))]
            await _announce(settings, loaded, hint, coordinator, flags)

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


def _choose_models(
    flags: dict[str, Any], catalog: Catalog, engine: str, device: Device
) -> tuple[list[ModelSpec], str]:
    if not flags["models"]:
        spec, hint = default_spec(catalog, engine, device)
        return [spec], hint
    specs = [parse_spec(text, catalog, engine) for text in flags["models"]]
    name, count = Counter(spec.name for spec in specs).most_common(1)[0]
    if count > 1:
        raise RunnerError(f"{count} models are named {name}: write --model NAME=SOURCE for each")
    if not flags["ignore_fit"] and not flags["shards"]:
        for spec in specs:
            check_fit(spec, device)
    return specs, ""


async def _announce(
    settings: NodeSettings,
    loaded: list[Ready],
    hint: str,
    coordinator: Coordinator | None,
    flags: dict[str, Any],
) -> None:
    lines = [
        *(("Model", f"{r.info.name}, {r.info.context:,} tokens, {r.slots} slots") for r in loaded),
        ("Engine", f"{settings.engine} on {loaded[0].device if loaded else settings.device.name}"),
        *([("Next", hint)] if hint else []),
    ]
    if not coordinator:
        return print_lines([*lines, ("Node", f"{settings.name}, for {', '.join(flags['join'])}")])
    while not {ready.info.name for ready in loaded} <= coordinator.cluster.loaded():
        await asyncio.sleep(0.02)
    model = next((r.info.name for r in loaded if not r.info.embedding_size), None)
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

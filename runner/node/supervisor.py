"""A node: which models it runs, and what it tells its coordinators."""

import asyncio
import logging
import secrets
from dataclasses import dataclass, replace
from importlib.metadata import version

from runner.engines.interface import EngineSettings
from runner.engines.machine import Device
from runner.errors import RunnerError
from runner.node import pipe
from runner.node.control import NoRoomYet
from runner.node.endpoint import Endpoint
from runner.node.keeper import Keeper
from runner.node.membership import JoinConfig, Membership
from runner.node.shelf import Item, Shelf
from tutti_proto import cluster_pb2 as wire

log = logging.getLogger(__name__)

_GIB = 1 << 30


@dataclass(frozen=True)
class NodeSettings:
    name: str
    engine: str
    device: Device
    engine_settings: EngineSettings
    memory: int  # what loaded models may need in all
    stall_timeout: float
    drain_timeout: float


class Node:
    def __init__(self, settings: NodeSettings, shelf: Shelf, invitation: JoinConfig) -> None:
        self._settings = settings
        self._shelf = shelf
        self._instance = secrets.token_hex(8)
        self._version = version("tutti-runner")
        self._membership = Membership(invitation, self, self._joined)
        self._orders = pipe.Orders()
        self._keepers: dict[str, Keeper] = {}
        self._making_room = asyncio.Lock()

    @property
    def is_ready(self) -> bool:
        """In a cluster, taking requests, and with a model loaded."""
        loaded = any(keeper.ready for keeper in self._keepers.values())
        return loaded and self._membership.is_joined and not self._orders.draining

    async def run(self) -> None:
        """Stay in the cluster until cancelled. Raises RunnerError if it is refused."""
        watching = asyncio.create_task(self._shelf.watch(self._membership.report_soon))
        try:
            await self._membership.run()
        finally:
            watching.cancel()

    async def close(self) -> None:
        """End every worker at once."""
        await asyncio.gather(*(keeper.retire(0) for keeper in self._keepers.values()))

    async def start(self, name: str) -> pipe.Ready | None:
        """Load a model whatever it needs. Raises RunnerError if that fails."""
        return await self._loaded(name, self._keepers.get(name) or self._launch(name))

    async def leave(self) -> None:
        """Hand running replies to other nodes, or finish them if there are none."""
        self._order(replace(self._orders, draining=True, leaving=True))
        await asyncio.gather(*(self._unload(name) for name in list(self._keepers)))

    async def obey(self, command: wire.NodeCommand) -> None:
        match command.WhichOneof("command"):
            case "load":
                await self._load_on_request(self._shelf.item(command.load))
            case "unload":
                await self._unload(self._shelf.item(command.unload).spec.name)
            case "pull":
                item = self._shelf.item(command.pull)
                self._check_fit(item)
                self._shelf.pull(item, self._membership.report_soon)
            case "drain":
                self._order(replace(self._orders, draining=command.drain or self._orders.leaving))
            case _:
                raise RunnerError("this node does not know that command: upgrade it")

    def report(self) -> wire.NodeReport:
        settings = self._settings
        offers = [self._offer(item) for item in self._shelf.items.values()]
        remote = (wire.OFFER_STATE_ABSENT, wire.OFFER_STATE_PULLING)
        return wire.NodeReport(
            name=settings.name,
            instance=self._instance,
            engine=settings.engine,
            device=settings.device.name,
            memory_total=settings.memory,
            memory_free=max(self._room(), 0),
            offers=[offer for offer in offers if offer.state not in remote],
            catalog=[offer for offer in offers if offer.state in remote],
            draining=self._orders.draining,
            version=self._version,
        )

    def _offer(self, item: Item) -> wire.Offer:
        keeper = self._keepers.get(item.spec.name)
        if keeper:
            state = wire.OFFER_STATE_LOADED if keeper.ready else wire.OFFER_STATE_LOADING
        elif item.pulling:
            state = wire.OFFER_STATE_PULLING
        else:
            state = wire.OFFER_STATE_ON_DISK if item.files else wire.OFFER_STATE_ABSENT
        return wire.Offer(
            model=item.info,
            state=state,
            memory_need=item.need,
            fits=self._fits(item),
            error=keeper.error if keeper else item.error,
            pulled_bytes=item.progress[0],
            pull_total_bytes=item.progress[1],
        )

    async def _load_on_request(self, item: Item) -> None:
        name = item.spec.name
        async with self._making_room:
            if not (keeper := self._keepers.get(name)):
                if self._orders.draining:
                    raise RunnerError("this node is draining: resume it first")
                self._check_fit(item)
                await self._make_room(item)
                keeper = self._launch(name)
        await self._loaded(name, keeper)

    async def _make_room(self, item: Item) -> None:
        # A model that the operator named may need all of the memory, and more.
        need = min(item.need, self._settings.memory)
        idle = [name for name, keeper in self._keepers.items() if keeper.is_idle]
        if self._room() + sum(self._shelf.items[name].need for name in idle) < need:
            raise NoRoomYet(f"{item.spec.name} fits only once a model that is in use is idle")
        for name in sorted(idle, key=lambda name: self._keepers[name].last_used):
            if self._room() < need:
                log.info("unloading %s to make room for %s", name, item.spec.name)
                await self._unload(name)

    def _launch(self, name: str) -> Keeper:
        settings, item = self._settings, self._shelf.item(name)
        if not item.files:
            raise RunnerError(f"{name} is not on this node's disk: run `runner pull {name}` there")
        start = pipe.Start(
            settings.name,
            self._instance,
            settings.engine,
            item.files,
            settings.engine_settings,
            log.getEffectiveLevel(),
        )
        changed = self._membership.report_soon
        # The coordinator gives up on a hung worker first, and moves its replies.
        keeper = Keeper(start, self._orders, settings.stall_timeout + 5, changed)
        self._keepers[name], item.error = keeper, ""
        changed()
        return keeper

    async def _loaded(self, name: str, keeper: Keeper) -> pipe.Ready | None:
        item = self._shelf.items[name]
        try:
            await keeper.loaded()
        except RunnerError:
            item.error = keeper.error
            self._forget(name, keeper)
            raise
        if keeper.ready:
            item.info = keeper.ready.model
            self._membership.report_soon()
        return keeper.ready

    async def _unload(self, name: str) -> None:
        if keeper := self._keepers.get(name):
            await keeper.retire(self._settings.drain_timeout)
            self._forget(name, keeper)

    def _forget(self, name: str, keeper: Keeper) -> None:
        if self._keepers.get(name) is keeper:
            del self._keepers[name]
        self._membership.report_soon()

    def _room(self) -> int:
        return self._settings.memory - sum(self._shelf.items[name].need for name in self._keepers)

    def _fits(self, item: Item) -> bool:
        return item.named or item.need <= self._settings.memory

    def _check_fit(self, item: Item) -> None:
        if not self._fits(item):
            raise RunnerError(
                f"{item.spec.name} needs {item.need / _GIB:.1f} GiB and this node has "
                f"{self._settings.memory / _GIB:.1f} GiB: use a larger node, or raise --memory"
            )

    def _joined(self, coordinators: frozenset[Endpoint]) -> None:
        self._order(replace(self._orders, coordinators=coordinators))

    def _order(self, orders: pipe.Orders) -> None:
        self._orders = orders
        for keeper in self._keepers.values():
            keeper.order(orders)
        self._membership.report_soon()

"""Keeps a node joined to every coordinator of its cluster, whatever order they start in."""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from runner.errors import RunnerError
from runner.node.control import Controlled, ControlStream, NameTaken
from runner.node.endpoint import Endpoint, Refused, find_endpoint
from tutti_proto.cluster_pb2 import Welcome
from tutti_proto.joining import JoinToken

log = logging.getLogger(__name__)

_REDIAL_SECONDS = 0.5
_REFUSED_SECONDS = 5.0
_NAME_GRACE_SECONDS = 8.0  # longer than a coordinator takes to notice a frozen node


@dataclass(frozen=True)
class JoinConfig:
    addresses: Sequence[str]
    token: JoinToken | None = None
    # False for this machine's own token, tried in case a local coordinator asks for one.
    token_needed: bool = False


@dataclass
class _Link:
    task: asyncio.Task[None]
    stream: ControlStream | None = None  # set while welcome
    coordinator: str = ""
    peers: Sequence[str] = ()
    problem: str = ""
    refused: bool = False
    first_refused: float | None = None  # since it was last welcome


class Membership:
    def __init__(
        self, config: JoinConfig, node: Controlled, joined: Callable[[frozenset[Endpoint]], None]
    ) -> None:
        self._config = config
        self._node = node
        self._joined = joined
        self._links: dict[str, _Link] = {}
        # By coordinator, since two addresses may lead to one. An entry outlasts a lost control
        # stream, whose workers' streams may be fine.
        self._endpoints: dict[str, Endpoint] = {}
        self._rejected: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(self) -> None:
        """Raises RunnerError if the node is refused everywhere before it has ever joined."""
        for address in self._config.addresses:
            self._add(address)
        try:
            await self._rejected
        finally:
            tasks = [link.task for link in self._links.values()]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    @property
    def is_joined(self) -> bool:
        return any(link.stream for link in self._links.values())

    def report_soon(self) -> None:
        for link in self._links.values():
            if link.stream:
                link.stream.report_soon()

    def _add(self, address: str) -> None:
        if address not in self._links:
            self._links[address] = _Link(asyncio.create_task(self._stay_joined(address)))

    async def _stay_joined(self, address: str) -> None:
        link = self._links[address]
        while self._is_wanted(address):
            delay = _REDIAL_SECONDS
            try:
                if not self._is_reached_otherwise(link):
                    await self._join(address, link)
            except OSError as error:
                self._warn_once(link, f"waiting for a coordinator at {address}", error.strerror)
            except Refused as refusal:
                link.first_refused = link.first_refused or time.monotonic()
                waited = time.monotonic() - link.first_refused
                if not isinstance(refusal, NameTaken) or waited > _NAME_GRACE_SECONDS:
                    self._note_refusal(link, f"cannot join {address}: {refusal}")
                    delay = _REFUSED_SECONDS
            await asyncio.sleep(delay * random.uniform(0.5, 1.0))
        del self._links[address]
        self._publish()

    async def _join(self, address: str, link: _Link) -> None:
        config = self._config
        endpoint = await find_endpoint(address, config.token, token_needed=config.token_needed)
        stream = ControlStream(self._node, endpoint)
        try:
            async for welcome in stream.welcomes():
                if not link.stream:
                    log.info("joined %s", address)
                link.stream, link.problem = stream, ""
                link.refused, link.first_refused = False, None
                self._welcome(link, welcome, endpoint)
            if not link.stream:
                raise OSError(0, "what answers there is not one; give its --grpc-port, not --port")
            if not self._is_reached_otherwise(link):
                self._warn_once(link, f"lost the coordinator at {address}; dialling again")
        finally:
            link.stream = None

    def _welcome(self, link: _Link, welcome: Welcome, endpoint: Endpoint) -> None:
        link.coordinator, link.peers = welcome.coordinator, tuple(welcome.peers)
        self._endpoints.setdefault(welcome.coordinator, endpoint)
        self._publish()
        for address in welcome.peers:
            self._add(address)

    def _publish(self) -> None:
        known = {link.coordinator for link in self._links.values()}
        self._endpoints = {name: at for name, at in self._endpoints.items() if name in known}
        self._joined(frozenset(self._endpoints.values()))

    def _is_wanted(self, address: str) -> bool:
        """A learnt address is forgotten once the coordinators in reach no longer name it."""
        reached = [link for link in self._links.values() if link.stream]
        named = any(address in link.peers for link in reached)
        return address in self._config.addresses or named or not reached

    def _is_reached_otherwise(self, link: _Link) -> bool:
        others = (other for other in self._links.values() if other is not link and other.stream)
        return any(other.coordinator == link.coordinator for other in others)

    def _note_refusal(self, link: _Link, reason: str) -> None:
        link.refused = True
        everywhere = not self._endpoints and all(other.refused for other in self._links.values())
        if everywhere and not self._rejected.done():
            self._rejected.set_exception(RunnerError(reason))
        else:
            self._warn_once(link, reason)

    @staticmethod
    def _warn_once(link: _Link, problem: str, detail: str | None = None) -> None:
        if problem != link.problem:
            log.warning("%s%s", problem, f" ({detail})" if detail else "")
        link.problem = problem

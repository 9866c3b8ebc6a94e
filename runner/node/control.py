"""A node's control stream to one coordinator."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Protocol

import grpc

from runner.errors import RunnerError
from runner.node.endpoint import Endpoint, Refused, refusal_in
from tutti_proto.cluster_pb2 import CommandResult, NodeCommand, NodeReport, Welcome
from tutti_proto.cluster_pb2_grpc import ClusterStub

log = logging.getLogger(__name__)

_REPORT_SECONDS = 3.0


class NoRoomYet(RunnerError):
    """A model would fit, but for others that are in use."""


class NameTaken(Refused):
    """Perhaps by this node's previous process, whose end the coordinator has not yet noticed."""


class Controlled(Protocol):
    def report(self) -> NodeReport: ...

    async def execute(self, command: NodeCommand) -> CommandResult | None:
        """Raises RunnerError with the reason why it cannot."""


class ControlStream:
    def __init__(self, node: Controlled, endpoint: Endpoint) -> None:
        self._node = node
        self._endpoint = endpoint
        self._results: list[CommandResult] = []
        self._stale = asyncio.Event()
        self._commands: set[asyncio.Task[None]] = set()

    def report_soon(self) -> None:
        self._stale.set()

    async def welcomes(self) -> AsyncIterator[Welcome]:
        """Run commands until the coordinator is lost, yielding each welcome. May raise Refused."""
        async with self._endpoint.async_channel() as channel:
            call = ClusterStub(channel).Control(self._reports(), metadata=self._endpoint.metadata)
            try:
                async for command in call:
                    if command.HasField("welcome"):
                        yield command.welcome
                        continue
                    task = asyncio.create_task(self._execute(command))
                    self._commands.add(task)
                    task.add_done_callback(self._commands.discard)
            except grpc.RpcError as error:
                if reason := refusal_in(error):
                    taken = error.code() is grpc.StatusCode.ALREADY_EXISTS
                    raise (NameTaken if taken else Refused)(reason) from None
            except asyncio.CancelledError:
                # gRPC raises this too when the call, rather than our task, was cancelled.
                if (current := asyncio.current_task()) and current.cancelling():
                    raise

    async def _reports(self) -> AsyncIterator[NodeReport]:
        while True:
            self._stale.clear()
            report = self._node.report()
            report.results.extend(self._results)
            self._results.clear()
            yield report
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stale.wait(), _REPORT_SECONDS)

    async def _execute(self, command: NodeCommand) -> None:
        result = CommandResult(id=command.id)
        try:
            result.MergeFrom(await self._node.execute(command) or CommandResult())
        except RunnerError as error:
            result.error, result.retry = str(error), isinstance(error, NoRoomYet)
        except Exception as error:
            log.exception("a command failed")
            result.error = f"{type(error).__name__}: {error}"
        self._results.append(result)
        self.report_soon()

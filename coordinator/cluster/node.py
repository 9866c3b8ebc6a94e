"""A node that has joined: what it last reported, and orders to it."""

import asyncio
import itertools
import time

from coordinator.cluster.link import Link
from tutti_proto.cluster_pb2 import CommandResult, NodeCommand, NodeReport, Offer


class Node:
    def __init__(self, report: NodeReport) -> None:
        self.name = report.name
        self.link: Link[NodeCommand] = Link()
        self.joined = time.time()
        self._ids = itertools.count(1)
        self._orders: dict[int, asyncio.Future[CommandResult]] = {}
        self.update(report)

    def update(self, report: NodeReport) -> None:
        self.report = report
        self.offers: dict[str, Offer] = {offer.model.name: offer for offer in report.offers}
        for result in report.results:
            self._settle(result)

    def order(self, command: NodeCommand) -> asyncio.Future[CommandResult]:
        command.id = next(self._ids)
        result = self._orders[command.id] = asyncio.get_running_loop().create_future()
        self.link.send(command)
        return result

    def close(self, reason: str) -> None:
        self.link.close(reason)
        for order in list(self._orders):
            self._settle(CommandResult(id=order, error="the node left the cluster", retry=True))

    def _settle(self, result: CommandResult) -> None:
        order = self._orders.pop(result.id, None)
        if order is not None and not order.done():
            order.set_result(result)

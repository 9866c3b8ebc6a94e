"""The requests that wait for one model. Callers take turns, so that none can crowd another out."""

from collections import OrderedDict
from collections.abc import Iterator

from coordinator.cluster.ticket import Ticket

MAX_BYTES = 512 << 20


class FairQueue:
    def __init__(self) -> None:
        self._returned: dict[Ticket, None] = {}
        self._lines: OrderedDict[str, OrderedDict[Ticket, None]] = OrderedDict()
        self.fresh = 0  # those that no worker has had yet
        self._bytes = 0  # of those

    def __len__(self) -> int:
        return len(self._returned) + self.fresh

    def __iter__(self) -> Iterator[Ticket]:
        """In the order of service. The queue must not change meanwhile."""
        yield from self._returned
        for line in self._lines.values():
            yield from line

    def add(self, ticket: Ticket) -> None:
        self._lines.setdefault(ticket.caller.id, OrderedDict())[ticket] = None
        self.fresh += 1
        self._bytes += ticket.size

    def is_over(self, limit: int) -> bool:
        return self.fresh > limit or self._bytes > MAX_BYTES

    def give_back(self, ticket: Ticket) -> None:
        """A request that comes back from a worker has had its wait, and goes first."""
        self._returned[ticket] = None

    def remove(self, ticket: Ticket) -> None:
        """Take it out, if it is in, and pass the turn to the next caller."""
        self._returned.pop(ticket, None)
        line = self._lines.get(ticket.caller.id)
        if line is not None and ticket in line:
            del line[ticket]
            self.fresh -= 1
            self._bytes -= ticket.size
            self._lines.move_to_end(ticket.caller.id)
            if not line:
                del self._lines[ticket.caller.id]

    def least_deserving(self, newcomer: Ticket) -> Ticket:
        """The latest request of the caller with the most; the newcomer loses a tie."""
        own = self._lines.get(newcomer.caller.id)
        return next(reversed(max(self._lines.values(), key=lambda line: (len(line), line is own))))

"""The choice of a worker: the one that is expected to finish the request soonest."""

import math
import random
from collections.abc import Sequence

from coordinator.cluster.ticket import Ticket
from coordinator.cluster.worker import Worker

# Until any worker has measured itself, in tokens a second. Only their ratio matters.
_PREFILL_SPEED = 500.0
_DECODE_SPEED = 50.0

# Factors on a worker's expected time.
_HOME = 0.3  # leaving also evicts another conversation, and strands this one's cache
_CRAMPED = 100.0  # the prompt may be refused, or the reply cut short
_OVERDUE = 1000.0  # it has missed heartbeats, and may be about to be dropped


def choose(ticket: Ticket, workers: Sequence[Worker], typical_reply: float) -> Worker:
    if len(workers) == 1:
        return workers[0]
    prefixes = ticket.prefixes
    reply = min(ticket.request.max_tokens or typical_reply, typical_reply)
    context = max(prefixes.tokens + reply, ticket.context_wanted())
    # A worker that has not measured itself counts as the fastest, so that it soon will have.
    best_prefill = max(worker.prefill_speed for worker in workers) or _PREFILL_SPEED
    best_decode = max(worker.decode_speed for worker in workers) or _DECODE_SPEED

    def expected_seconds(worker: Worker) -> float:
        uncached = prefixes.uncached_on(worker.node)
        prefill = (worker.backlog + uncached) / (worker.prefill_speed or best_prefill)
        # Its speed was measured in a batch, whose steps take about the root of its size.
        batch = math.sqrt(worker.load.running or 1)
        alone = reply / (worker.decode_speed or best_decode) / batch
        # Replies share a worker's time: each one there slows this one, and is slowed by it.
        seconds = prefill + alone * (1 + worker.requests)
        if worker.node == prefixes.home:
            seconds *= _HOME
        if worker.overdue:
            seconds *= _OVERDUE
        if context > worker.context:
            seconds *= _CRAMPED
        return seconds

    # Ties fall at random, or all coordinators would pick the same idle worker.
    first = random.randrange(len(workers))
    return min([*workers[first:], *workers[:first]], key=expected_seconds)

"""The choice of a worker: the one that is expected to finish the request soonest."""

import random
from collections.abc import Sequence

from coordinator.cluster.ticket import Ticket
from coordinator.cluster.worker import Worker

# Until any worker has measured itself, in tokens a second. Only their ratio matters.
_PREFILL_SPEED = 500.0
_DECODE_SPEED = 50.0

# Factors on a worker's expected time.
_HOME = 0.3  # leaving also evicts another conversation, and strands this one's cache
_FULL = 2.0  # the request would first wait for a reply of unknown length
_CRAMPED = 100.0  # the prompt may be refused, or the reply cut short


def choose(ticket: Ticket, workers: Sequence[Worker], typical_reply: float) -> Worker:
    if len(workers) == 1:
        return workers[0]
    prefixes = ticket.prefixes
    reply = min(ticket.request.max_tokens or typical_reply, typical_reply)
    # A worker that has not measured itself counts as the fastest, so that it soon will have.
    best_prefill = max(worker.prefill_speed for worker in workers) or _PREFILL_SPEED
    best_decode = max(worker.decode_speed for worker in workers) or _DECODE_SPEED

    def expected_seconds(worker: Worker) -> float:
        prefill_speed = worker.prefill_speed or best_prefill
        uncached = max(prefixes.tokens - prefixes.cached.get(worker.node, 0), 0)
        alone = uncached / prefill_speed + reply / (worker.decode_speed or best_decode)
        requests = worker.requests
        # Replies share a worker's time: each one there slows this one, and is slowed by it.
        seconds = worker.backlog / prefill_speed + alone * (1 + requests)
        if worker.node == prefixes.home:
            seconds *= _HOME
        if requests >= worker.slots:
            seconds *= _FULL
        if prefixes.tokens + reply > worker.context:
            seconds *= _CRAMPED
        return seconds

    # Ties fall at random, or all coordinators would pick the same idle worker.
    first = random.randrange(len(workers))
    return min([*workers[first:], *workers[:first]], key=expected_seconds)

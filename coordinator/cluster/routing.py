"""The choice of a worker: the one that is expected to finish the request soonest."""

import math
import random
from collections.abc import Sequence

from coordinator.cluster.members import Worker
from coordinator.cluster.peers import Peers
from coordinator.cluster.request_state import ClusterRequest

# Until any worker has measured itself, in tokens a second. Only their ratio matters.
PREFILL_SPEED = 500.0
_DECODE_SPEED = 50.0

# Factors on a worker's expected time.
_LAST_TURN = 0.3  # moving also evicts another conversation, and wastes or copies this one's cache
_SMALL_CONTEXT = 100.0  # the prompt may be refused, or the reply cut short
_OVERDUE = 1000.0  # it has missed heartbeats, and may be about to be dropped


def choose(
    state: ClusterRequest, workers: Sequence[Worker], typical_reply: float, peers: Peers
) -> Worker:
    if len(workers) == 1:
        return workers[0]
    prefixes = state.prefixes
    reply = min(state.request.max_tokens or typical_reply, typical_reply)
    context = max(prefixes.tokens + reply, state.context_wanted())
    # A worker that has not measured itself counts as the fastest, so that it soon will have.
    best_prefill = max(worker.load.prefill_speed for worker in workers) or PREFILL_SPEED
    best_decode = max(worker.load.decode_speed for worker in workers) or _DECODE_SPEED

    def expected_seconds(worker: Worker) -> float:
        speed = worker.load.prefill_speed or best_prefill
        prefill = worker.backlog / speed + peers.plan(worker, speed).seconds
        # Its speed was measured in a batch, whose steps take about the root of its size.
        batch = math.sqrt(worker.load.running or 1)
        alone = reply / (worker.load.decode_speed or best_decode) / batch
        # Replies share a worker's time: each one there slows this one, and is slowed by it.
        seconds = prefill + alone * (1 + worker.requests)
        if worker.node == prefixes.last_turn_node:
            seconds *= _LAST_TURN
        if worker.overdue:
            seconds *= _OVERDUE
        if context > worker.context:
            seconds *= _SMALL_CONTEXT
        return seconds

    # Ties fall at random, or all coordinators would pick the same idle worker.
    first = random.randrange(len(workers))
    return min([*workers[first:], *workers[:first]], key=expected_seconds)

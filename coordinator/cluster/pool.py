"""The workers of one model, and the requests that wait for them."""

import math
import random
import time

from coordinator.cluster import routing
from coordinator.cluster.members import Worker
from coordinator.cluster.peers import Peers
from coordinator.cluster.queue import FairQueue
from coordinator.cluster.request_state import ClusterRequest
from coordinator.cluster.vocabularies import Vocabularies
from coordinator.errors import ApiError
from tutti_proto.cluster_pb2 import ModelInfo
from tutti_proto.generation_pb2 import TASK_RENDER
from tutti_proto.revisions import REVISION
from tutti_proto.transfer_pb2 import WORKER_ROLE_PREFILL, CachePeer

# In a large pool only this many free workers are weighed, beside those that hold the prompt.
_SAMPLE = 16
_SMOOTHING = 0.05
_LONG_PROMPT = 512  # tokens; several times the probe's


def combined(models: list[ModelInfo]) -> ModelInfo:
    """The best that any node gives a model: the largest context, and images if one sees them."""
    best = ModelInfo()
    best.CopyFrom(max(models, key=lambda model: model.context))
    best.vision = any(model.vision for model in models)
    best.infills = any(model.infills for model in models)
    return best


def _is_measuring(worker: Worker, state: ClusterRequest) -> bool:
    """Whether it is about to learn its speeds, which would decide where the prompt is read."""
    unmeasured = worker.probing is not None and not worker.load.prefill_speed
    return unmeasured and state.prefixes.uncached_on(worker.node) >= _LONG_PROMPT


class WorkerPool:
    def __init__(self, model: str, cache_transfer: str = "auto") -> None:
        self.model = model
        self.cache_transfer = cache_transfer
        self.info = ModelInfo(name=model)
        self.workers: dict[str, Worker] = {}  # by node
        self.free: dict[Worker, None] = {}  # those that have room
        self.draining: dict[Worker, None] = {}
        self.transferring: dict[Worker, None] = {}  # those that send and receive caches
        self._prefill_only: set[Worker] = set()
        self.queue = FairQueue()
        self.vocabularies = Vocabularies()
        self.last_departure = -math.inf
        self._typical_tokens = 200.0
        self._typical_seconds = 5.0

    def add(self, worker: Worker) -> None:
        self.workers[worker.node] = worker
        if worker.hello.HasField("cache") and self.cache_transfer != "never":
            self.transferring[worker] = None
            if worker.hello.cache.role == WORKER_ROLE_PREFILL:
                worker.prefills_only = True
                self._prefill_only.add(worker)
        self._changed(worker)

    def remove(self, worker: Worker) -> None:
        del self.workers[worker.node]
        self.transferring.pop(worker, None)
        self._prefill_only.discard(worker)
        for other in self.transferring:
            other.links.pop(worker, None)
            other.probed_at.pop(worker, None)
        self.last_departure = time.monotonic()
        self._changed(worker)

    def _changed(self, worker: Worker) -> None:
        self.review(worker)
        self.info = combined([w.hello.model for w in self.workers.values() or [worker]])

    def source(self, peer: CachePeer) -> Worker | None:
        """None if it has left, or has restarted since it was named."""
        worker = self.workers.get(peer.node)
        same = worker is not None and worker.hello.cache.worker == peer.worker
        return worker if same and worker in self.transferring else None

    def serving(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.serving]

    def can_serve(self, state: ClusterRequest) -> bool:
        """Whether some worker could take it, now or once it has room."""
        return any(self._suits(worker, state) for worker in self.serving())

    def outdated_for(self, state: ClusterRequest) -> ApiError | None:
        """The refusal of a new request with options that all of its workers would ignore."""
        workers = [w for w in self.workers.values() if state.only_node in ("", w.node)]
        if state.nodes or not (state.newer_options and workers):
            return None
        if any(worker.hello.revision >= REVISION for worker in workers):
            return None
        options, nodes = " and ".join(state.newer_options), sorted(w.node for w in workers)
        message = (
            f"This request uses {options}, which the release of Tutti that serves {self.model!r} "
            f"lacks. Upgrade Tutti on {', '.join(nodes[:8])}, or leave that out."
        )
        return ApiError(400, message, code="node_outdated")

    def _suits(self, worker: Worker, state: ClusterRequest) -> bool:
        if state.only_node not in ("", worker.node) or worker.id in state.avoid:
            return False
        current = worker.hello.revision >= REVISION
        if state.newer_options and not current:
            return False
        if worker.context < state.min_context and not (state.untruncated and current):
            return False
        if state.has_images and not worker.hello.model.vision:
            # If no worker sees, one may still refuse the images or put notes in their place.
            # An older one, which sends no vocabulary size, would drop them in silence.
            unstarted = not state.vocabulary
            return unstarted and not self.info.vision and worker.hello.vocabulary_size > 0
        theirs = worker.hello.model.vocabulary_hash
        if state.vocabulary in ("", theirs):
            return True
        return state.highest_token() < self.vocabularies.shared_ids(state.vocabulary, theirs)

    def review(self, worker: Worker) -> None:
        """Call after any change in a worker's state."""
        present = self.workers.get(worker.node) is worker
        for group, member in ((self.free, worker.has_room), (self.draining, worker.load.draining)):
            if present and member:
                group[worker] = None
            else:
                group.pop(worker, None)

    def choose(self, state: ClusterRequest, min_context: int = 0) -> Worker | None:
        """The best worker, or None while all that suit are full: then any may be first free."""
        if state.request.task == TASK_RENDER:  # takes no slot
            able = [w for w in self.serving() if not w.refusing and self._suits(w, state)]
            return min(able, key=lambda worker: worker.requests, default=None)
        if len(self.free) > _SAMPLE and not (state.constrained or min_context):
            holders = (self.workers.get(node) for node in state.prefixes.cached)
            workers = [*random.sample(list(self.free), _SAMPLE), *filter(None, holders)]
        else:
            large_enough = (w for w in self.workers.values() if w.context >= min_context)
            workers = [w for w in large_enough if self._suits(w, state)]
        if self._prefill_only and any(w.serving and not w.prefills_only for w in workers):
            workers = [w for w in workers if not w.prefills_only]
        if state.prefixes.tokens >= _LONG_PROMPT:  # worth a wait for the speeds that a probe gives
            workers = [w for w in workers if not _is_measuring(w, state)]
        if state.maybe_poison:  # one at a time, so that a poison request takes no other with it
            workers = [w for w in workers if not any(s.maybe_poison for s in w.assigned.values())]
        if not any(worker in self.free for worker in workers):
            return None
        # A short wait at a fast worker, or at the prompt's cache, can beat a free slow one.
        workers = [w for w in workers if w.serving and not w.refusing and w.requests < 2 * w.slots]
        return routing.choose(state, workers, self._typical_tokens, Peers(state, self.transferring))

    def learn(self, tokens: int, seconds: float) -> None:
        """A reply has finished."""
        self._typical_tokens += _SMOOTHING * (max(tokens, 1) - self._typical_tokens)
        self._typical_seconds += _SMOOTHING * (seconds - self._typical_seconds)

    def retry_after(self) -> int:
        """Roughly the seconds in which a reply ends."""
        return min(max(math.ceil(self._typical_seconds), 1), 60)

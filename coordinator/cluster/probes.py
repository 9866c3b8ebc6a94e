"""Has workers probe each other before a request needs it, and keeps what they report."""

import logging
import time
from itertools import islice

from coordinator.cluster.members import Worker
from coordinator.cluster.peers import pairs, sending_seconds
from coordinator.cluster.pool import WorkerPool
from coordinator.metrics import Metrics
from tutti_proto import transfer_pb2 as wire

log = logging.getLogger(__name__)

_SOURCES = 8  # a larger pool's other pairs are probed when they are first needed
_AT_ONCE = 4
_RETRY_SECONDS = 30.0
_TYPICAL_TOKENS = 4096


def start_probes(pool: WorkerPool) -> None:
    """One at a time for each target."""
    running = sum(worker.probing is not None for worker in pool.transferring)
    sources, now = list(islice(pool.transferring, _SOURCES)), time.monotonic()
    for target in pool.transferring:
        if running >= _AT_ONCE:
            return
        if target.probing is not None or not target.serving:
            continue
        if source := next((each for each in sources if _is_due(each, target, now)), None):
            target.probe(source)
            running += 1


def _is_due(source: Worker, target: Worker, now: float) -> bool:
    if source.stalled or not pairs(source, target):
        return False
    if source in target.probed_at and now - target.probed_at[source] < _RETRY_SECONDS:
        return False
    # A link that seems slower than prefill is never used, so nothing else would measure it again.
    sending = sending_seconds(source, target, _TYPICAL_TOKENS)
    return source not in target.links or sending * target.load.prefill_speed > _TYPICAL_TOKENS


def record_transfer(
    pool: WorkerPool, target: Worker, report: wire.TransferReport, metrics: Metrics
) -> None:
    source = pool.source(report.peer)
    known = source is not None and source in target.links
    if source and report.HasField("link"):
        target.links.setdefault(source, wire.PeerLink()).CopyFrom(report.link)
    outcome = wire.TransferOutcome.Name(report.outcome).removeprefix("TRANSFER_OUTCOME_").lower()
    fields = {"model": pool.model, "node": target.node, "source": report.peer.node}
    if report.link.refusal and not known:
        reason = {"reason": report.link.refusal}
        log.warning("a pair failed its cache probe", extra={"fields": fields | reason})
    if not report.request:
        target.probing = None
        if source:
            target.probed_at[source] = time.monotonic()
        if report.error and source:
            log.info(
                "a cache probe did not end", extra={"fields": fields | {"error": report.error}}
            )
        return
    target.end_fetch(report.request)
    if state := target.assigned.get(report.request):
        fields["trace_id"] = state.request.trace_id
    elif outcome == "failed":
        outcome = "cancelled"
    metrics.transfers.labels(pool.model, outcome).inc()
    if outcome in ("done", "failed"):
        details = {"outcome": outcome, "tokens": report.tokens, "error": report.error or None}
        level = logging.WARNING if report.error else logging.INFO
        log.log(level, "cache transfer", extra={"fields": fields | details})

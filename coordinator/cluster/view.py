"""The cluster's state as plain data, for the dashboard, `runner status` and Prometheus."""

import time
from dataclasses import asdict
from typing import Any

from coordinator.cluster.cluster import Cluster
from coordinator.cluster.loading import reason_for
from coordinator.cluster.members import Node, Worker
from coordinator.security.caller import Caller
from coordinator.store import Store
from tutti_proto.cluster_pb2 import NodeReport, Offer, OfferState
from tutti_proto.transfer_pb2 import PeerLink, WorkerRole


def overview(cluster: Cluster, store: Store, caller: Caller) -> dict[str, Any]:
    registry = cluster.registry
    workers: dict[str, list[Worker]] = {name: [] for name in registry.nodes}
    for pool in registry.pools.values():
        for worker in pool.workers.values():
            workers.setdefault(worker.node, []).append(worker)
    return {
        "nodes": [
            _node(registry.nodes.get(name), workers[name], caller) for name in sorted(workers)
        ],
        "models": [model.name for model in cluster.models()],
        "queued": {
            name: len(p.queue) for name, p in registry.pools.items() if registry.known(name)
        },
        "refusals": [asdict(refusal) for refusal in cluster.members.recent_refusals()],
        "warnings": _warnings(cluster),
        "coordinator": {
            "id": cluster.members.coordinator,
            "address": cluster.address,
            "peers": cluster.members.peers,
            "store": store.state,
        },
        "totals": cluster.metrics.totals(),
        "time": time.time(),
        "admin": caller.admin,
    }


def _warnings(cluster: Cluster) -> list[str]:
    nodes = cluster.registry.nodes
    refused = [
        f"{target.node} takes no cache of {pool.model} from {source.node}: {link.refusal}. "
        "Give both the same weights and settings."
        for pool in cluster.registry.pools.values()
        for target in pool.transferring
        for source, link in target.links.items()
        if link.refusal
    ]
    return refused + [
        f"{name} ignores the cache salt, so API keys share its prefix cache. Upgrade Tutti on it."
        for name in sorted(nodes)
        if not (nodes[name].report.honors_cache_salt or cluster.settings.share_cache)
    ]


def _node(node: Node | None, workers: list[Worker], caller: Caller) -> dict[str, Any]:
    # A worker's stream can open before its node's, or outlast it.
    report = node.report if node else NodeReport(name=workers[0].node)
    unloading = {offer.model.name for offer in report.offers if offer.unloading}
    return {
        "name": report.name,
        "engine": report.engine or (workers[0].hello.engine if workers else ""),
        "models": sorted(worker.model for worker in workers),
        "device": report.device,
        "version": report.version,
        "memory_total": report.memory_total,
        "memory_free": report.memory_free,
        "draining": report.draining,
        "honors_cache_salt": report.honors_cache_salt,
        "joined": node.joined if node else None,
        "running": sum(worker.load.running for worker in workers),
        "waiting": sum(worker.load.waiting for worker in workers),
        "exports": sum(worker.exports for worker in workers),
        "workers": [_worker(worker, worker.model in unloading) for worker in workers],
        "offers": [_offer(offer, report, caller) for offer in report.offers],
        "catalog": [_offer(offer, report, caller) for offer in report.catalog],
    }


def _worker(worker: Worker, unloading: bool) -> dict[str, Any]:
    state = "serving" if worker.serving else "stalled" if worker.stalled else "draining"
    return {
        "model": worker.model,
        "engine": worker.hello.engine,
        "state": "unloading" if unloading else state,
        "slots": worker.slots,
        "context": worker.context,
        "running": worker.load.running,
        "waiting": worker.load.waiting,
        "prefill_speed": round(worker.load.prefill_speed, 1),
        "decode_speed": round(worker.load.decode_speed, 1),
        "generated_tokens": worker.generated_tokens,
        "role": WorkerRole.Name(worker.hello.cache.role).removeprefix("WORKER_ROLE_").lower(),
        "peers": {source.node: _link(link) for source, link in worker.links.items()},
    }


def _link(link: PeerLink) -> dict[str, Any]:
    return {
        "refusal": link.refusal or None,
        "kl": None if link.refusal and not link.divergence else float(f"{link.divergence:.3g}"),
        "bytes_per_second": round(link.bytes_per_second),
    }


def _offer(offer: Offer, report: NodeReport, caller: Caller) -> dict[str, Any]:
    state = OfferState.Name(offer.state).removeprefix("OFFER_STATE_").lower()
    return {
        "model": offer.model.name,
        "engine": offer.engine or report.engine,
        "state": "unloading" if offer.unloading else state,
        "quantization": offer.model.quantization,
        "size_bytes": offer.model.size_bytes,
        "modified": offer.model.modified,
        "program": offer.program,
        "memory_need": offer.memory_need,
        "fits": offer.fits,
        "displaces": list(offer.displaces),
        "expires": offer.expires or None,
        "error": reason_for(caller, offer.error),
        "pulled_bytes": offer.pulled_bytes,
        "pull_total_bytes": offer.pull_total_bytes,
        "load_stage": offer.load_stage,
        "load_fraction": round(offer.load_fraction, 3) if offer.HasField("load_fraction") else None,
    }


def exposition(cluster: Cluster, store: Store) -> bytes:
    metrics, registry = cluster.metrics, cluster.registry
    for gauge in (metrics.queued, metrics.running, metrics.workers):
        gauge.clear()
    for name, pool in registry.pools.items():
        if registry.known(name):
            metrics.queued.labels(name).set(len(pool.queue))
            metrics.running.labels(name).set(sum(len(w.assigned) for w in pool.workers.values()))
            metrics.workers.labels(name).set(len(pool.serving()))
    metrics.nodes.set(len(registry.nodes))
    metrics.redis_down.set(store.state == "redis-down")
    return metrics.exposition()

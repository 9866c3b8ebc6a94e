"""Copies a prompt's cache from one worker's store to another's. See docs/cache-transfer.md."""

import secrets
from typing import NamedTuple

from runner.engines import kv_layout
from runner.engines.interface import Engine
from runner.generation.engine_core import EngineCore
from runner.node.messages import CacheSettings
from runner.node.transfer.probe import Probe
from runner.node.transfer.receiver import CacheReceiver
from runner.node.transfer.sender import CacheSender
from runner.scheduler.tiers.store import CacheStore
from tutti_proto.cluster_pb2 import WorkerHello
from tutti_proto.transfer_pb2 import WorkerRole
from tutti_proto.transfers import MIN_TRANSFER_TOKENS


class Transfers(NamedTuple):
    sender: CacheSender
    receiver: CacheReceiver


def offer_transfers(
    hello: WorkerHello,
    settings: CacheSettings,
    core: EngineCore,
    engine: Engine,
    store: CacheStore | None,
) -> Transfers | None:
    """If this worker can take part, say so in its hello."""
    if not (store and settings.transfers and engine.context > MIN_TRANSFER_TOKENS):
        return None
    hello.cache.worker = secrets.token_hex(8)
    hello.cache.layout = kv_layout.VERSION
    hello.cache.role = WorkerRole.Value(f"WORKER_ROLE_{settings.role.upper()}")
    hello.cache.token_bytes = engine.capabilities.token_bytes
    probe = Probe(core, store, engine.tokenizer, settings.transfer_kl)
    return Transfers(
        CacheSender(core, engine, store, probe), CacheReceiver(core, hello, store, probe)
    )

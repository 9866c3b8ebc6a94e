"""Sends what this worker has of a prompt, after prefilling it if the coordinator says so."""

import logging
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import grpc

from runner.engines.interface import Engine, MediaSpan
from runner.generation.engine_core import EngineCore
from runner.generation.jobs import PrefillJob
from runner.node.endpoint import Endpoint
from runner.node.transfer.chunks import TransferError, write_chunks
from runner.node.transfer.probe import Probe
from runner.scheduler.tiers.blocks import Block
from runner.scheduler.tiers.store import CacheStore
from tutti_proto.cluster_pb2_grpc import ClusterStub
from tutti_proto.transfer_pb2 import CacheChunk, FetchRequest
from tutti_proto.transfers import TRANSFER_KEY

log = logging.getLogger(__name__)

_ROUND_SECONDS = 1.0  # during a prefill, what is ready is sent this often


@dataclass
class _Key:
    tokens: list[int]
    media: Sequence[MediaSpan]
    cache_salt: str


class CacheSender:
    def __init__(self, core: EngineCore, engine: Engine, store: CacheStore, probe: Probe) -> None:
        self._core, self._store, self._probe = core, store, probe
        self._context = engine.context
        self._vocabulary = engine.tokenizer.vocabulary_size
        self._trims_anywhere = engine.capabilities.trims_anywhere

    def export(self, endpoint: Endpoint, fetch: FetchRequest) -> None:
        threading.Thread(target=self._supply, args=(endpoint, fetch), daemon=True).start()

    def _supply(self, endpoint: Endpoint, fetch: FetchRequest) -> None:
        """On a connection of its own, so that no update waits behind a block."""
        ended: Future[None] = Future()
        metadata = (*endpoint.metadata, (TRANSFER_KEY, fetch.transfer_id))
        # The target reports what went wrong.
        with suppress(grpc.RpcError), endpoint.channel() as channel:
            ClusterStub(channel).Supply(self._chunks(fetch, ended), metadata=metadata)
        ended.set_result(None)

    def _chunks(self, fetch: FetchRequest, ended: Future[None]) -> Iterator[CacheChunk]:
        try:
            yield from write_chunks(self._blocks(fetch, ended), fetch.tokens, fetch.cache_salt)
        except Exception as error:
            if not (ended.done() or isinstance(error, TransferError)):
                log.exception("cannot send a prompt's cache")
            yield CacheChunk(error=str(error) or type(error).__name__)

    def _blocks(self, fetch: FetchRequest, ended: Future[None]) -> Iterator[Block | None]:
        if not fetch.request:
            yield from [None, *self._probe.reference(fetch.tokens).blocks]
            return
        media = [MediaSpan(span.start, span.end, span.digest) for span in fetch.media]
        key, sent = _Key(list(fetch.tokens), media, fetch.cache_salt), fetch.start
        prefill = self._prefill(fetch, ended)
        limits = [len(key.tokens) - 1]
        if not self._trims_anywhere:
            limits = sorted({*fetch.checkpoints, *limits})
        while not ended.done():
            last = prefill is None or bool(wait([prefill], _ROUND_SECONDS).done)
            # Without trimming, each round would need a checkpoint, so only the last one sends.
            sends = last or self._trims_anywhere
            ready: Future[Any] = (
                self._core.save_prefix(key) if sends else self._core.cached_length(key)
            )
            wait([ready, ended], return_when=FIRST_COMPLETED)
            yield None
            for limit in limits if sends else ():
                for block in self._store.read(self._store.match(key, limit), sent):
                    yield block
                    sent = block.end
            if last:
                return

    def _prefill(self, fetch: FetchRequest, ended: Future[None]) -> Future[Any] | None:
        """If it fails, the target gets what there is."""
        prompt = fetch.tokens[: self._context - 1]
        if not fetch.peer.prefill or fetch.media or max(prompt) >= self._vocabulary:
            return None
        checkpoints = [length for length in fetch.checkpoints if length < len(prompt)]
        job = PrefillJob(prompt, fetch.cache_salt, checkpoints, in_load=True)
        ended.add_done_callback(lambda _: job.fail(TransferError("the target has gone")))
        return self._core.start(job)

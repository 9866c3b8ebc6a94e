"""Fetches what another worker has of a prompt into the store, before the request is scheduled.

Nothing is taken from a worker that has not passed the probe. Any failure leaves a shorter prefix.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import contextmanager
from copy import copy
from typing import Any, TypeVar

import grpc

from runner.engines.interface import EngineRequest, LayoutError
from runner.generation.engine_core import EngineCore
from runner.node.endpoint import Endpoint
from runner.node.transfer.chunks import ChunkReader, TransferError
from runner.node.transfer.probe import Probe
from runner.scheduler.prefix_cache import common_length
from runner.scheduler.tiers.blocks import BLOCK_TOKENS
from runner.scheduler.tiers.store import CacheStore
from tutti_proto import transfer_pb2 as wire
from tutti_proto.cluster_pb2 import WorkerHello
from tutti_proto.cluster_pb2_grpc import ClusterStub
from tutti_proto.generation_pb2 import Request
from tutti_proto.transfers import MIN_TRANSFER_TOKENS, transfer_seconds

log = logging.getLogger(__name__)

T = TypeVar("T")
Reporter = Callable[[wire.TransferReport], None]

_PROBE_SECONDS = 60.0
_GRACE_SECONDS = 15.0  # beside the time that this worker's own prefill would take
_CHECKPOINTS = 2  # the latest, at which the conversation's next turn may branch off
_MAX_PROBE_BLOCKS = 2


class CacheReceiver:
    def __init__(self, core: EngineCore, hello: WorkerHello, store: CacheStore, probe: Probe):
        self._core, self._hello, self._store, self._probe = core, hello, store, probe
        self._lock = threading.Lock()  # guards the next three
        self._links: dict[str, wire.PeerLink] = {}  # by CacheInfo.worker
        self._probes: dict[str, Future[wire.TransferReport]] = {}  # that are running
        self._fetches: dict[EngineRequest, Future[None]] = {}

    def probe(self, endpoint: Endpoint, peer: wire.CachePeer) -> Future[wire.TransferReport]:
        """A pair's verdict is reached once. Later probes only measure the bandwidth."""
        with self._lock:
            if peer.worker not in self._probes:
                self._probes[peer.worker] = Future()
                threading.Thread(target=self._run_probe, args=(endpoint, peer), daemon=True).start()
            return self._probes[peer.worker]

    def _run_probe(self, endpoint: Endpoint, peer: wire.CachePeer) -> None:
        report, link = wire.TransferReport(peer=peer), self._links.get(peer.worker)
        with self._reporting(report):
            if not (link and link.refusal):
                self._probe.reference(self._probe.prompt)
                fetch = wire.FetchRequest(peer=peer, tokens=self._probe.prompt)
                with self._stream(endpoint, fetch, _PROBE_SECONDS, Future()) as reader:
                    blocks = [b for b, _ in zip(reader, range(_MAX_PROBE_BLOCKS + 1), strict=False)]
                link = self._links[peer.worker] = link or self._probe.judge(blocks)
                _measure(link, reader)
                if link.refusal:
                    log.warning("taking no cache from %s: %s", peer.node, link.refusal)
            refused = wire.TRANSFER_OUTCOME_REFUSED
            report.outcome = refused if link.refusal else wire.TRANSFER_OUTCOME_DONE
        with self._lock:
            running = self._probes.pop(peer.worker)
        running.set_result(report)

    def fetch(
        self,
        endpoint: Endpoint,
        send: Reporter,
        request: Request,
        state: EngineRequest,
        cancelled: Future[None],
    ) -> None:
        """Returns when the store has all that it will get from `request.cache_peer`."""
        report = wire.TransferReport(peer=request.cache_peer, request=request.id)
        with self._reporting(report):
            # The store answers at once, and the engine only between its steps.
            cached = self._store.match(state, len(state.tokens) - 1).length
            if not _is_enough(cached, state, report.peer):
                cached = _result(self._core.cached_length(state), cancelled)
            with self._after_overlapping(state, cached, cancelled) as waited:
                if waited:
                    cached = _result(self._core.cached_length(state), cancelled)
                report.outcome = self._fetch(endpoint, report, state, cached, cancelled)
        send(report)

    def _fetch(
        self,
        endpoint: Endpoint,
        report: wire.TransferReport,
        state: EngineRequest,
        cached: int,
        cancelled: Future[None],
    ) -> wire.TransferOutcome.ValueType:
        peer, limit = report.peer, len(state.tokens) - 1
        if _is_enough(cached, state, peer):
            return wire.TRANSFER_OUTCOME_SKIPPED
        if peer.worker not in self._links:
            probed = _result(self.probe(endpoint, copy(peer)), cancelled)
            if probed.outcome == wire.TRANSFER_OUTCOME_FAILED:
                raise TransferError(f"its probe failed: {probed.error}")
        if (link := self._links[peer.worker]).refusal:
            return wire.TRANSFER_OUTCOME_REFUSED
        sending = transfer_seconds(link, limit - cached)
        prefilling = (limit - cached) / max(self._core.load().prefill_speed, 1)
        if sending >= prefilling and not peer.always:
            return wire.TRANSFER_OUTCOME_SKIPPED

        prefix = self._store.match(state, limit)
        if cached - prefix.length >= BLOCK_TOKENS:  # blocks are of use only after those before them
            _result(self._core.save_prefix(state), cancelled)
            prefix = self._store.match(state, limit)
        fetch = wire.FetchRequest(
            peer=peer,
            request=report.request,
            tokens=state.tokens,
            media=[wire.CacheSpan(start=s.start, end=s.end, digest=s.digest) for s in state.media],
            checkpoints=[length for length in state.checkpoints if length <= limit][-_CHECKPOINTS:],
            start=prefix.length,
            cache_salt=state.cache_salt,
        )
        length = prefix.length
        seconds = _GRACE_SECONDS + max(prefilling, 2 * (sending + peer.prefill_seconds))
        with self._stream(endpoint, fetch, seconds, cancelled) as reader:
            try:
                for block in reader:
                    follows = block.start == length - length % BLOCK_TOKENS and block.end > length
                    if not (follows or block.start == block.end == length) or block.end > limit:
                        raise TransferError("a block is out of order")
                    if not self._store.wait_for_room():
                        raise TransferError("the disk is too slow")
                    self._store.put(prefix, self._probe.conform(block), from_peer=True)
                    length = block.end
                    report.tokens = length - fetch.start
            finally:
                _measure(link, reader)
        return wire.TRANSFER_OUTCOME_DONE

    @contextmanager
    def _after_overlapping(
        self, state: EngineRequest, cached: int, cancelled: Future[None]
    ) -> Iterator[bool]:
        """Requests that share a prompt take turns, so that it is sent once."""
        with self._lock:
            earlier = [
                ended
                for other, ended in self._fetches.items()
                if common_length(other, state) >= cached + MIN_TRANSFER_TOKENS
            ]
            own = self._fetches[state] = Future()
        try:
            for ended in earlier:
                _result(ended, cancelled)
            yield bool(earlier)
        finally:
            with self._lock:
                del self._fetches[state]
            own.set_result(None)

    @contextmanager
    def _stream(
        self, endpoint: Endpoint, fetch: wire.FetchRequest, seconds: float, cancelled: Future[None]
    ) -> Iterator[ChunkReader]:
        """On a connection of its own, so that no request waits behind a block."""
        fetch.node, fetch.model = self._hello.node, self._hello.model.name
        with endpoint.channel() as channel:
            call = ClusterStub(channel).Fetch(fetch, timeout=seconds, metadata=endpoint.metadata)
            cancelled.add_done_callback(lambda _: call.cancel())
            yield ChunkReader(call, fetch.tokens, fetch.cache_salt)

    @contextmanager
    def _reporting(self, report: wire.TransferReport) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            late = error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
            report.error = "it took too long" if late else error.details() or error.code().name
        except (TransferError, LayoutError, CancelledError) as error:
            report.error = str(error)
        except Exception as error:
            log.exception("cannot fetch a prompt's cache")
            report.error = f"{type(error).__name__}: {error}"
        if link := self._links.get(report.peer.worker):
            report.link.CopyFrom(link)


def _is_enough(cached: int, state: EngineRequest, peer: wire.CachePeer) -> bool:
    length = len(state.tokens)
    return length - cached <= MIN_TRANSFER_TOKENS or 0 < peer.below_share <= cached / length


def _result(future: Future[T], cancelled: Future[None]) -> T:
    either: list[Future[Any]] = [future, cancelled]
    wait(either, return_when=FIRST_COMPLETED)
    if cancelled.done():
        raise CancelledError
    return future.result()


def _measure(link: wire.PeerLink, reader: ChunkReader) -> None:
    if reader.bytes and reader.seconds:
        link.bytes_per_second = reader.bytes / reader.seconds

"""A real engine as the target of a source that misbehaves, and as a source that is left alone."""

import itertools
import threading
from concurrent import futures

import grpc
import numpy as np
import pytest

from runner.generation.jobs import PrefillJob
from runner.node.endpoint import Endpoint
from runner.node.transfer import receiver
from runner.node.transfer.chunks import TransferError, write_chunks
from runner.node.transfer.receiver import CacheReceiver
from tests.support.engines import text
from tests.support.processes import TIMEOUT, wait_for
from tests.support.random_pairs import random_pair
from tutti_proto import transfer_pb2 as wire
from tutti_proto.cluster_pb2 import WorkerHello
from tutti_proto.cluster_pb2_grpc import add_ClusterServicer_to_server
from tutti_proto.generation_pb2 import Request

PROMPT = text(1, 500)
_salts = map(str, itertools.count())


class FakeRelay:
    """Stands in for the coordinator. It passes the probe, then sends `alter(blocks)`."""

    Control = Serve = Supply = None

    def __init__(self, probe):
        self.probe, self.alter = probe, None
        core, store, job = probe._core, probe._store, PrefillJob(PROMPT, next(_salts))
        core.start(job).result()
        core.save_prefix(job).result()
        self._blocks = list(store.read(store.match(job, len(PROMPT) - 1), 0))

    def Fetch(self, fetch, _):
        blocks = self.probe.reference(fetch.tokens).blocks if not fetch.request else None
        yield from write_chunks(blocks or self.alter(self._blocks), fetch.tokens, fetch.cache_salt)


@pytest.fixture(scope="module")
def fetch(worker):
    """`fetch(alter)` gives the report, and how much of the prompt the engine then reuses."""
    probe = worker("llamacpp", random_pair("llamacpp"))
    source, server = FakeRelay(probe), grpc.server(futures.ThreadPoolExecutor(2))
    add_ClusterServicer_to_server(source, server)
    endpoint = Endpoint(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
    server.start()

    def run(alter, bytes_per_second=1e9, always=True):
        source.alter, reports, job = alter, [], PrefillJob(PROMPT, next(_salts))
        request = Request(id=1, cache_peer=wire.CachePeer(worker="w", always=always))
        target = CacheReceiver(probe._core, WorkerHello(), probe._store, probe)
        target.probe(endpoint, request.cache_peer).result(TIMEOUT)
        target._links["w"].bytes_per_second = bytes_per_second
        target.fetch(endpoint, reports.append, request, job, futures.Future())
        probe._core.start(job).result(TIMEOUT)
        return reports[0], job.cached_tokens

    yield run
    server.stop(0)


def third(change):
    def alter(blocks):
        tensors = {name: change(tensor) for name, tensor in blocks[2].tensors.items()}
        return [*blocks[:2], blocks[2]._replace(tensors=tensors), *blocks[3:]]

    return alter


@pytest.mark.parametrize(
    ("alter", "error", "cached"),
    [
        (list, "", 499),
        (lambda blocks: blocks[:2], "", 256),
        (lambda blocks: blocks[:2] + blocks[3:], "out of order", 256),
        (lambda blocks: blocks[:2] * 2, "out of order", 256),
        (lambda blocks: [*blocks[:3], blocks[2]._replace(start=384, end=512)], "out of order", 384),
        (third(lambda tensor: tensor[:, :1]), "shape", 256),
        (third(lambda tensor: tensor * np.nan), "NaN", 256),
        (third(lambda tensor: tensor.astype(np.int8)), "type", 256),
    ],
)
def test_a_bad_block_costs_the_rest_of_the_prompt(fetch, alter, error, cached):
    report, reused = fetch(alter)
    assert error in report.error
    assert report.outcome == (wire.TRANSFER_OUTCOME_FAILED if error else wire.TRANSFER_OUTCOME_DONE)
    assert report.tokens == reused == cached


def test_a_source_that_trickles_is_given_up(fetch, monkeypatch):
    ended = threading.Event()

    def trickle(blocks):
        yield blocks[0]
        while not ended.wait(0.05):
            yield None

    for grace in (1, 8, 60):  # on a busy machine, even the first block can be late
        monkeypatch.setattr(receiver, "_GRACE_SECONDS", grace)
        report, reused = fetch(trickle)
        if reused:
            break
    ended.set()
    assert (report.error, reused) == ("it took too long", 128)


@pytest.mark.parametrize(("bytes_per_second", "cached"), [(10, 0), (1e12, 499)])
def test_the_faster_of_a_transfer_and_a_prefill_is_taken(fetch, bytes_per_second, cached):
    assert fetch(list, bytes_per_second, always=False)[1] == cached


def test_a_prefill_for_a_target_that_has_gone_stops(worker):
    core = worker("llamacpp", random_pair("llamacpp"))._core
    job = PrefillJob(text(2, 4000), "gone", in_load=True)
    job.fail(TransferError("the target has gone"))
    core.start(job)
    core.cached_length(job).result(TIMEOUT)
    wait_for(lambda: not core.load().running)
    assert core.cached_length(job).result(TIMEOUT) <= 512

"""What choosing a token costs on the host, at the size of today's vocabularies."""

import time

import numpy as np

from benchmarks.peers.pairing import Rounds, interleave
from benchmarks.peers.servers import TUTTI
from benchmarks.peers.setup import Setup
from runner.cli.bench.workloads import Figures
from runner.engines.interface import SamplingParams
from runner.engines.sampling import Sampler
from tests.support.engines import PlainRequest

_VOCABULARY, _ROWS, _LIKELY = 200_000, 64, 20  # more rows than the processor's caches hold


def measure(setup: Setup, rounds: int) -> Rounds:
    random = np.random.default_rng(setup.seed)
    rows = random.normal(0, 2.5, (_ROWS, _VOCABULARY)).astype(np.float32)
    for row in rows:
        row[random.integers(0, _VOCABULARY, _LIKELY)] += random.uniform(8, 18, _LIKELY)

    def one_round(_: None, number: int) -> Figures:
        return {
            "top_k_ms": milliseconds(SamplingParams(top_k=40, top_p=0.9, seed=number)),
            "top_p_ms": milliseconds(SamplingParams(top_p=0.9, seed=number)),
        }

    def milliseconds(params: SamplingParams) -> float:
        request = PlainRequest([0], tokens := setup.size(1000), params)
        sampler, began = Sampler(request), time.perf_counter()
        for position in range(tokens):
            request.accept(*sampler.sample(rows[position % _ROWS]))
        return (time.perf_counter() - began) * 1e3 / tokens

    return interleave({TUTTI: None}, rounds, one_round)

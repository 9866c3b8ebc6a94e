"""The check that another worker's state is as good as this worker's own prefill.

Probes have salts of their own, so no request shares their state, and leave nothing in the store.
"""

import secrets
import threading
from collections.abc import Sequence
from typing import NamedTuple

from runner.engines import kv_layout
from runner.engines.interface import Logprobs
from runner.engines.tokenizer import Span, Tokenizer
from runner.generation.engine_core import EngineCore
from runner.generation.jobs import PrefillJob
from runner.node.transfer.chunks import TransferError
from runner.node.transfer.compare import mean_divergence, state_mismatch
from runner.scheduler.tiers.blocks import Block
from runner.scheduler.tiers.store import CacheStore
from tutti_proto.transfer_pb2 import PeerLink

_TEXT = (
    "The ferry to the island leaves the north pier at ten past seven, and the crossing takes "
    "forty minutes. Cars must be in line by half past six. In winter the last boat returns at "
    "four, unless the wind is too strong, and then the harbour master puts up a red flag. Anyone "
    "who misses the last boat can stay at the inn, which is next to the north pier, and take the "
    "first ferry in the morning."
)
PROBE_TOKENS = 64
_SCORED_TOKENS = 8
_WARM_UP_TOKENS = 8


class Reference(NamedTuple):
    """What this worker computes for a prompt by itself."""

    prompt: list[int]
    blocks: list[Block]
    logprobs: list[Logprobs]


class Probe:
    """Its methods block, and may be used from any thread but the engine's."""

    def __init__(
        self, core: EngineCore, store: CacheStore, tokenizer: Tokenizer, max_kl: float
    ) -> None:
        self._core, self._store, self._max_kl = core, store, max_kl
        tokens = tokenizer.frame(tokenizer.encode([Span(_TEXT * 2)]))
        tokens[PROBE_TOKENS - 1] = tokens[1]  # the same token twice shows the RoPE
        self.prompt = tokens[: PROBE_TOKENS + 1]  # the state is that of all but the last
        self._continuation = tokens[PROBE_TOKENS + 1 :][:_SCORED_TOKENS]
        self._computing = threading.Lock()
        self._reference: Reference | None = None

    def reference(self, prompt: Sequence[int]) -> Reference:
        """Computed once, which also gives a fresh worker its first speeds."""
        with self._computing:
            if self._reference is None:  # a first pass reads the weights and compiles kernels
                self._core.start(self._job(prompt[:_WARM_UP_TOKENS], 2, timed=False)).result()
            if self._reference is None or self._reference.prompt != list(prompt):
                job = self._job(prompt, _SCORED_TOKENS, timed=True)
                logprobs = self._core.start(job).result()
                self._core.save_prefix(job).result()
                blocks = list(self._store.read(self._store.match(job, PROBE_TOKENS), 0))
                self._forget(job)
                if not blocks or blocks[-1].end != PROBE_TOKENS:
                    raise TransferError("the probe's state was not kept; raise --cache-ram")
                self._reference = Reference(list(prompt), blocks, logprobs)
            return self._reference

    def judge(self, blocks: list[Block]) -> PeerLink:
        """The verdict on another worker's state for `prompt`. Raises TransferError for none."""
        own = self.reference(self.prompt)
        link = PeerLink(
            refusal=state_mismatch(own.blocks, blocks, self.prompt),
            token_bytes=sum(b.nbytes for b in blocks if b.start < b.end) // PROBE_TOKENS,
            checkpoint_bytes=sum(b.nbytes for b in blocks if b.start == b.end),
        )
        if not link.refusal:
            link.divergence = mean_divergence(own.logprobs, self._score(blocks))
            if not link.divergence <= self._max_kl:
                link.refusal = (
                    f"its state changes the next tokens by a KL of {link.divergence:.3g}, "
                    f"and --transfer-kl is {self._max_kl:g}"
                )
        return link

    def conform(self, block: Block) -> Block:
        """In this worker's types. Raises LayoutError. The engine checks a checkpoint."""
        if block.start == block.end:
            return block
        specs = {
            name: kv_layout.Spec((block.end - block.start, *tensor.shape[1:]), tensor.dtype)
            for name, tensor in self.reference(self.prompt).blocks[0].tensors.items()
        }
        return block._replace(tensors=kv_layout.conform(block.tensors, specs))

    def _score(self, blocks: list[Block]) -> list[Logprobs]:
        """By the same path as a request's state: through the store."""
        job = self._job(self.prompt, _SCORED_TOKENS, timed=False)
        prefix = self._store.match(job, 0)
        for block in blocks:
            self._store.put(prefix, block, from_peer=True)
        try:
            logprobs = self._core.start(job).result()
        finally:
            self._forget(job)
        if job.cached_tokens != PROBE_TOKENS:
            raise TransferError("the probe's state could not be imported")
        return logprobs

    def _job(self, prompt: Sequence[int], scored: int, timed: bool) -> PrefillJob:
        salt = f"probe {secrets.token_hex(8)}"
        return PrefillJob(prompt, salt, continuation=self._continuation[:scored], timed=timed)

    def _forget(self, job: PrefillJob) -> None:
        limits = (len(job.tokens), PROBE_TOKENS)  # each may have a checkpoint
        for prefix in [self._store.match(job, limit) for limit in limits]:
            self._store.discard(prefix, 0)

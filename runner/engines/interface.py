"""The seam between an engine and the requests that it decodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from runner.engines.tokenizer import Tokenizer


@dataclass(frozen=True)
class EngineSettings:
    """The operator's choices. None leaves a value to the engine, which suits it to the machine."""

    slots: int | None = None
    context: int | None = None
    threads: int | None = None
    cache_bytes: int | None = None  # the bound on KV memory, for running and cached sequences
    memory_bytes: int | None = None  # the bound on weights and KV cache together
    batch_size: int | None = None  # the most tokens in one forward pass
    speculate: bool = True
    gpu_layers: int | None = None
    cpu_moe: int | None = None  # how many layers keep their experts on the CPU; -1 is all
    shards: tuple[str, ...] = ()  # ggml RPC addresses that hold part of the model
    pooling: Literal["mean", "cls", "last"] | None = None  # for a GGUF that states none
    wired_bytes: int | None = None  # MLX's wired limit


class MediaSpan(NamedTuple):
    """Prompt tokens that stand for an image. A span is computed and cached whole, or not at all."""

    start: int
    end: int
    digest: bytes  # of the content, since every image has the same placeholder tokens


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """Resolved settings, with the meaning and order given in generation.proto."""

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0


Sampling = SamplingParams


class Logprobs(NamedTuple):
    chosen: float
    top: Sequence[tuple[int, float]]


class Next(NamedTuple):
    """What may follow. The default is any token."""

    # Already in the job's `tokens`: the engine evaluates them, and does not hand them back.
    forced: tuple[int, ...] = ()
    # For the token sampled after those: bit `id % 32` of word `id // 32` allows it, and ids
    # past the mask's end are not allowed. Valid until the job's next `accept`.
    mask: NDArray[np.int32] | None = None
    done: bool = False


ANYTHING = Next()
DONE = Next(done=True)


class Job(Protocol):
    """One reply as an engine sees it. Hashed by identity, and used on the engine's thread only."""

    tokens: list[int]  # the prompt and all that has been accepted or forced; only the job writes it
    prompt_length: int
    limit: int  # `tokens` never grows past this length
    checkpoints: Sequence[int]  # ascending prompt lengths at which later prompts may branch off
    sampling: Sampling
    top_logprobs: int | None  # None wants no Logprobs
    next: Next  # the latest answer of `accept`; before the first, what may follow the prompt
    steers: bool  # False promises no mask or forced token except to break a loop, which may lag
    cached_tokens: int  # the engine sets it when it first starts the job

    def accept(self, token: int, logprobs: Logprobs | None = None) -> Next:
        """Take one sampled token. Never raises. After `done` the engine drops the job itself."""

    def fail(self, error: Exception) -> None:
        """End this job alone. The engine drops it itself."""


class StepReport(NamedTuple):
    prefilled: int  # prompt tokens computed, recomputed ones too
    decoded: int  # jobs that were given at least one token


class Engine(Protocol):
    """A loaded model. All methods run on the thread that loaded it."""

    tokenizer: Tokenizer
    lexing: Literal["tokens", "text"]  # how its output reaches the parser
    device: str
    context: int  # the limit of one job
    slots: int

    @property
    def prefill_backlog(self) -> int:
        """Tokens of added jobs that are still to be computed."""

    def add(self, job: Job) -> None:
        """Take one of at most `slots` jobs. A job that finds the KV cache full waits its turn."""

    def step(self) -> StepReport:
        """Do one short piece of work: a token or more for each running job, and some prefill."""

    def drop(self, job: Job) -> None:
        """Forget a job, if it is still there, and keep its prefix for reuse."""

    def embed(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """Return an embedding model's unit vector for one input."""

    def close(self) -> None: ...

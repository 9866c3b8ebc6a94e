"""What the scheduler asks of an engine, and what both know of a request.

An engine holds numbered sequences in its KV cache, and computes and samples what it is told to.
What to run, keep, evict or speculate on is decided in `runner.scheduler`.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from runner.engines.tokenizer import Tokenizer
from runner.errors import InvalidRequest

MTP: Final = "mtp"  # in place of a draft's path: the model's own multi-token prediction layers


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
    pooling: Literal["mean", "cls", "last", "rank"] | None = None  # in place of the GGUF's
    projector: Path | None = None  # the GGUF of a vision encoder
    flash_attention: bool | None = None  # llama.cpp's
    draft: Path | Literal["mtp"] | None = None  # a draft model, or an MTP or EAGLE-3 head
    wired_bytes: int | None = None  # MLX's wired limit


@dataclass(frozen=True)
class MediaSpan:
    """Prompt tokens that stand for an image or a tile of one: computed and cached only whole."""

    start: int
    end: int
    digest: bytes  # of the content, since every image has the same placeholder tokens
    data: Any = field(default=None, compare=False, repr=False)  # what the engine's encoder takes


def outside_media(media: Iterable[MediaSpan], length: int) -> int:
    """`length`, or the start of the span that it would cut."""
    return next((span.start for span in media if span.start < length < span.end), length)


class Image(NamedTuple):
    pixels: NDArray[np.uint8]  # height, width, RGB; upright and opaque
    digest: bytes  # equal only for equal pixels and detail
    low_detail: bool = False  # already scaled down, and not to be tiled


class Vision(Protocol):
    """A model's image input. Safe to use from any thread."""

    def tokenize(self, image: Image) -> tuple[list[int], list[MediaSpan]]:
        """All tokens that take the image's place in a prompt, and the spans within them.

        Nothing is encoded yet. Raises InvalidRequest for an image that the model cannot take.
        """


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
    typical_p: float = 1.0
    repeat_last_n: int | None = None


class Logprobs(NamedTuple):
    chosen: float
    top: Sequence[tuple[int, float]]


class Next(NamedTuple):
    """What may follow. The default is any token."""

    # Already in the request's `tokens`: they are computed, and not handed back.
    forced: tuple[int, ...] = ()
    # For the token sampled after those: bit `id % 32` of word `id // 32` allows it, and ids
    # past the mask's end are not allowed. Valid until the request's next `accept`.
    mask: NDArray[np.int32] | None = None
    done: bool = False


ANYTHING = Next()
DONE = Next(done=True)


class EngineRequest(Protocol):
    """One reply as the scheduler sees it. Hashed by identity, and used on the engine's thread."""

    tokens: list[int]  # the prompt and all that was accepted or forced; only the request writes it
    prompt_length: int
    limit: int  # `tokens` never grows past this length
    media: Sequence[MediaSpan]
    cache_salt: str  # only requests with equal salts share a prefix
    checkpoints: Sequence[int]  # ascending prompt lengths at which later prompts may branch off
    sampling: SamplingParams
    top_logprobs: int | None  # None wants no Logprobs
    next: Next  # the latest answer of `accept`; before the first, what may follow the prompt
    cached_tokens: int  # the scheduler sets it when it first starts the request
    cache_sources: dict[str, int]  # likewise: those tokens by tier (device, ram, disk or peer)
    unscored: int  # so many of the prompt's last tokens still want Logprobs; never the first
    draft_tokens: int  # the scheduler counts those that were verified,
    accepted_draft_tokens: int  # and those that were right, each before its `accept`

    @property
    def guided(self) -> bool:
        """Whether it is likely to force tokens. Any request may, as to break a loop."""

    def accept(self, token: int, logprobs: Logprobs | None = None) -> Next:
        """Take one sampled token. After `done` the scheduler drops the request itself."""

    def accept_prompt(self, logprobs: Sequence[Logprobs]) -> None:
        """Take those of the first unscored tokens. The last call may set `next` to DONE."""

    def fail(self, error: Exception) -> None:
        """End this request alone. The scheduler drops it itself."""


class Chunk(NamedTuple):
    """Successive tokens of one sequence in a step."""

    sequence: int
    start: int  # an index into the sequence's tokens; with M-RoPE, the engine derives positions
    tokens: list[int]
    outputs: int  # how many of the last tokens get logits
    media: MediaSpan | None = None  # the tokens are this span, and the chunk is alone in its plan


class StepPlan(NamedTuple):
    """One forward pass. It is plain data, so that it can be sent to every rank of a model."""

    chunks: list[Chunk]
    # Each chunk's one token is the one last sampled for it, which the host has not seen yet.
    lookahead: bool = False
    # These two change the step's speed, and its results only by rounding.
    flash_attention: bool = True
    padding: int = 0  # rows that are computed and thrown away


@dataclass(frozen=True)
class Capabilities:
    """What an engine can do with the model that it has loaded."""

    vocabulary: int
    sequences: int  # sequence ids, for running requests and cached prefixes

    cache_bytes: int
    token_bytes: int
    sequence_bytes: int = 0  # what a sequence takes from `cache_bytes` besides its tokens
    checkpoint_bytes: int | None = None  # None: checkpoints take from `cache_bytes` too
    shares_cells: bool = False  # a fork takes no memory
    trims_anywhere: bool = True  # False with a sliding window or a recurrent state
    recurrent: bool = False  # not even the last step's tokens can be trimmed
    rollback: int = 0  # but so many can, right after a step that has no other sequence or token
    exports: bool = False  # sequences can be exported and imported
    memory_bytes: int = 0  # weights and KV cache at its largest, with a draft's and an encoder's
    gpu_bytes: int = 0  # the part of that in a GPU's memory

    batch_size: int = 512  # the most tokens in a step
    max_draft_tokens: int = 0  # in a step
    # A step's chunks are padded to the longest, and so are their caches. Prefill then gives no
    # logits, and sequences that decode together take one token each.
    pads: bool = False
    asynchronous: bool = False  # `execute` returns early, and takes lookahead plans
    takes_padding: bool = False
    # The most tokens that a step without flash attention can hold. Its sequences move to a second
    # pool, which takes several only if they can be trimmed anywhere.
    second_pool_tokens: int = 0

    # What the cost model assumes until real steps correct it.
    tile: int = 1  # prefill is efficient in multiples of this many tokens
    efficient_chunk: int = 0  # and at its fastest from this many
    prefill_overhead: float = 4.0  # a prefill step's fixed cost, in tokens
    weight_bytes: int = 1


class CacheFull(Exception):
    """A plan does not fit in the KV cache. Nothing has changed."""


class Checkpoint(Protocol):
    """A copy of the part of a sequence that cannot be trimmed: its window or recurrent state."""

    @property
    def nbytes(self) -> int: ...


class LayoutError(Exception):
    """Tensors that are not this model's: their names, shapes or types differ."""


Sample = tuple[int, Logprobs | None]
# Part of a sequence's state in host memory, in the layout of `runner.engines.kv_layout`.
Tensors = dict[str, NDArray[Any]]


class DraftRow(NamedTuple):
    sequence: int  # the request's, in the model's engine
    request: EngineRequest
    drafted: list[int]  # what has been guessed to follow its tokens


class Draft(Protocol):
    """A draft model or a head. Whatever it computes or raises, no reply changes."""

    needs_states: bool  # of the model, so it can catch up only on the latest tokens
    batch_size: int

    def backlog(self, sequence: int, request: EngineRequest) -> int:
        """The tokens that it must compute before it can predict, or 0 if it cannot."""

    def catch_up(self, sequence: int, request: EngineRequest, count: int) -> None:
        """Compute some of the backlog, but not all."""

    def predict(self, rows: Sequence[DraftRow]) -> NDArray[np.float32]:
        """Logits for each row's next token. Each row is empty, or one longer than last time."""

    def release(self, sequence: int, keep: bool = True) -> None:
        """The sequence's request no longer runs."""


class Engine(Protocol):
    """A loaded model. All methods run on the thread that loaded it."""

    tokenizer: Tokenizer
    lexing: Literal["tokens", "text"]  # how its output reaches the parser
    device: str
    slots: int  # requests that run at once
    context: int  # the limit of one request
    capabilities: Capabilities
    vision: Vision | None  # None reads only text
    draft_model: "Engine | None"
    draft_head: Draft | None

    def execute(self, plan: StepPlan) -> Mapping[int, Exception]:
        """Run a forward pass, and return the sequences that it has ruined. Raises CacheFull."""

    def logits(self) -> NDArray[np.float32]:
        """A row for each output of the last plan. They last until the engine's next call."""

    def sampler(self, request: EngineRequest) -> Any:
        """What `sample` needs for this request."""

    def sample(self, rows: Sequence[tuple[int, Any]]) -> Iterable[Sample | Exception]:
        """Draw from outputs of the last plan, each given by its number and with its sampler.

        An asynchronous engine waits for the device only when the result is iterated.
        """

    def min_length(self, sequence: int, length: int) -> int:
        """The least that a sequence of this length can be trimmed to without a checkpoint."""

    def checkpoint(self, sequence: int) -> Checkpoint: ...

    def fork(self, source: int, target: int, length: int, checkpoint: Any = None) -> bool:
        """Give `target` the first tokens of `source`. If they are one sequence, this trims it.

        Below `min_length`, it needs the checkpoint taken at `length`. False means that there was
        no room, and `target` is empty.
        """

    def free(self, sequence: int) -> None: ...

    def export_tokens(self, sequence: int, start: int, end: int) -> Tensors:
        """Copy out what layers with full attention hold for these tokens.

        Every tensor's first axis is the tokens, so the caller may slice them.
        """

    def export_checkpoint(self, checkpoint: Any, length: int) -> Tensors:
        """Copy out a checkpoint that was taken at this length."""

    def import_tokens(self, sequence: int, start: int, end: int, tensors: Tensors) -> None:
        """Append to a sequence of length `start`. CacheFull and LayoutError change nothing.

        Unless the engine trims anywhere, the sequence can then only be imported into or freed,
        until `import_checkpoint`.
        """

    def import_checkpoint(self, sequence: int, length: int, tensors: Tensors) -> None:
        """Give a sequence of this length its window or recurrent state.

        After CacheFull it may be called again. Raises LayoutError too.
        """

    def embed(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """Return an embedding model's unit vector for one input, or a reranker's one score."""

    def set_threads(self, threads: int) -> None:
        """Compute on this many threads, at most as many as at load."""

    def close(self) -> None: ...


def check_tokens(engine: Engine, tokens: Sequence[int], field: str) -> None:
    """llama.cpp would abort on a bad id, and MLX would read past its embedding table."""
    last = engine.capabilities.vocabulary - 1
    if not 0 < len(tokens) <= engine.context or min(tokens) < 0 or max(tokens) > last:
        raise InvalidRequest(
            f"`{field}` must be 1 to {engine.context} tokens, with ids from 0 to {last}", field
        )

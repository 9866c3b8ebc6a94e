"""Everything that can be measured, by the name that `--only` takes."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.peers import engines, large, routers, sampling
from benchmarks.peers.pairing import Rounds
from benchmarks.peers.setup import Setup


class Row(NamedTuple):
    measure: Callable[[Setup, int], Rounds]
    rounds: int  # by default
    needs: tuple[str, ...]  # of Setup's properties


_LLAMA = ("llama_server", "gguf")
_MLX = ("mlx_weights",)
_SGLANG = ("sglang_python", "tokenizer")
_DRAFT = (*_LLAMA, "draft_target")
_SMOLLM3 = ("llama_server", "smollm3")

ROWS = {
    "deep-4000": Row(partial(engines.deep, model="gguf", depth=4000), 9, _LLAMA),
    "deep-7500": Row(partial(engines.deep, model="gguf", depth=7500), 6, _LLAMA),
    "prose-1": Row(partial(engines.prose, requests=1), 30, _LLAMA),
    "prose-3": Row(partial(engines.prose, requests=3), 12, _LLAMA),
    "prose-8": Row(partial(engines.prose, requests=8), 9, _LLAMA),
    "prose-16": Row(partial(engines.prose, requests=16), 6, _LLAMA),
    "mlx-1": Row(partial(engines.mlx_prose, requests=1), 10, _MLX),
    "mlx-4": Row(partial(engines.mlx_prose, requests=4), 4, _MLX),
    "mlx-16": Row(partial(engines.mlx_prose, requests=16), 2, _MLX),
    "edit": Row(engines.edit, 9, _LLAMA),
    "agents": Row(engines.agents, 5, _LLAMA),
    "cached": Row(engines.cached, 6, _LLAMA),
    "pause": Row(engines.pause, 2, _LLAMA),
    "long": Row(engines.long_reply, 9, ("llama_server", "scripted")),
    "sampling": Row(sampling.measure, 9, ()),
    "relay-256": Row(partial(routers.relay, streams=256), 6, _SGLANG),
    "relay-1000": Row(partial(routers.relay, streams=1000), 6, _SGLANG),
    "first-token": Row(routers.first_token, 6, _SGLANG),
    "memory-worker": Row(engines.worker_memory, 2, _LLAMA),
    "memory-growth": Row(routers.endurance, 1, ()),
    "large-deep": Row(partial(engines.deep, model="smollm3", depth=4000), 5, _SMOLLM3),
    "large-draft-code": Row(partial(engines.drafted, text="code"), 5, _DRAFT),
    "large-draft-prose": Row(partial(engines.drafted, text="prose"), 5, _DRAFT),
    "large-smollm3": Row(partial(large.measure, model="smollm3"), 3, _SMOLLM3),
    "large-gpt-oss": Row(
        partial(large.measure, model="gpt_oss_shapes"), 2, ("llama_server", "gpt_oss_shapes")
    ),
}


def named(wanted: str) -> list[str]:
    """`prose` stands for `prose-1`, `prose-3` and the others."""
    return [name for name in ROWS if f"{name}-".startswith(f"{wanted}-")]

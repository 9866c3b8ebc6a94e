"""The table's lines. Those without a target show what a target's figure costs, or rests on."""

import math

from benchmarks.peers.lines import Line, Score
from benchmarks.peers.routers import DIRECT, SGLANG
from benchmarks.peers.servers import (
    LLAMA,
    LLAMA_DRAFTING,
    LLAMA_NO_FLASH,
    LLAMA_ONE_SLOT,
    LLAMA_SPECULATING,
    MLX_LM,
    TUTTI_PLAIN,
)

_RATE = ("tokens_per_second", "tokens/s")
_PREFILL = "cpu_ms_per_prompt_token"
_NONE = -math.inf
_DEEP = {
    "deep-4000": "After 4,000 tokens",
    "deep-7500": "After 7,500 tokens",
    "large-deep": "SmolLM3-3B: after 4,000 tokens",
}
_LARGE = {"large-smollm3": "SmolLM3-3B", "large-gpt-oss": "gpt-oss-20b's shapes"}


def _llama_servers(
    row: str, title: str, figure: str, unit: str, score: Score, plain: float, speculating: float
) -> list[Line]:
    goals = {LLAMA: plain, LLAMA_SPECULATING: speculating}
    return [Line(row, title, figure, unit, peer, score, least) for peer, least in goals.items()]


# fmt: off
LINES = [
    *(Line(row, title, "decoded_per_second", "tokens/s", peer, Score.RATE, least, cpu=None)
      for row, title in _DEEP.items() for peer, least in ((LLAMA, 1.5), (LLAMA_NO_FLASH, 0.95))),
    *(line for n in (1, 3, 8, 16) for line in
      _llama_servers(f"prose-{n}", f"Prose, {n} at once", *_RATE, Score.RATE, 1, _NONE)),
    *(Line(f"mlx-{n}", f"Prose on MLX, {n} at once", *_RATE, MLX_LM, Score.RATE, at_least=1)
      for n in (1, 4, 16)),
    *_llama_servers("edit", "Code edit", *_RATE, Score.RATE, 1.5, 1),
    Line("edit", "Code edit, share copied", "copied", "%", LLAMA, Score.OURS, cpu=None),
    *(Line("agents", "8 agents, 4 turns each", "seconds", "s", peer, Score.COST, least)
      for peer, least in ((LLAMA, 3), (LLAMA_ONE_SLOT, _NONE))),
    Line("cached", "First token, cold over cached", "speedup", "×", LLAMA, Score.OURS,
         at_least=20, cpu=None),
    Line("cached", "First token, cold", "cold_ms", "ms", LLAMA, Score.COST, 1, cpu=None),
    Line("cached", "First token, cached", "cached_ms", "ms", LLAMA, Score.COST, cpu=None),
    Line("pause", "Longest pause beside a long prompt", "pause_ms", "ms", LLAMA, Score.COST,
         at_least=1, cpu=None),
    Line("pause", "That prompt's first token", "first_token_ms", "ms", LLAMA, Score.COST,
         cpu=_PREFILL),
    *_llama_servers("long", "One fast stream (scripted model)", *_RATE, Score.RATE, 0.9, _NONE),
    Line("sampling", "Sampling 200,000 logits, top-k and top-p", "top_k_ms", "ms", None, Score.OURS,
         at_most=0.25, cpu=None),
    Line("sampling", "Sampling them with top-p alone", "top_p_ms", "ms", None, Score.OURS,
         cpu=None),
    *(line for n in (256, 1000) for line in (
        Line(f"relay-{n}", f"Coordinator CPU per token, {n:,} streams", "cpu_us_per_token", "µs",
             SGLANG, Score.COST, at_least=1, cpu=None),
        Line(f"relay-{n}", f"Relayed, {n:,} streams", *_RATE, SGLANG, Score.RATE, cpu=None),
    )),
    Line("first-token", "First token's delay, 256 streams", "short_ms", "ms", DIRECT, Score.EXCESS,
         at_most=3, cpu=None),
    Line("first-token", "First token's delay, 256 streams", "short_ms", "ms", SGLANG, Score.COST,
         cpu=None),
    Line("first-token", "The delay at 50,000 tokens", "longest_ms", "ms", SGLANG, Score.COST,
         cpu=None),
    Line("first-token", "That delay over a straight line's", "growth", "×", SGLANG, Score.OURS,
         at_most=1.5, cpu=None),
    Line("memory-worker", "Worker's memory", "worker_mb", "MB", LLAMA, Score.EXCESS,
         at_most=150, cpu=None),
    Line("memory-worker", "Memory with supervisor and coordinator", "total_mb", "MB", LLAMA,
         Score.EXCESS, cpu=None),
    Line("relay-1000", "Coordinator's memory, 1,000 streams", "mb", "MB", SGLANG, Score.OURS,
         at_most=100, cpu=None),
    Line("memory-growth", "Its growth over 100,000 requests", "grown_mb", "MB", None, Score.OURS,
         at_most=5, cpu=None),
    *(Line(f"large-draft-{text}", f"SmolLM2-1.7B with a draft: {text}", *_RATE, peer, Score.RATE,
           least)
      for text in ("code", "prose")
      for peer, least in ((LLAMA_DRAFTING, 1), (TUTTI_PLAIN, 0.97), (LLAMA, _NONE))),
    *(line for row, name in _LARGE.items() for line in (
        Line(row, f"{name}: start to first token, over 1.2× the peer's", "start_s", "s", LLAMA,
             Score.EXCESS, at_most=2, cpu=None, allowance=1.2),
        Line(row, f"{name}: prefill", "prefill", "tokens/s", LLAMA, Score.RATE, 0.97, cpu=None),
        Line(row, f"{name}: decoding", "decode", "tokens/s", LLAMA, Score.RATE, 0.97, cpu=None),
        Line(row, f"{name}: worker's memory", "worker_mb", "MB", LLAMA, Score.EXCESS,
             at_most=250, cpu=None),
    )),
]
# fmt: on

"""Which device holds which layer.

llama.cpp keeps the first layers on the CPU, and deals the rest to its devices in order, with the
output matrix as one more layer at the end. A layer's KV cache lives where the layer does.
"""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from runner.engines.interface import EngineSettings
from runner.engines.llamacpp.footprint import Footprint


@dataclass(frozen=True)
class MemoryBudget:
    """Bytes that weights and KV cache may take, with compute buffers already set aside."""

    host: int
    local: tuple[int, ...] = ()  # on each GPU here
    remote: tuple[int, ...] = ()  # on each shard's devices
    dedicated: bool = False  # the GPUs here have memory of their own

    @property
    def devices(self) -> tuple[int, ...]:
        """Shards come first, so that logits are computed here and never cross the network."""
        return self.remote + self.local

    @property
    def offloaded(self) -> int:
        return sum(self.devices)

    @property
    def here(self) -> int:
        """On this machine's fastest processors."""
        return sum(self.local) or self.host

    @property
    def total(self) -> int:
        if self.dedicated:
            return self.host + self.offloaded
        return max(self.host, self.here) + sum(self.remote)

    def less(self, size: int) -> "MemoryBudget":
        """What is left once something else lies on the first GPU here, or else on the host."""
        if not self.local:
            return replace(self, host=max(0, self.host - size))
        return replace(self, local=(max(0, self.local[0] - size), *self.local[1:]))

    def shrunk(self, share: float, reserved: int = 0) -> "MemoryBudget":
        """A share of each device's memory, less what is `reserved` on it."""

        def scale(sizes: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(max(0, int(size * share) - reserved) for size in sizes)

        host = self.host if self.local else int(self.host * share)
        return replace(self, host=host, local=scale(self.local), remote=scale(self.remote))


class Placement(NamedTuple):
    layers: tuple[int, ...] = ()  # how many each of `MemoryBudget.devices` takes
    cpu_moe: int = 0  # this many first layers keep their experts on the CPU
    output_on_host: bool = False


def place(
    settings: EngineSettings, model: Footprint, cache_bytes: int, memory: MemoryBudget
) -> Placement:
    """Offload as much as fits. Experts leave first, as a token uses only a few of them."""
    if not memory.devices:
        return Placement()
    count = len(model.layers)
    output_on_host = not memory.local
    wanted = count + 1
    if settings.gpu_layers is not None and settings.gpu_layers >= 0:
        wanted = min(wanted, settings.gpu_layers)

    if settings.cpu_moe is not None:
        choices = [count if settings.cpu_moe < 0 else min(settings.cpu_moe, count)]
    elif memory.local and model.has_experts:
        choices = list(range(count + 1))
    else:
        choices = [0]
    for cpu_moe in choices:
        costs = [
            layer.dense + (layer.experts if index >= cpu_moe else 0) + cache_bytes // count
            for index, layer in enumerate(model.layers)
        ]
        costs = [*costs, 0 if output_on_host else model.output][count + 1 - wanted :]
        layers = _fill(costs, memory.devices)
        if sum(layers) == wanted:
            break

    if settings.gpu_layers is None and output_on_host:
        # A head without a GPU holds its share like any member, beginning with both matrices.
        matrices = model.input + (0 if model.tied else model.output)
        layers = _divide([matrices, *costs], (memory.host, *memory.remote))[1:]
        layers = layers if sum(layers) <= wanted else _divide(costs, memory.remote)
    elif sum(layers) < wanted:
        layers = layers if settings.gpu_layers is None else _divide(costs, memory.devices)
    elif memory.remote and _fits(shares := _divide(costs, memory.devices), costs, memory.devices):
        layers = shares  # with room to spare, every member takes a share
    return Placement(layers, cpu_moe, output_on_host)


def memory_use(
    model: Footprint, cache_bytes: int, placement: Placement, memory: MemoryBudget
) -> tuple[int, int]:
    """Bytes in all, and in the GPUs here, which hold the last layers."""
    count, here = len(model.layers), sum(placement.layers[len(memory.remote) :])
    layers = list(enumerate(model.layers))[count + 1 - here :]
    on_gpu = model.output * bool(here) + (
        cache_bytes if here > count else cache_bytes * len(layers) // max(count, 1)
    )
    on_gpu += sum(layer.dense + layer.experts * (n >= placement.cpu_moe) for n, layer in layers)
    # Beside a GPU the token embeddings are mapped, and only the rows in use take memory.
    return (model.weights if here else model.file_bytes) + cache_bytes, on_gpu


def _fill(costs: list[int], capacities: tuple[int, ...]) -> tuple[int, ...]:
    """From the last layer back, until each device is full."""
    left, counts = list(costs), []
    for memory in reversed(capacities):
        before = len(left)
        while left and left[-1] <= memory:
            memory -= left.pop()
        counts.append(before - len(left))
    return tuple(reversed(counts))


def _fits(counts: tuple[int, ...], costs: list[int], capacities: tuple[int, ...]) -> bool:
    spans = pairwise(accumulate(counts, initial=0))
    return all(sum(costs[a:b]) <= memory for (a, b), memory in zip(spans, capacities, strict=True))


def _divide(costs: list[int], capacities: tuple[int, ...]) -> tuple[int, ...]:
    """In proportion to the capacities. A layer goes to the member whose share holds its middle."""
    shares = [max(1, memory) for memory in capacities]
    ends = [end * sum(costs) / sum(shares) for end in accumulate(shares[:-1])]
    counts = [0] * len(capacities)
    for cost, reached in zip(costs, accumulate(costs), strict=True):
        counts[sum(reached - cost / 2 > end for end in ends)] += 1
    return tuple(counts)

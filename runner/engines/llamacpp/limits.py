"""Slots, context and the KV pool, suited to the model and the memory."""

from typing import NamedTuple

from runner.engines.interface import EngineSettings
from runner.engines.llamacpp.footprint import Footprint
from runner.engines.llamacpp.offload import MemoryBudget, Placement, place
from runner.errors import RunnerError

BATCH_SIZE = 512
# Compute buffers for each further token of a batch: its attention mask and activations.
_BATCH_TOKEN_BYTES = 512 << 10
_LARGE_CARD = 13 << 30
_SLOTS = 16
_MAX_SEQUENCES = 256  # llama.cpp's limit
_CELL_BLOCK = 256  # llama.cpp rounds the pool up to this
_MIN_CONTEXT, _USEFUL_CONTEXT = 4096, 8192
_SECOND_CONVERSATION = 32768
_CELLS_PER_SLOT = 1024
_LONGEST_EMBEDDING = 8192  # an input is one batch, and attention over it is quadratic in memory


class Limits(NamedTuple):
    slots: int
    context: int
    cells: int
    sequences: int  # the slots, more for idle prefixes, and a spare one for exports and imports
    checkpoint_bytes: int = 0
    batch_size: int = BATCH_SIZE
    second_cells: int = 0  # for a second pool, which computes without flash attention
    hidden: tuple[int, ...] = ()  # a head reads these layers' inputs; one past the last: the output
    rollback: int = 0  # draft tokens that a recurrent state can take back


def plan_memory(
    settings: EngineSettings, model: Footprint, memory: MemoryBudget
) -> tuple[Limits, Placement]:
    """Each prefill step uploads the experts that are on the host, so it takes a large batch."""

    def plan(batch_size: int) -> tuple[Limits, Placement]:
        left = memory.shrunk(1, max(0, batch_size - BATCH_SIZE) * _BATCH_TOKEN_BYTES)
        limits = choose_limits(settings, model, left)
        cache_bytes = model.cache_bytes(limits.cells, limits.sequences)
        # Each running request decodes a token in every step.
        size = limits.context if model.embedding else max(batch_size, limits.sequences + 1)
        return limits._replace(batch_size=size), place(settings, model, cache_bytes, left)

    limits, placement = plan(settings.batch_size or BATCH_SIZE)
    if uploads_experts(model, memory, placement) and not settings.batch_size:
        return plan(4096 if min(memory.local) >= _LARGE_CARD else 2048)
    return limits, placement


def uploads_experts(model: Footprint, memory: MemoryBudget, placement: Placement) -> bool:
    return memory.dedicated and model.has_experts and placement.cpu_moe > 0


def choose_limits(settings: EngineSettings, model: Footprint, memory: MemoryBudget) -> Limits:
    wanted = settings.context or model.trained_context or _MIN_CONTEXT
    if model.embedding:
        context = min(wanted, model.trained_context, settings.context or _LONGEST_EMBEDDING)
        return Limits(settings.slots or _SLOTS, context, context, 1)

    checkpoint_bytes = memory.host // 8
    budget = _budget(model, memory, settings.cpu_moe or 0)
    if settings.cache_bytes is not None:
        checkpoint_bytes = settings.cache_bytes // 4 if model.per_sequence else 0
        budget = settings.cache_bytes - checkpoint_bytes
    slots, sequences = _count_sequences(settings.slots, budget // 2 // max(1, model.per_sequence))
    affordable = (budget - sequences * model.per_sequence) // max(1, model.per_token)
    if not model.per_token:
        affordable = slots * wanted

    if settings.cache_bytes is None:
        least = settings.context or min(wanted, _MIN_CONTEXT)
        cells = min(affordable, _useful_cells(wanted, slots, affordable, memory))
        available = max(budget, memory.total - model.weights) if settings.context else None
    else:
        least = settings.context or min(wanted, _CELL_BLOCK)
        cells = min(affordable, sequences * wanted)
        available = budget
    cells = max(least, cells // _CELL_BLOCK * _CELL_BLOCK)
    needed = model.cache_bytes(least, sequences)
    if available is not None and needed > available:
        raise RunnerError(
            f"a context of {least} tokens with {slots} slots needs {needed / 1e6:,.0f} MB of KV "
            f"cache, and {max(0, available) / 1e6:,.0f} MB is available: lower --context or "
            "--slots, or allow more memory"
        )
    context, second = min(wanted, cells), 0
    if _may_have_second_pool(settings, model, memory):
        bounded = settings.cache_bytes is not None
        room = budget if bounded else memory.total - model.weights
        spare = (room - (sequences + 2) * model.per_sequence) // model.per_token
        if bounded and spare >= 3 * context:  # that leaves room for two conversations besides
            cells = max(context, min(cells, (spare - context) // _CELL_BLOCK * _CELL_BLOCK))
        second = max(0, min(context, (spare - cells) // (1 if bounded else 2)))
    return Limits(slots, context, cells, sequences, checkpoint_bytes, second_cells=second)


def _may_have_second_pool(settings: EngineSettings, model: Footprint, memory: MemoryBudget) -> bool:
    """A GPU's flash attention has a kernel for few tokens, and its memory is too scarce."""
    automatic = settings.flash_attention is None
    return automatic and model.resizable and model.per_token > 0 and not memory.devices


def _budget(model: Footprint, memory: MemoryBudget, cpu_moe: int) -> int:
    """Memory that other programs also use gives half of what the weights leave; a card, all."""
    # Apple's GPU tells its limit, and not what other programs have left of the memory.
    fast = (
        memory.offloaded if memory.dedicated else sum(memory.remote) + min(memory.host, memory.here)
    )
    spare = fast - model.weights
    if memory.dedicated:
        spare += sum(layer.experts for layer in model.layers[: cpu_moe if cpu_moe >= 0 else None])
        # Layers are dealt whole, so each further device may leave room for nearly one unused.
        largest = max(map(sum, model.layers)) + max(0, spare) // len(model.layers)
        spare -= (len(memory.devices) - 1) * largest
        # A dense layer on the CPU slows every token, which a longer context is not worth.
        if not model.has_experts and spare >= model.cache_bytes(_USEFUL_CONTEXT, 2):
            return spare
    # Where the weights alone fill the devices, some of them make way.
    return max(spare if memory.dedicated else spare // 2, fast // 6)


def _count_sequences(slots: int | None, affordable: int) -> tuple[int, int]:
    slots = slots or max(1, min(_SLOTS, affordable * 2 // 3))
    if slots > _MAX_SEQUENCES:
        raise RunnerError(f"llama.cpp runs at most {_MAX_SEQUENCES} slots: lower --slots")
    idle = max(1, min(affordable - slots - 1, max(_SLOTS, slots)))
    return slots, min(slots + idle + 1, _MAX_SEQUENCES)


def _useful_cells(context: int, slots: int, affordable: int, memory: MemoryBudget) -> int:
    """Idle prefixes fill any pool in time, so it is no larger than a busy node needs."""
    cells = max(context + min(context, _SECOND_CONVERSATION), slots * _CELLS_PER_SLOT)
    # A card's other half is left for another model.
    return max(cells, min(slots * context, affordable // 2)) if memory.dedicated else cells

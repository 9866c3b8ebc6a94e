"""Whether a model fits this machine, and which one a bare `runner` serves."""

import shlex

from runner.engines.machine import Device
from runner.errors import RunnerError
from runner.models.catalog import Catalog
from runner.models.files import download_size, path_on_disk, weights_size
from runner.models.metadata import ModelKind, read_metadata
from runner.models.progress import GB, format_size
from runner.models.spec import ModelSpec, catalog_specs, parse_spec

STARTER = "SmolLM2-135M-Instruct"
# Beside the weights: compute buffers, and a KV cache for a few thousand tokens.
_OVERHEAD_RATIO = 0.05
_OVERHEAD_BYTES = 300_000_000


def known_need(spec: ModelSpec) -> int | None:
    """Bytes of memory, if that can be told without the network."""
    card = spec.card
    if card and card.memory_gb and card.source_for(spec.engine) == spec.source:
        return round(card.memory_gb * GB)
    return _with_overhead(weights_size(path)) if (path := path_on_disk(spec)) else None


def memory_need(spec: ModelSpec) -> int:
    return known_need(spec) or _with_overhead(download_size(spec))


def check_fit(spec: ModelSpec, device: Device) -> None:
    if (need := memory_need(spec)) > device.memory_total:
        raise RunnerError(
            f"{spec.name} needs about {format_size(need)} of memory, and this machine has "
            f"{format_size(device.memory_total)} ({device.name}): choose a smaller model "
            "(`runner models`), or pass --ignore-fit to try anyway"
        )


def default_spec(catalog: Catalog, engine: str, device: Device) -> tuple[ModelSpec, str]:
    """The best chat model on disk, or else the starter model and a hint of a better one."""
    fitting = [
        spec
        for spec in catalog_specs(catalog, engine)
        if spec.card and spec.card.rank >= 0
        if (need := known_need(spec)) and need <= device.memory_total
    ]
    if best := next(filter(_can_chat_now, fitting), None):
        return best, ""
    hint = ""
    if better := next((spec for spec in fitting if spec.card and spec.card.reasons), None):
        cards = ["--cards", str(catalog.folder)] if catalog.folder else []
        command = shlex.join(["runner", "--engine", engine, *cards, "--model", better.name])
        hint = f"The best reasoning model that fits this machine: {command}"
    return parse_spec(STARTER, catalog, engine), hint


def _can_chat_now(spec: ModelSpec) -> bool:
    path = path_on_disk(spec)
    try:
        return path is not None and read_metadata(path).kind is ModelKind.GENERATION
    except RunnerError:
        return False


def _with_overhead(weights: int) -> int:
    return round(weights * (1 + _OVERHEAD_RATIO)) + _OVERHEAD_BYTES

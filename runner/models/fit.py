"""Whether a model fits this machine, and which one a bare `runner` serves."""

import shlex

from runner.engines.machine import Device
from runner.errors import RunnerError
from runner.models.catalog import Catalog
from runner.models.facts import weights_size
from runner.models.files import download_size, local_files, stored_path
from runner.models.sizes import GB, format_size
from runner.models.spec import ModelSpec, card_source, parse_spec

STARTER = "SmolLM2-135M-Instruct"
# Beside the weights: compute buffers, and a KV cache for a few thousand tokens.
_WORKING_SHARE = 0.1
_WORKING_BYTES = 300_000_000


def memory_need(spec: ModelSpec) -> int:
    """Bytes. Asks Hugging Face only if the weights are not here and no card gives the figure."""
    card = spec.card
    if card and card.memory_gb and card_source(card, spec.engine) == spec.source:
        return round(card.memory_gb * GB)
    path = files.path if (files := local_files(spec)) else stored_path(spec)
    size = weights_size(path) if path else download_size(spec)
    return round(size * (1 + _WORKING_SHARE)) + _WORKING_BYTES


def known_need(spec: ModelSpec) -> int | None:
    """`memory_need`, if it can be told without the network."""
    stated = (
        spec.card and spec.card.memory_gb and card_source(spec.card, spec.engine) == spec.source
    )
    return memory_need(spec) if stated or local_files(spec) else None


def check_fit(spec: ModelSpec, device: Device) -> None:
    if (need := memory_need(spec)) > device.memory_total:
        raise RunnerError(
            f"{spec.name} needs about {format_size(need)} of memory, and this machine has "
            f"{format_size(device.memory_total)} ({device.name}): choose a smaller model "
            "(`runner models`), or pass --ignore-fit to try anyway"
        )


def default_spec(catalog: Catalog, engine: str, device: Device) -> tuple[ModelSpec, str]:
    """The best chat model on disk, or else the starter; and with the starter, how to do better."""
    fitting = [
        spec
        for spec in catalog.specs(engine)
        if spec.card and spec.card.rank >= 0
        if (need := known_need(spec)) and need <= device.memory_total
    ]
    on_disk = next(filter(local_files, fitting), None)
    spec = on_disk or parse_spec(STARTER, catalog, engine)
    better = next((other for other in fitting if other.card and other.card.reasons), None)
    if spec.name != STARTER or not better:
        return spec, ""
    command = shlex.join(["runner", "--engine", engine, "--model", better.name])
    return spec, f"The best reasoning model that fits this machine: {command}"

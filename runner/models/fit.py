"""Whether a model fits this machine, and which one a bare `runner` serves."""

import math
import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from runner.engines.machine import Device, host_memory, is_apple_silicon
from runner.errors import RunnerError
from runner.models import convert, filenames
from runner.models.catalog import Catalog
from runner.models.files import explaining_draft, path_on_disk, select_gguf, stored_path
from runner.models.folder import ModelFolder
from runner.models.metadata import ModelKind, read_metadata, weight_files
from runner.models.progress import GB, format_size
from runner.models.projector import card_projector, planned_projector, repo_projector
from runner.models.source import parse_source
from runner.models.spec import ModelSpec, catalog_specs, parse_spec

STARTER = "SmolLM2-135M-Instruct"
# Beside the weights: compute buffers, and a KV cache for a few thousand tokens.
_OVERHEAD_RATIO = 0.05
_OVERHEAD_BYTES = 300_000_000


def known_need(spec: ModelSpec) -> int | None:
    """Bytes of memory, if that can be told without the network."""
    need = _known_own_need(spec)
    draft = _known_own_need(spec.draft_spec) if spec.draft_spec else 0
    return need + (draft or 0) if need else None


def _known_own_need(spec: ModelSpec) -> int | None:
    card, path = spec.card, path_on_disk(spec)
    # A damaged file is reported when it is fetched, with its cure.
    with suppress(RunnerError):
        if card and card.memory_gb and card.source_for(spec.engine) == spec.source:
            return round(card.memory_gb * GB) + (_float32_growth(spec, path) if path else 0)
        if path and spec.needs_gguf and path.is_dir():
            text = ModelFolder(path).parameters - _encoder_parameters(path)
            return _with_overhead(text * _bits(spec) / 8 + _projector_size(spec))
        if path:
            size = sum(file.stat().st_size for file in weight_files(path) if file.exists())
            return _with_overhead(size + _float32_growth(spec, path) + _projector_size(spec))
        if card and card.parameters and parse_source(card.repo or "").same_location(spec.source):
            return _with_overhead(card.parameters * _bits(spec) / 8)
    return _with_overhead(0) if path else None


def memory_need(spec: ModelSpec) -> int:
    """On this machine, which may hold only a part of the model."""
    whole = _whole_need(spec)
    on_each = min(_with_overhead(_embedding_size(spec)), whole) if spec.ranks > 1 else whole
    with explaining_draft(spec):
        draft = _whole_need(spec.draft_spec) if spec.draft_spec else 0
    return on_each + (whole - on_each) // spec.ranks + draft


def _whole_need(spec: ModelSpec) -> int:
    if need := _known_own_need(spec):
        return need
    # For a path, this says what it lacks.
    if stored_path(spec):
        return _with_overhead(0)
    return _with_overhead(_loaded_size_of_repo(spec) + _size_of_cards_projector(spec))


def check_fit(spec: ModelSpec, device: Device) -> None:
    if (need := memory_need(spec)) > device.memory_total:
        part, hint = "", _llamacpp_hint(spec, need)
        if spec.ranks > 1:
            part, hint = f" on each of {spec.ranks} machines", "name more --shards, "
        if draft := spec.draft_spec:
            part, hint = f"{part} with its draft {draft.name}", f"{hint}pass --draft none, "
        raise RunnerError(
            f"{spec.name} needs about {format_size(need)} of memory{part}, and this machine has "
            f"{format_size(device.memory_total)} ({device.name}): {hint}"
            "choose a smaller model (`runner models`), or pass --ignore-fit to try anyway"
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


def _llamacpp_hint(spec: ModelSpec, need: int) -> str:
    """MLX must hold a whole model on its device, where llama.cpp can use all of the memory."""
    source = spec.card and spec.card.source_for("llamacpp")
    if source:
        need = known_need(replace(spec, engine="llamacpp", source=source)) or need
    if spec.needs_gguf or need > host_memory()[0]:
        return ""
    return (
        f"serve {'it' if source else 'a GGUF of it'} with --engine llamacpp, where --cpu-moe keeps "
        "a model's experts on the CPU; or "
    )


def _can_chat_now(spec: ModelSpec) -> bool:
    path = path_on_disk(spec)
    try:
        return path is not None and read_metadata(path).kind is ModelKind.GENERATION
    except RunnerError:
        return False


def _uses_float32(spec: ModelSpec) -> bool:
    """On a CPU, MLX widens every half-precision tensor."""
    return spec.engine == "mlx" and not is_apple_silicon()


def _bits(spec: ModelSpec) -> float:
    """For each parameter of half-precision safetensors, once they are loaded."""
    if spec.needs_gguf:
        return convert.BITS[convert.target_type(spec.source.quant)]
    return 32 if _uses_float32(spec) else 16


def _float32_growth(spec: ModelSpec, path: Path) -> int:
    tensors = ModelFolder(path).tensors.values() if _uses_float32(spec) else ()
    return sum(2 * math.prod(tensor.shape) for tensor in tensors if tensor.dtype.endswith("F16"))


def _encoder_parameters(folder: Path) -> int:
    tensors = ModelFolder(folder).tensors.items()
    return sum(math.prod(t.shape) for n, t in tensors if n.startswith(convert.VISION_PREFIXES))


def _projector_size(spec: ModelSpec) -> int:
    """Of a model whose own files are on disk."""
    if not (stored := stored_path(spec)) or not (path := planned_projector(spec, stored)):
        return 0
    if path.is_file():
        return path.stat().st_size
    return 2 * _encoder_parameters(stored) if stored.is_dir() else 0  # it is converted to F16


def _size_of_cards_projector(spec: ModelSpec) -> int:
    from runner.models import hub

    if not (source := card_projector(spec)):
        return 0
    if isinstance(place := source.location, str):
        sizes = hub.list_repo(place)
    elif place.is_file():
        return place.stat().st_size
    else:
        sizes = {name: (place / name).stat().st_size for name in filenames.list_folder(place)}
    return sizes.get(filenames.projector_file(sizes, source.quant) or "", 0)


def _embedding_size(spec: ModelSpec) -> int:
    """Of the input and output embeddings, which every rank holds whole. 0 if not on disk."""
    path, half = path_on_disk(spec), 4 if _uses_float32(spec) else 2
    with suppress(RunnerError):
        return sum(
            math.prod(tensor.shape) * (half if tensor.dtype.endswith("F16") else 4)
            for name, tensor in (ModelFolder(path).tensors if path else {}).items()
            if "embed_tokens" in name or "lm_head" in name
        )
    return 0


def _loaded_size_of_repo(spec: ModelSpec) -> float:
    from runner.models import hub

    sizes = hub.list_repo(repo := str(spec.source.location))
    if parts := select_gguf(spec, sizes):
        projector = repo_projector(spec, sizes, parts[0])
        return sum(sizes.get(name, 0) for name in [*parts, projector or ""])
    filenames.settings_files(sizes, repo)
    size = sum(sizes.get(name, 0) for name in filenames.safetensors_files(sizes))
    if _uses_float32(spec):
        folder = ModelFolder(hub.download(repo, ["config.json"], lambda *_: None, refresh=False))
        dtypes = (folder.config.get("dtype"), folder.config.get("torch_dtype"))
        if folder.is_quantized or "float32" in dtypes:
            return size
    return size * _bits(spec) / 16


def _with_overhead(weights: float) -> int:
    return round(weights * (1 + _OVERHEAD_RATIO)) + _OVERHEAD_BYTES

"""What deleting a model would free, in Tutti's own cache and in Hugging Face's."""

import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import constants

from runner.errors import RunnerError
from runner.models import convert, filenames, hub
from runner.models.spec import ModelSpec


@dataclass(frozen=True)
class Removal:
    path: Path
    size: int
    what: str
    delete: Callable[[], object]
    shared: bool = False  # Tutti is not known to have downloaded it


def plan_removal(specs: Sequence[ModelSpec]) -> list[Removal]:
    """Nothing outside those two caches is ever part of it."""
    removals: list[Removal] = []
    repos: dict[str, list[ModelSpec]] = {}
    for spec in specs:
        if isinstance(place := spec.source.location, Path):
            removals += _conversions(place, spec.source.quant)
        else:
            repos.setdefault(place, []).append(spec)
    for repo, wanted in repos.items():
        removals += _in_repo(repo, {spec.source.quant for spec in wanted})
    return list({removal.path: removal for removal in removals}.values())


def _conversions(folder: Path, quant: str) -> list[Removal]:
    """With `quant`, only that one if there are others."""
    made = _converted_files(folder)
    if quant and _has_other_conversions(folder, {quant}):
        made = [path for path in made if f"-{quant.upper()}-" in path.name]
    return [Removal(path, path.lstat().st_size, "converted", path.unlink) for path in made]


def _converted_files(folder: Path) -> list[Path]:
    with suppress(RunnerError):
        place = convert.cache_path(folder, "").parent
        return sorted(path for path in place.glob("*") if path.suffix in (".gguf", ".partial"))
    return []


def _has_other_conversions(folder: Path, quants: Collection[str]) -> bool:
    others = convert.BITS.keys() - {quant.upper() for quant in quants}
    made = _converted_files(folder)
    return any(f"-{quant}-" in path.name for path in made for quant in others)


def _in_repo(repo: str, quants: set[str]) -> Iterator[Removal]:
    """An empty quantization is every one."""
    chosen: set[Path] = set()
    weights_remain = False
    for folder, _ in hub.snapshots(repo):
        names = filenames.list_folder(folder) if folder.is_relative_to(hub.storage(repo)) else []
        yield from (each for quant in quants for each in _conversions(folder, quant))
        wanted = _gguf_names(names, quants)
        is_needed = filenames.model_ggufs(names) or _has_other_conversions(folder, quants)
        if "" in quants or not is_needed:
            wanted |= set(filenames.safetensors_model(names))
        chosen |= {folder / name for name in wanted}
        weights_remain |= any(filenames.is_weights(name) for name in set(names) - wanted)
    yield from _downloads(repo, chosen)
    if not (chosen and weights_remain):
        for path in hub.unlinked_blobs(repo):
            ours = hub.was_downloaded(path)
            yield Removal(path, path.stat().st_size, "unfinished", path.unlink, not ours)


def _gguf_names(names: list[str], quants: set[str]) -> set[str]:
    """The projector goes with the last model that uses it."""
    every = {name for name in names if filenames.is_gguf(name)}
    wanted = {name for quant in quants for name in filenames.gguf_files(names, quant)} & every
    last = wanted and wanted >= set(filenames.model_ggufs(names))
    return every if "" in quants or last else wanted


def _downloads(repo: str, paths: set[Path]) -> Iterator[Removal]:
    """The library deletes them, since it knows what else shares their data."""
    if not paths:
        return
    cache = hf.scan_cache_dir(constants.HF_HUB_CACHE)
    links = {path.parent.resolve() / path.name for path in paths}
    by_blob: dict[Path, list[hf.CachedFileInfo]] = {}
    for each in cache.repos:
        for file in (file for revision in each.revisions for file in revision.files):
            if file.file_path in links:
                by_blob.setdefault(file.blob_path, []).append(file)
    if not by_blob:
        raise RunnerError(f"{hub.storage(repo)} is damaged: delete that folder by hand")
    for blob, files in sorted(by_blob.items(), key=lambda item: item[1][0].file_path):
        plan = cache.delete_files(*files)
        delete = partial(_delete, repo, plan)
        size, ours = plan.expected_freed_size, hub.was_downloaded(blob)
        yield Removal(files[0].file_path, size, "downloaded", delete, not ours)


def _delete(repo: str, plan: hf.DeleteCacheStrategy) -> None:
    plan.execute()
    storage = hub.storage(repo)
    if not any(
        path.is_file() for part in ("blobs", "snapshots") for path in (storage / part).rglob("*")
    ):
        shutil.rmtree(storage)

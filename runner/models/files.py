"""Turns a spec into files on this machine that its engine can load."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from runner.errors import RunnerError
from runner.models import convert, layout
from runner.models.card import Card
from runner.models.folder import Folder
from runner.models.metadata import read_facts, weights_size
from runner.models.progress import Progress, shown
from runner.models.spec import ModelSpec, card_source


@dataclass(frozen=True)
class ModelFiles:
    name: str
    path: Path  # a GGUF (its first part, if it has several) or a safetensors folder
    card: Card | None = None


def fetch(spec: ModelSpec, progress: Progress | None = None, refresh: bool = False) -> ModelFiles:
    """Download and convert whatever is missing, and check that the result is whole.

    Without `progress`, the download is shown to the operator. `refresh` takes the repo's newest
    files in the place of older or damaged ones.
    """
    path = None if refresh and spec.source.is_repo else stored_path(spec)
    if not path:
        with nullcontext(progress) if progress else shown(spec.name) as report:
            path = _download(spec, report, refresh)
    try:
        embeds = read_facts(path).embedding_size
    except RunnerError as error:
        if spec.source.is_repo:
            cure = f"runner pull --refresh --engine {spec.engine} {spec.source}"
            raise RunnerError(f"{error} (`{cure}`)") from error
        raise
    if embeds and not spec.needs_gguf:
        raise RunnerError(f"{spec.name} is an embedding model: serve it with --engine llamacpp")
    if spec.needs_gguf and path.is_dir():
        with _naming_a_gguf(spec):
            path = convert.convert(path, spec.source.quant, spec.name)
    return ModelFiles(spec.name, path, spec.card)


def local_files(spec: ModelSpec) -> ModelFiles | None:
    """The model, if it can be loaded with no download and no conversion."""
    path = path_on_disk(spec)
    if not path or (spec.needs_gguf and path.is_dir()):
        return None
    return ModelFiles(spec.name, path, spec.card)


def path_on_disk(spec: ModelSpec) -> Path | None:
    """What can be served with no network: the conversion if it is made, or else the source."""
    with suppress(RunnerError):
        path = stored_path(spec)
        if path and spec.needs_gguf and path.is_dir():
            converted = convert.cached_path(path, spec.source.quant)
            return converted if converted.exists() else path
        return path
    return None


def stored_path(spec: ModelSpec) -> Path | None:
    """The source's own files, unconverted, if they are all on this machine."""
    place = spec.source.location
    if isinstance(place, Path):
        return _local_path(spec, place)
    from runner.models import hub

    for folder, names in hub.snapshots(place):
        with suppress(RunnerError):
            needed = _select(spec, names)
            if all((folder / name).is_file() for name in needed):
                return _entry(folder, needed)
    return None


def download_size(spec: ModelSpec) -> int:
    """Ask Hugging Face how large the repo's weights are. A path says what it lacks."""
    if isinstance(place := spec.source.location, Path):
        return weights_size(_local_path(spec, place))
    from runner.models import hub

    sizes = hub.list_repo(place)
    return sum(sizes.get(name, 0) for name in _select(spec, sizes) if layout.is_weights(name))


def _local_path(spec: ModelSpec, place: Path) -> Path:
    if place.is_dir():
        return _in_folder(spec, place)
    if not place.exists():
        raise RunnerError(f"{place}: no such file or folder")
    if place.suffix == ".safetensors" or not spec.needs_gguf:
        raise RunnerError(f"{place} is one file of a model: name its folder instead")
    if spec.source.quant:
        raise RunnerError(f"{place} is already a GGUF: leave out :{spec.source.quant}")
    return place.with_name(layout.shards(place.name)[0])


def _in_folder(spec: ModelSpec, folder: Path) -> Path:
    names = layout.list_folder(folder)
    if spec.needs_gguf:
        models = layout.gguf_models(names)
        if len(models) > 1 and not spec.source.quant:
            raise RunnerError(f"{folder} holds several models ({', '.join(models)}): name one file")
        if not models and "config.json" in names:
            with _naming_a_gguf(spec):
                convert.architecture_of(Folder(folder))
    return _entry(folder, _select(spec, names))


def _select(spec: ModelSpec, names: Collection[str]) -> list[str]:
    place, quant = spec.source.location, spec.source.quant
    if spec.needs_gguf:
        if parts := layout.gguf_files(names, quant):
            return parts
        if (others := layout.quantizations(names)) and not layout.safetensors_files(names):
            raise RunnerError(f"{place} has no {quant} GGUF: ask for one of {', '.join(others)}")
    return layout.folder_files(names, place)


def _entry(folder: Path, needed: list[str]) -> Path:
    return folder / needed[0] if layout.is_gguf(needed[0]) else folder


def _download(spec: ModelSpec, progress: Progress, refresh: bool) -> Path:
    from runner.models import hub

    repo = str(spec.source.location)
    sizes = hub.list_repo(repo)
    needed = _select(spec, sizes)
    done, total = 0, sum(sizes.get(name, 0) for name in needed if layout.is_weights(name))

    def advance(count: int) -> None:
        nonlocal done
        done += count
        progress(min(done, total), total)

    if spec.needs_gguf and (settings := [n for n in needed if not layout.is_weights(n)]):
        folder = hub.download(repo, settings, advance, refresh)
        with _naming_a_gguf(spec):  # before gigabytes arrive that would be of no use
            convert.check(folder, spec.source.quant)
    return _entry(hub.download(repo, needed, advance, refresh), needed)


@contextmanager
def _naming_a_gguf(spec: ModelSpec) -> Iterator[None]:
    try:
        yield
    except convert.Unconvertible as error:
        known = spec.card and card_source(spec.card, spec.engine)
        if known and not known.same_place(spec.source):
            cure = f"--model {known}"
        else:
            stem = Path(spec.source.location).name
            cure = f"a GGUF of it, as in --model OWNER/{stem}-GGUF:Q4_K_M"
        raise RunnerError(
            f"cannot convert {spec.source.location} to GGUF, because {error}; ask for {cure}"
        ) from error

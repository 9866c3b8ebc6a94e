"""Finds, downloads or converts the projector that lets a GGUF read images."""

import logging
from collections.abc import Collection
from pathlib import Path

from runner.errors import RunnerError
from runner.models import convert, filenames
from runner.models.card import OFF
from runner.models.folder import ModelFolder
from runner.models.headers import read_gguf_header
from runner.models.progress import Progress
from runner.models.source import ModelSource, parse_source
from runner.models.spec import ModelSpec

log = logging.getLogger(__name__)


def card_projector(spec: ModelSpec) -> ModelSource | None:
    named = spec.card.weights.projector if spec.card and spec.needs_gguf else None
    return parse_source(named) if named and named != OFF else None


def wants_own_projector(spec: ModelSpec) -> bool:
    """Whether the projector is the one that comes with the weights, if one does."""
    return spec.needs_gguf and not spec.target and not (spec.card and spec.card.weights.projector)


def repo_projector(spec: ModelSpec, names: Collection[str], weights: str) -> str | None:
    """The file to download beside the GGUF `weights`."""
    found = filenames.projectors(names, weights) if wants_own_projector(spec) else []
    return filenames.projector_file(found)


def planned_projector(spec: ModelSpec, stored: Path) -> Path | None:
    """Where the projector is or will be, given the source's own files. No network."""
    if source := card_projector(spec):
        return _find(source) or Path(str(source))
    if not wants_own_projector(spec):
        return None
    if stored.is_dir():
        sees = convert.has_projector(ModelFolder(stored))
        return convert.projector_path(stored) if sees else None
    place = spec.source.location
    if isinstance(place, Path) and not place.is_dir():
        # A file that is named alone may lie beside the projectors of other models.
        names = [path.name for path in place.parent.glob("[!.]*")]
        name = filenames.projector_file(filenames.projectors(names, stored.name, strict=True))
        return place.with_name(name) if name else None
    return _find(ModelSource(place), beside=stored)


def is_required(spec: ModelSpec, stored: Path) -> bool:
    """A GGUF serves text without a projector that merely came with it."""
    return stored.is_dir() or card_projector(spec) is not None


def fetch_projector(
    spec: ModelSpec, stored: Path, progress: Progress, refresh: bool
) -> Path | None:
    if not (path := planned_projector(spec, stored)):
        return None
    if source := card_projector(spec):
        if source.is_repo and (refresh or not path.is_file()):
            path = _download(source, progress, refresh)
        elif not path.is_file():
            raise _not_found(source)
    elif stored.is_dir():
        return convert.convert_projector(stored, spec.name, progress)
    try:
        if read_gguf_header(path).get("general.architecture") != "clip":
            raise RunnerError(f"{path} is not a projector: use an mmproj GGUF")
    except RunnerError as error:
        if is_required(spec, stored):
            raise
        cure = f" (`runner pull --refresh --engine {spec.engine} {spec.source}`)"
        log.warning("%s reads only text: %s%s", spec.name, error, cure * spec.source.is_repo)
        return None
    return path


def _download(source: ModelSource, progress: Progress, refresh: bool) -> Path:
    from runner.models import hub

    repo = str(source.location)
    if not (name := filenames.projector_file(hub.list_repo(repo), source.quant)):
        raise _not_found(source)
    return hub.download(repo, [name], progress, refresh) / name


def _not_found(source: ModelSource) -> RunnerError:
    return RunnerError(f"no mmproj GGUF is at {source}: correct the card's `weights.projector`")


def _find(source: ModelSource, beside: Path | None = None) -> Path | None:
    if isinstance(place := source.location, Path):
        if not place.is_dir():
            return place
        folders = [(place, filenames.list_folder(place))]
    else:
        from runner.models import hub

        folders = list(hub.snapshots(place))
    for folder, names in folders:
        if not beside or beside.is_relative_to(folder):
            found = filenames.projectors(names, beside.name if beside else "")
            # One that is here already, whoever fetched it, spares a download.
            present = [name for name in found if (folder / name).exists()]
            for candidates in (present, found):
                if name := filenames.projector_file(candidates, source.quant):
                    return folder / name
    return None

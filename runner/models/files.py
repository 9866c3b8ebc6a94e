"""A model's bundle of files, and fetching it: from a spec to what its engine can load."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from runner.errors import RunnerError
from runner.models import convert, filenames
from runner.models.card import Card
from runner.models.folder import ModelFolder
from runner.models.headers import read_gguf_header
from runner.models.metadata import (
    ModelKind,
    ModelMetadata,
    folder_kind,
    read_metadata,
    weight_files,
)
from runner.models.profile import Profile
from runner.models.progress import Progress, show_progress
from runner.models.projector import (
    fetch_projector,
    is_required,
    planned_projector,
    repo_projector,
    wants_own_projector,
)
from runner.models.spec import ModelSpec
from tutti_proto.cluster_pb2 import ModelInfo


@dataclass(frozen=True)
class ModelFiles:
    name: str
    path: Path  # the weights: a GGUF (its first part, if it has several) or a safetensors folder
    card: Card | None = None
    projector: Path | None = None  # encodes media for the weights
    draft: Path | Literal["mtp"] | None = None  # a model or a head that proposes tokens

    @cached_property
    def metadata(self) -> ModelMetadata:
        return read_metadata(self.path, self.card.pooling if self.card else None)

    @property
    def kind(self) -> ModelKind:
        return self.metadata.kind

    @property
    def weight_files(self) -> list[Path]:
        parts = (self.path, self.projector, self.draft)
        return [file for part in parts if isinstance(part, Path) for file in weight_files(part)]

    def describe(self, profile: Profile) -> ModelInfo:
        """Without `vocabulary_hash`, which takes a tokenizer."""
        states = [file.stat() for file in self.weight_files]
        return ModelInfo(
            name=self.name,
            context=profile.context,
            reasons=profile.reasoning_format is not None,
            toggleable=profile.toggleable,
            efforts=profile.efforts,
            default_effort=profile.default_effort,
            calls_tools=profile.call_format is not None,
            builtin_tools=profile.builtin_tools,
            embedding_size=profile.embedding_size,
            reranks=profile.reranks,
            vision=self.projector is not None or self.metadata.vision,
            architecture=self.metadata.architecture,
            size_bytes=sum(state.st_size for state in states),
            modified=max(0, *(int(state.st_mtime) for state in states)),
            quantization=self.metadata.quantization,
        )

    def __reduce__(self) -> tuple[object, ...]:
        # A worker reads the metadata again, since the files may have changed by then.
        return ModelFiles, (self.name, self.path, self.card, self.projector, self.draft)


def fetch(spec: ModelSpec, progress: Progress | None = None, refresh: bool = False) -> ModelFiles:
    """Download and convert whatever is missing, and check that the result is complete.

    Without `progress`, it is shown to the operator. `refresh` takes the repo's newest files in
    the place of older or damaged ones.
    """
    with explaining_draft(spec):  # it comes first, since it is small and may be misnamed
        wanted = spec.draft
        draft = fetch(wanted, progress, refresh).path if isinstance(wanted, ModelSpec) else wanted
    with nullcontext(progress) if progress else show_progress(spec.name) as report:
        stored = None if refresh and spec.source.is_repo else stored_path(spec)
        stored = stored or _download(spec, report, refresh)
        with _suggesting_a_gguf(spec):
            weights = _loadable_weights(spec, stored, report)
            with _suggesting_a_refresh(spec):
                projector = fetch_projector(spec, stored, report, refresh)
        return replace(weights, projector=projector, draft=draft) if projector or draft else weights


@contextmanager
def explaining_draft(spec: ModelSpec) -> Iterator[None]:
    try:
        yield
    except RunnerError as error:
        raise RunnerError(f"the draft of {spec.name}: {error}") from error


def local_files(spec: ModelSpec) -> ModelFiles | None:
    """The model, if it can be loaded with no download and no conversion."""
    path = path_on_disk(spec)
    if not path or (spec.needs_gguf and path.is_dir()) or not (stored := stored_path(spec)):
        return None
    projector = planned_projector(spec, stored)
    if projector and not projector.is_file():
        if is_required(spec, stored):
            return None
        projector = None
    files = ModelFiles(spec.name, _without_leftovers(path), spec.card, projector)
    if not isinstance(spec.draft, ModelSpec):
        return replace(files, draft=spec.draft)
    draft = local_files(spec.draft)
    return replace(files, draft=draft.path) if draft else None


def path_on_disk(spec: ModelSpec) -> Path | None:
    """What can be served with no network: the conversion if it is made, or else the source."""
    with suppress(RunnerError):
        path = stored_path(spec)
        if path and spec.needs_gguf and path.is_dir():
            converted = convert.converted_path(path, spec.source.quant)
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
            needed = _select(spec, names, folder)
            if all((folder / name).is_file() or name in filenames.OPTIONAL for name in needed):
                return _weights_path(folder, needed)
    return None


def _loadable_weights(spec: ModelSpec, stored: Path, progress: Progress) -> ModelFiles:
    converts = spec.needs_gguf and stored.is_dir()
    if converts:
        with suppress(RunnerError):  # a missing or damaged conversion is made
            return _checked(spec, convert.converted_path(stored, spec.source.quant))
    files = _checked(spec, stored)
    if converts:
        return replace(files, path=convert.convert(stored, spec.source.quant, spec.name, progress))
    path = _without_leftovers(stored)
    return files if path == stored else replace(files, path=path)


def _checked(spec: ModelSpec, path: Path) -> ModelFiles:
    files = ModelFiles(spec.name, path, spec.card)
    with _suggesting_a_refresh(spec):
        if spec.target and path.is_file():  # a head need not have a vocabulary
            for part in weight_files(path):
                read_gguf_header(part)
            return files
        metadata = files.metadata
    _check_kind(spec, metadata.kind, metadata.lacks_pooling)
    return files


def _without_leftovers(path: Path) -> Path:
    """mlx-lm loads every model*.safetensors, whatever the index says, so link the right ones."""
    folder = ModelFolder(path)
    if path.is_file() or set(path.glob("model*.safetensors")) == set(folder.weight_files):
        return path
    read_metadata(path)  # a missing file is reported by its own name
    weights = {
        f"model-{number}.safetensors": file for number, file in enumerate(folder.weight_files)
    }
    settings = {str(f.relative_to(path)): f for f in folder.files if f not in folder.weight_files}
    settings.pop(filenames.INDEX, None)
    view = convert.cache_path(path, "links")
    for name, file in (settings | weights).items():
        (view / name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (view / name).symlink_to(file.resolve())
    return view


def _check_kind(spec: ModelSpec, kind: ModelKind, lacks_pooling: bool) -> None:
    if kind is not ModelKind.GENERATION and not spec.needs_gguf:
        what = "an embedding" if kind is ModelKind.EMBEDDING else "a reranking"
        raise RunnerError(f"{spec.name} is {what} model: serve it with --engine llamacpp")
    if lacks_pooling:
        raise RunnerError(
            f"{spec.name} does not continue text, nor say how its embeddings are pooled: give it "
            'a card with `pooling = "mean"`, "cls" or "last", as its maker advises, or "rank" for '
            "a reranker"
        )


def _local_path(spec: ModelSpec, place: Path) -> Path:
    if place.is_dir():
        return _in_folder(spec, place)
    if not place.exists():
        raise RunnerError(f"{place}: no such file or folder")
    if place.suffix == ".safetensors" or not spec.needs_gguf:
        raise RunnerError(f"{place} is one file of a model: name its folder instead")
    if spec.source.quant:
        raise RunnerError(f"{place} is already a GGUF: leave out :{spec.source.quant}")
    return place.with_name(filenames.shards(place.name)[0])


def _in_folder(spec: ModelSpec, folder: Path) -> Path:
    names = filenames.list_folder(folder)
    if spec.needs_gguf:
        models = filenames.gguf_models(names)
        if len(models) > 1 and not spec.source.quant:
            raise RunnerError(f"{folder} holds several models ({', '.join(models)}): name one file")
        if not models and "config.json" in names:
            with _suggesting_a_gguf(spec):
                convert.architecture_of(ModelFolder(folder))
    return _weights_path(folder, _select(spec, names, folder))


def select_gguf(spec: ModelSpec, names: Collection[str]) -> list[str]:
    """The parts of the GGUF that the spec asks for; none if it is to get safetensors."""
    if not spec.needs_gguf:
        return []
    place, quant = spec.source.location, spec.source.quant
    # A draft from the model's own repo is its head, and so is one from a repo of heads alone.
    is_head = spec.target and (
        spec.target.same_location(spec.source) or not filenames.gguf_models(names)
    )
    if is_head and (parts := filenames.head_files(names, quant)):
        return parts
    if parts := filenames.gguf_files(names, quant):
        return parts
    if (others := filenames.quantizations(names)) and not filenames.safetensors_files(names):
        raise RunnerError(f"{place} has no {quant} GGUF: ask for one of {', '.join(others)}")
    with _suggesting_a_gguf(spec):
        convert.target_type(quant)
    return []


def _select(spec: ModelSpec, names: Collection[str], folder: Path) -> list[str]:
    return select_gguf(spec, names) or [
        *filenames.settings_files(names, spec.source.location),
        *ModelFolder(folder).weight_names(names),
    ]


def _weights_path(folder: Path, needed: list[str]) -> Path:
    return folder / needed[0] if filenames.is_gguf(needed[0]) else folder


def _download(spec: ModelSpec, progress: Progress, refresh: bool) -> Path:
    from runner.models import hub

    repo = str(spec.source.location)
    names = hub.list_repo(repo)
    if not (needed := select_gguf(spec, names)):
        # The settings come first: they name the weights, and show whether those are of any use.
        settings = filenames.settings_files(names, repo)
        folder = ModelFolder(hub.download(repo, settings, progress, refresh))
        if not (spec.card and spec.card.pooling):
            kind, pooling = folder_kind(folder), folder.settings(filenames.POOLING)
            _check_kind(spec, kind, kind is ModelKind.EMBEDDING and not pooling)
        if spec.needs_gguf:
            with _suggesting_a_gguf(spec):
                convert.check(folder.path, wants_own_projector(spec))
        needed = _select(spec, names, folder.path)
    elif projector := repo_projector(spec, names, needed[0]):
        # It comes first, so that complete weights mean a complete download.
        return hub.download(repo, [projector, *needed], progress, refresh) / needed[0]
    return _weights_path(hub.download(repo, needed, progress, refresh), needed)


@contextmanager
def _suggesting_a_refresh(spec: ModelSpec) -> Iterator[None]:
    try:
        yield
    except RunnerError as error:
        if spec.source.is_repo and str(error).endswith("download it again"):
            cure = f"runner pull --refresh --engine {spec.engine} {spec.source}"
            raise RunnerError(f"{error} (`{cure}`)") from error
        raise


@contextmanager
def _suggesting_a_gguf(spec: ModelSpec) -> Iterator[None]:
    try:
        yield
    except convert.Unconvertible as error:
        known = spec.card and spec.card.source_for(spec.engine)
        if known and not known.same_location(spec.source):
            cure = f"--model {known}"
        else:
            stem = Path(spec.source.location).name
            cure = f"a GGUF of it, as in --model OWNER/{stem}-GGUF:Q4_K_M"
        raise RunnerError(
            f"cannot convert {spec.source.location} to GGUF, because {error}; ask for {cure}"
        ) from error

"""A model's bundle of files, and fetching it: from a spec to what its engine can load."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from runner.errors import RunnerError
from runner.models import convert, filenames
from runner.models.card import Card
from runner.models.folder import ModelFolder
from runner.models.metadata import ModelKind, ModelMetadata, read_metadata, weight_files
from runner.models.profile import Profile
from runner.models.progress import Progress, show_progress
from runner.models.spec import ModelSpec
from tutti_proto.cluster_pb2 import ModelInfo


@dataclass(frozen=True)
class ModelFiles:
    name: str
    path: Path  # the weights: a GGUF (its first part, if it has several) or a safetensors folder
    card: Card | None = None
    projector: Path | None = None  # encodes media for the weights
    draft: Path | None = None  # a model that proposes tokens

    @cached_property
    def metadata(self) -> ModelMetadata:
        return read_metadata(self.path)

    @property
    def kind(self) -> ModelKind:
        return self.metadata.kind

    def describe(self, profile: Profile) -> ModelInfo:
        """Without `vocabulary_hash`, which takes a tokenizer."""
        parts = filter(None, [self.path, self.projector, self.draft])
        states = [file.stat() for part in parts for file in weight_files(part)]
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

    Without `progress`, the download is shown to the operator. `refresh` takes the repo's newest
    files in the place of older or damaged ones.
    """
    path = None if refresh and spec.source.is_repo else stored_path(spec)
    if not path:
        with nullcontext(progress) if progress else show_progress(spec.name) as report:
            path = _download(spec, report, refresh)
    files = ModelFiles(spec.name, path, spec.card)
    try:
        kind = files.kind
    except RunnerError as error:
        if spec.source.is_repo:
            cure = f"runner pull --refresh --engine {spec.engine} {spec.source}"
            raise RunnerError(f"{error} (`{cure}`)") from error
        raise
    if kind is ModelKind.RERANKING:
        raise RunnerError(f"{spec.name} is a reranking model: name a chat or an embedding model")
    if kind is ModelKind.EMBEDDING and not spec.needs_gguf:
        raise RunnerError(f"{spec.name} is an embedding model: serve it with --engine llamacpp")
    if spec.needs_gguf and path.is_dir():
        with _suggesting_a_gguf(spec):
            return replace(files, path=convert.convert(path, spec.source.quant, spec.name))
    return files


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
                return _weights_path(folder, needed)
    return None


def weights_size(path: Path) -> int:
    return sum(file.stat().st_size for file in weight_files(path) if file.exists())


def download_size(spec: ModelSpec) -> int:
    """Ask Hugging Face how large the repo's weights are. A path says what it lacks."""
    if isinstance(place := spec.source.location, Path):
        return weights_size(_local_path(spec, place))
    from runner.models import hub

    sizes = hub.list_repo(place)
    return sum(sizes.get(name, 0) for name in _select(spec, sizes) if filenames.is_weights(name))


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
    return _weights_path(folder, _select(spec, names))


def _select(spec: ModelSpec, names: Collection[str]) -> list[str]:
    place, quant = spec.source.location, spec.source.quant
    if spec.needs_gguf:
        if parts := filenames.gguf_files(names, quant):
            return parts
        if (others := filenames.quantizations(names)) and not filenames.safetensors_files(names):
            raise RunnerError(f"{place} has no {quant} GGUF: ask for one of {', '.join(others)}")
    return filenames.folder_files(names, place)


def _weights_path(folder: Path, needed: list[str]) -> Path:
    return folder / needed[0] if filenames.is_gguf(needed[0]) else folder


def _download(spec: ModelSpec, progress: Progress, refresh: bool) -> Path:
    from runner.models import hub

    repo = str(spec.source.location)
    needed = _select(spec, hub.list_repo(repo))
    if spec.needs_gguf and (settings := [n for n in needed if not filenames.is_weights(n)]):
        folder = hub.download(repo, settings, progress, refresh)
        with _suggesting_a_gguf(spec):  # before the weights are downloaded
            convert.check(folder, spec.source.quant)
    return _weights_path(hub.download(repo, needed, progress, refresh), needed)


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

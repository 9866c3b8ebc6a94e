"""The models that Ollama and LM Studio have downloaded, as cards that point at their files.

Their folders are only read. Whatever in them is unreadable, incomplete or no model is left out.
"""

import glob
import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec.structs import replace
from platformdirs import user_config_path

from runner.errors import RunnerError
from runner.models import filenames
from runner.models.card import Card, Sampling, Weights
from runner.models.folder import ModelFolder
from runner.models.source import check_name
from tutti_proto.toml_files import read_text

T = TypeVar("T")

OLLAMA, LM_STUDIO = "Ollama", "LM Studio"
_OLLAMA_SERVICE = Path("/usr/share/ollama/.ollama/models")
_LAYER = "application/vnd.ollama.image."
# A Modelfile's parameters, by the names that a card has for them.
_SAMPLING = {name: name for name in Sampling.__struct_fields__ if name != "repetition_penalty"}
_SAMPLING |= {"repeat_penalty": "repetition_penalty"}
_LIMITS = {"num_ctx": "context", "num_predict": "max_tokens", "stop": "stop"}


@dataclass(frozen=True)
class ExternalModel:
    program: str
    card: Card
    full_name: str  # for when another model has the card's name


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: Annotated[str, msgspec.Meta(pattern=r"^sha256[:-][0-9a-fA-F]{64}$")]


class _Manifest(msgspec.Struct):
    layers: list[_Layer]


def external_models(taken: Collection[str]) -> list[ExternalModel]:
    """Each under a name that is not `taken`, in any letter case."""
    names, found = {name.casefold() for name in taken}, []
    for model in {
        each.full_name: each for each in [*_ollama_models(), *_lm_studio_models()]
    }.values():
        name = next(
            (n for n in (model.card.name, model.full_name) if n.casefold() not in names), ""
        )
        with suppress(RunnerError):
            # Below 0, so that a bare `runner` serves what it did before.
            card = replace(model.card, name=check_name(name), rank=-1)
            names.add(name.casefold())
            found.append(ExternalModel(model.program, card, model.full_name))
    return found


def lm_studio_copy(repo: str) -> Path | None:
    """LM Studio's folders are named after the repos that they came from."""
    return next((root / repo for root in _lm_studio_folders() if os.path.isdir(root / repo)), None)


def _ollama_models() -> Iterator[ExternalModel]:
    stated = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    for root in [Path(stated)] if stated else [_OLLAMA_SERVICE, Path("~/.ollama/models")]:
        root = Path(os.path.abspath(os.path.expanduser(root)))
        for place in sorted(glob.glob("*/*/*/*", root_dir=root / "manifests")):
            with suppress(OSError, ValueError):
                if card := _ollama_card(root, root / "manifests" / place):
                    host, namespace, model, tag = Path(place).parts
                    full = f"{host}/{namespace}/{model}:{tag}".removesuffix(":latest")
                    name = full.removeprefix("registry.ollama.ai/").removeprefix("library/")
                    yield ExternalModel(OLLAMA, replace(card, name=name), full)


def _ollama_card(root: Path, manifest: Path) -> Card | None:
    layers = msgspec.json.decode(read_text(manifest), type=_Manifest).layers
    blobs = {
        layer.media_type.removeprefix(_LAYER): root / "blobs" / layer.digest.replace(":", "-")
        for layer in layers
    }
    # A cloud model has no weights, and without its adapter a model would be another one.
    if "model" not in blobs or "adapter" in blobs or not blobs["model"].is_file():
        return None
    projector = str(blobs["projector"]) if "projector" in blobs else None
    system = options = None
    with suppress(KeyError, OSError, ValueError):
        system = read_text(blobs["system"])
    with suppress(KeyError, OSError, ValueError):
        options = msgspec.json.decode(read_text(blobs["params"]), type=dict[str, Any])
    return replace(
        _from_options(Card, options or {}, _LIMITS),
        description="From Ollama",
        weights=Weights(llamacpp=str(blobs["model"]), projector=projector),
        sampling=_from_options(Sampling, options or {}, _SAMPLING),
        system=system,
    )


def _from_options(shape: type[T], options: dict[str, Any], names: dict[str, str]) -> T:
    """A value that a card could not hold, such as a `num_predict` of -1, is left unset."""
    values: dict[str, Any] = {}
    for theirs in options.keys() & names.keys():
        with suppress(msgspec.ValidationError):
            msgspec.convert(value := {names[theirs]: options[theirs]}, shape)
            values |= value
    return msgspec.convert(values, shape)


def _lm_studio_folders() -> list[Path]:
    user = Path(os.path.expanduser("~"))
    if stated := os.environ.get("LMSTUDIO_HOME"):
        homes = settings = [Path(stated)]
    else:
        homes = [user / ".lmstudio", user / ".cache" / "lm-studio"]
        with suppress(OSError, ValueError):
            homes.insert(0, Path(read_text(user / ".lmstudio-home-pointer").strip()))
        settings = [*homes, user_config_path(LM_STUDIO)]
    moved = []
    for folder in settings:
        with suppress(RunnerError, KeyError, TypeError):
            moved.append(Path(ModelFolder(folder).settings("settings.json")["downloadsFolder"]))
    return list(dict.fromkeys(f.absolute() for f in [*moved, *(home / "models" for home in homes)]))


def _lm_studio_models() -> Iterator[ExternalModel]:
    for root in _lm_studio_folders():
        for repo in sorted(glob.glob("*/*", root_dir=root)):
            with suppress(OSError, RunnerError):
                for name, weights in _lm_studio_weights(root / repo):
                    card = Card(name=name, description=f"From LM Studio: {repo}", weights=weights)
                    yield ExternalModel(LM_STUDIO, card, f"{Path(repo).parent}/{name}")


def _lm_studio_weights(folder: Path) -> Iterator[tuple[str, Weights]]:
    names = filenames.list_folder(folder)
    for file in filenames.model_ggufs(names):
        parts = filenames.shards(file)
        if file == parts[0] and set(parts) <= set(names):
            projector = filenames.projector_file(filenames.projectors(names, file))
            files = [str(folder / name) if name else None for name in (file, projector)]
            yield filenames.stem(file), Weights(llamacpp=files[0], projector=files[1])
    if "config.json" in names and all(path.is_file() for path in ModelFolder(folder).files):
        yield folder.name, Weights(mlx=str(folder))

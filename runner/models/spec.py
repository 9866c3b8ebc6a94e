"""What `--model [NAME=]SOURCE` asks for."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from runner.engines import ENGINES
from runner.errors import RunnerError
from runner.models.card import Card
from runner.models.card_reader import nearest
from runner.models.catalog import Catalog
from runner.models.filenames import (
    POOLING,
    SHARD,
    gguf_models,
    is_gguf,
    list_folder,
    safetensors_files,
)
from runner.models.source import ModelSource, check_name, parse_source, split_quant


@dataclass(frozen=True)
class ModelSpec:
    name: str
    engine: str
    source: ModelSource
    card: Card | None = None
    ranks: int = 1  # the machines that MLX splits it over

    @property
    def needs_gguf(self) -> bool:
        return self.engine == "llamacpp"


def parse_spec(text: str, catalog: Catalog, *engines: str, offline: bool = False) -> ModelSpec:
    """For the first of the engines that can load the model.

    To choose, it may ask for the file names of a repo that is not on disk, unless `offline`.
    """
    for engine in engines[:-1]:
        with suppress(RunnerError):
            if _can_load(spec := _parse(text, catalog, engine), offline):
                return spec
    return _parse(text, catalog, engines[-1])


def _parse(text: str, catalog: Catalog, engine: str) -> ModelSpec:
    name, equals, wanted = text.strip().partition("=")
    if not equals or os.path.exists(text):
        name, wanted = "", text.strip()
    else:
        check_name(name)
    if not wanted:
        raise RunnerError("a model needs a source: a card's name, a repo, a folder or a .gguf file")
    source, card = _find(wanted, catalog, engine)
    if (named := catalog.named(name)) and not named.source_for(engine):
        card = named  # a card without weights is written for whatever is served under its name
    spec = ModelSpec(name or (card.name if card else _default_name(source)), engine, source, card)
    if not spec.needs_gguf and (source.quant or is_gguf(source.location)):
        raise RunnerError(
            f"{source} asks for a GGUF, which {engine} cannot load: use --engine llamacpp"
        )
    return spec


def catalog_specs(catalog: Catalog, *engines: str) -> list[ModelSpec]:
    """The cards that have weights, best first, each for the first engine that can load it."""
    specs = []
    for card in sorted(catalog.cards, key=lambda card: -card.rank):
        sources = {engine: card.source_for(engine) for engine in engines}
        if found := [ModelSpec(card.name, e, s, card) for e, s in sources.items() if s]:
            specs.append(next((s for s in found[:-1] if _can_load(s, offline=True)), found[-1]))
    return specs


def _can_load(spec: ModelSpec, offline: bool) -> bool:
    """In doubt it can, and a later error names what is wrong."""
    source, card = spec.source, spec.card
    # Only llama.cpp loads a single file, and Ollama stores its GGUFs without a suffix.
    one_file = is_gguf(source.location) or (not source.is_repo and os.path.isfile(source.location))
    if spec.needs_gguf or source.quant or one_file or (card and card.pooling):
        return spec.needs_gguf
    stated = {engine for engine in ENGINES if card and _states(card, engine, source)}
    if stated and spec.engine not in stated:
        return False
    names = _file_names(source, offline or bool(stated))
    only_gguf = gguf_models(names) and not safetensors_files(names)
    return not (only_gguf or POOLING in names)


def _states(card: Card, engine: str, source: ModelSource) -> bool:
    own = card.source_for(engine)
    return own is not None and own.same_location(source)


def _file_names(source: ModelSource, offline: bool) -> list[str]:
    if isinstance(source.location, Path):
        return list_folder(source.location)
    from runner.models import hub

    with suppress(RunnerError):
        for _, names in hub.snapshots(source.location):
            return names
        return [] if offline else list(hub.list_repo(source.location))
    return []


def _find(text: str, catalog: Catalog, engine: str) -> tuple[ModelSource, Card | None]:
    place, quant = (text, "") if catalog.named(text) else split_quant(text)
    if problem := catalog.problem_with(place):  # do not fall back to a built-in card of that name
        raise RunnerError(problem)
    if card := catalog.named(place):
        if not (source := card.source_for(engine)):
            raise RunnerError(
                f"the card {card.name} has no weights: set `weights.{engine}` in it, or write "
                f"--model {card.name}=SOURCE"
            )
        return replace(source, quant=quant or source.quant), card

    source = parse_source(text)
    if isinstance(source.location, Path) and not os.path.exists(source.location):
        raise RunnerError(_unknown(text, catalog))
    card = catalog.for_source(source)
    if card and (own := card.source_for(engine)) and own.same_location(source):
        source = replace(own, quant=source.quant or own.quant)
    return source, card


def _unknown(text: str, catalog: Catalog) -> str:
    if "/" in text or is_gguf(text):
        return f"{text}: no such file or folder (a repo is written OWNER/NAME or OWNER/NAME:QUANT)"
    closest = nearest(text, [card.name for card in catalog.cards])
    return (
        f"{text!r} is no card, folder or OWNER/NAME repo; the nearest card is {closest} "
        "(`runner models` lists them)"
    )


def _default_name(source: ModelSource) -> str:
    name = SHARD.sub(".gguf", Path(source.location).name)
    return name[: -len(".gguf")] if is_gguf(name) else name

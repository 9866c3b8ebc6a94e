"""What `--model [NAME=]SOURCE` and `--draft [NAME=]SOURCE` ask for."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import msgspec

from runner.engines import ENGINES
from runner.engines.interface import MTP
from runner.errors import RunnerError
from runner.models.card import OFF, Card
from runner.models.catalog import Catalog
from runner.models.external import external_models
from runner.models.filenames import (
    POOLING,
    gguf_models,
    is_gguf,
    list_folder,
    safetensors_files,
    stem,
)
from runner.models.source import ModelSource, check_name, parse_source, split_quant
from tutti_proto.toml_files import nearest


@dataclass(frozen=True)
class ModelSpec:
    name: str
    engine: str
    source: ModelSource
    card: Card | None = None
    ranks: int = 1  # the machines that MLX splits it over
    draft: "ModelSpec | Literal['mtp'] | None" = None
    target: ModelSource | None = None  # of a draft: the model that it drafts for
    program: str = ""  # the other one that downloaded it, if any

    @property
    def needs_gguf(self) -> bool:
        return self.engine == "llamacpp"

    @property
    def draft_spec(self) -> "ModelSpec | None":
        """The draft, if it has files of its own."""
        return self.draft if isinstance(self.draft, ModelSpec) else None


def parse_spec(text: str, catalog: Catalog, *engines: str, offline: bool = False) -> ModelSpec:
    """For the first of the engines that can load the model.

    To choose, it may ask for the file names of a repo that is not on disk, unless `offline`.
    """
    for engine in engines[:-1]:
        with suppress(RunnerError):
            if _can_load(spec := _parse(text, catalog, engine), offline):
                return spec
    return _parse(text, catalog, engines[-1])


def with_drafts(
    specs: Sequence[ModelSpec], texts: Sequence[str], catalog: Catalog
) -> list[ModelSpec]:
    """Give each model the `--draft` that names it, in the place of its card's."""
    drafts: dict[str, str] = {}
    names = [spec.name for spec in specs]
    for text in texts:
        given, wanted = _split_name(text)
        if not given and len(specs) > 1:
            raise RunnerError(f"there are several models: write --draft NAME={wanted}")
        matching = (name for name in names if not given or name.casefold() == given.casefold())
        if not (name := given if given in names else next(matching, "")):
            raise RunnerError(f"--draft names {given!r}, and the models are {', '.join(names)}")
        if drafts.setdefault(name, wanted) != wanted:
            raise RunnerError(f"{name} has two drafts: give one --draft for each model")
    return [_with_draft(s, drafts[s.name], catalog) if s.name in drafts else s for s in specs]


def _with_draft(spec: ModelSpec, text: str, catalog: Catalog) -> ModelSpec:
    if text.lower() in (OFF, MTP):
        return replace(spec, draft=MTP if text.lower() == MTP else None)
    try:
        return _drafted_from(spec, _parse(text, catalog, spec.engine).source)
    except RunnerError as error:
        raise RunnerError(f"the draft of {spec.name}: {error}") from None


def _with_cards_draft(spec: ModelSpec) -> ModelSpec:
    if spec.card and getattr(spec.card.draft, spec.engine) == MTP:
        return replace(spec, draft=MTP)
    source = spec.card and spec.card.draft_for(spec.engine)
    return _drafted_from(spec, source) if source else spec


def _drafted_from(spec: ModelSpec, source: ModelSource) -> ModelSpec:
    draft = ModelSpec(stem(source.location), spec.engine, source, target=spec.source)
    return replace(spec, draft=draft)


def _split_name(text: str) -> tuple[str, str]:
    name, equals, wanted = text.strip().partition("=")
    if not equals or os.path.exists(text):
        name, wanted = "", text.strip()
    else:
        name, wanted = check_name(name), wanted.strip()
    if not wanted:
        raise RunnerError("a model needs a source: a card's name, a repo, a folder or a .gguf file")
    return name, wanted


def _parse(text: str, catalog: Catalog, engine: str) -> ModelSpec:
    name, wanted = _split_name(text)
    external = _find_external(wanted, catalog)
    if external and external.engine != engine:
        problem = f"{external.program}'s {external.name} cannot be loaded by {engine}"
        raise RunnerError(f"{problem}: use --engine {external.engine}")
    source, card = (external.source, external.card) if external else _find(wanted, catalog, engine)
    # A card with no weights of its own is written for whatever is served under its name.
    if (named := catalog.named(name)) and (named.extends or not named.source_for(engine)):
        card = named
    spec = ModelSpec(name or (card.name if card else stem(source.location)), engine, source, card)
    if external:
        spec = replace(spec, program=external.program)
    if not spec.needs_gguf and (source.quant or is_gguf(source.location)):
        raise RunnerError(
            f"{source} asks for a GGUF, which {engine} cannot load: use --engine llamacpp"
        )
    return _with_cards_draft(spec)


def catalog_specs(catalog: Catalog, *engines: str) -> list[ModelSpec]:
    """The cards that have weights, best first, each for the first engine that can load it.

    After them come the models of Ollama and LM Studio.
    """
    specs = []
    for card in sorted(catalog.cards, key=lambda card: -card.rank):
        sources = {engine: card.source_for(engine) for engine in engines}
        if found := [ModelSpec(card.name, e, s, card) for e, s in sources.items() if s]:
            specs.append(next((s for s in found[:-1] if _can_load(s, offline=True)), found[-1]))
    specs += [spec for spec in _external_specs(catalog) if spec.engine in engines]
    return [_with_cards_draft(spec) for spec in specs]


def _external_specs(catalog: Catalog) -> list[ModelSpec]:
    """A card without weights is written for the model that has its name."""
    taken = [card.name for card in catalog.cards if any(map(card.source_for, ENGINES))]
    specs = []
    for model in external_models(taken):
        card, weights = model.card, model.card.weights
        if own := catalog.named(card.name):
            projector = own.weights.projector or weights.projector
            weights = msgspec.structs.replace(weights, projector=projector)
            card = msgspec.structs.replace(own, name=card.name, weights=weights, rank=card.rank)
        engine = "mlx" if weights.mlx else "llamacpp"
        source = ModelSource(Path(getattr(weights, engine)))
        specs.append(ModelSpec(card.name, engine, source, card, program=model.program))
    return specs


def _find_external(text: str, catalog: Catalog) -> ModelSpec | None:
    """A path that exists wins."""
    name = text.casefold().removesuffix(":latest")
    specs = [] if os.path.exists(text) else _external_specs(catalog)
    return next((spec for spec in specs if spec.name.casefold() == name), None)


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
    closest = nearest(
        text, [c.name for c in catalog.cards] + [s.name for s in _external_specs(catalog)]
    )
    return (
        f"{text!r} is no card, folder or OWNER/NAME repo; the nearest card is {closest} "
        "(`runner models` lists them)"
    )

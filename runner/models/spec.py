"""What `--model [NAME=]SOURCE` asks for."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from runner.errors import RunnerError
from runner.models.card import Card
from runner.models.card_reader import nearest
from runner.models.catalog import Catalog
from runner.models.filenames import SHARD, is_gguf
from runner.models.source import ModelSource, check_name, parse_source, split_quant


@dataclass(frozen=True)
class ModelSpec:
    name: str
    engine: str
    source: ModelSource
    card: Card | None = None

    @property
    def needs_gguf(self) -> bool:
        return self.engine == "llamacpp"


def parse_spec(text: str, catalog: Catalog, engine: str) -> ModelSpec:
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


def catalog_specs(catalog: Catalog, engine: str) -> list[ModelSpec]:
    """The cards that have weights for this engine, best first."""
    ranked = sorted(catalog.cards, key=lambda card: -card.rank)
    return [
        ModelSpec(c.name, engine, source, c) for c in ranked if (source := c.source_for(engine))
    ]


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

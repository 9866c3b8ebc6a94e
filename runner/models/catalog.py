"""Every card that this runner knows: the built-in ones, and the user's."""

from dataclasses import dataclass
from pathlib import Path

from runner.errors import RunnerError
from runner.models.card import Card
from runner.models.card_reader import BUILT_IN as BUILT_IN
from runner.models.card_reader import read_card
from runner.models.source import ModelSource, parse_source


@dataclass(frozen=True)
class Catalog:
    cards: tuple[Card, ...]  # the user's first
    problems: tuple[str, ...] = ()  # one line for each card that did not load
    folder: Path | None = None  # the user's

    @classmethod
    def load(cls, folder: Path | str | None = None) -> "Catalog":
        """A user's card replaces a built-in one of the same name."""
        cards: dict[str, Card] = {}
        problems: list[str] = []
        own = Path(folder).expanduser() if folder else None
        for each in filter(None, [own, BUILT_IN]):
            cards |= {n: card for n, card in _read(each, problems).items() if n not in cards}
        return cls(tuple(cards.values()), tuple(problems), own)

    def named(self, name: str) -> Card | None:
        return next((c for c in self.cards if c.name.casefold() == name.casefold()), None)

    def problem_with(self, name: str) -> str | None:
        """Why the card in the file of this name did not load."""
        file = f"/{name}.toml: ".casefold()
        return next((problem for problem in self.problems if file in problem.casefold()), None)

    def for_source(self, source: ModelSource) -> Card | None:
        """The card that names this repo or path, rather than one that inherits it."""
        for card in sorted(self.cards, key=lambda card: card.extends is not None):
            locations = filter(None, (card.repo, card.weights.mlx, card.weights.llamacpp))
            if any(parse_source(location).same_location(source) for location in locations):
                return card
        return None


def _read(folder: Path, problems: list[str]) -> dict[str, Card]:
    try:
        paths = sorted(p for p in folder.iterdir() if p.suffix.lower() == ".toml")
    except OSError as error:
        raise RunnerError(f"cannot read the cards folder {folder}: {error.strerror}") from error
    cards: dict[str, Card] = {}
    for path in paths:
        if path.name.startswith("."):  # an editor's lock, or macOS's `._` companion
            continue
        try:
            card = read_card(path)
        except RunnerError as error:
            problems.append(str(error))
            continue
        if cards.setdefault(card.name.casefold(), card) is not card:
            problems.append(f"{path}: another card in this folder has the `name` {card.name!r}")
    return cards

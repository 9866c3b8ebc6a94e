"""`runner rm`: delete a model's files from this machine."""

from functools import partial
from pathlib import Path

import click

from coordinator.flags import option
from coordinator.logs import printable
from runner.cli.catalog import cards_option, engine_option, load_catalog
from runner.cli.table import print_table
from runner.engines import ENGINES
from runner.errors import RunnerError
from runner.models.catalog import Catalog
from runner.models.external import LM_STUDIO, OLLAMA, lm_studio_copy
from runner.models.progress import format_size
from runner.models.removal import Removal, plan_removal
from runner.models.spec import ModelSpec, parse_spec

# So that no variable meant for another command deletes files.
_option = partial(option, prefix="TUTTI_RM_")


@click.command()
@click.argument("sources", metavar="MODEL...", nargs=-1, required=True)
@_option("--yes", "-y", is_flag=True, help="Delete what Tutti fetched or made, unasked.")
@_option("--shared", is_flag=True, help="Also what others put in Hugging Face's cache.")
@_option("--dry-run", is_flag=True, help="Only say what it would free.")
@engine_option
@cards_option
def rm(
    sources: tuple[str, ...],
    yes: bool,
    shared: bool,
    dry_run: bool,
    engine: str,
    cards: Path | None,
) -> None:
    """Delete each MODEL's downloads and conversions, after saying what that frees."""
    catalog, specs = load_catalog(cards), []
    for text in sources:
        specs += (found := _specs(text, catalog, engine))
        _check_owns_weights(found[0], catalog)
        kept = next(filter(None, map(_why_kept, found)), None)
        if not plan_removal(found):
            raise RunnerError(kept or f"{found[0].name} is not on this machine's disk")
        if kept:
            click.echo(printable(kept))
    removals = plan_removal(specs)
    print_table([("SIZE", "KIND", "FILE"), *map(_row, removals)])
    chosen = [each for each in removals if shared or not each.shared]
    if others := [each for each in removals if each not in chosen]:
        click.echo(f"\nAnother program may have downloaded, and need, the shared {_size(others)}.")
        if not (yes or dry_run) and click.confirm("Delete those too?"):
            chosen = removals
    if not (chosen or dry_run):
        raise RunnerError("nothing was deleted: pass --shared to delete the shared files too")
    click.echo(f"\nThis {'would' if dry_run else 'will'} free {_size(chosen)}.")
    if dry_run:
        return
    if not yes:
        click.confirm("Delete?", abort=True)
    for removal in chosen:
        try:
            removal.delete()
        except OSError as error:
            raise RunnerError(f"cannot delete {removal.path}: {error.strerror}") from error
    click.echo(f"Freed {_size(chosen)}.")


def _specs(text: str, catalog: Catalog, engine: str) -> list[ModelSpec]:
    """A card has weights for each engine."""
    specs, errors = [], []
    for each in ENGINES if engine == "auto" else [engine]:
        try:
            specs.append(parse_spec(text, catalog, each, offline=True))
        except RunnerError as error:
            errors.append(error)
    if not specs:
        raise errors[0]
    return specs


def _check_owns_weights(spec: ModelSpec, catalog: Catalog) -> None:
    card = spec.card
    base = catalog.named(card.extends) if card and card.extends else None
    if card and base and base != card and (base.weights, base.repo) == (card.weights, card.repo):
        raise RunnerError(
            f"{card.name} uses the weights of {base.name}: delete its card, or free them for both "
            f"with `runner rm {base.name}`"
        )


def _why_kept(spec: ModelSpec) -> str | None:
    place = spec.source.location
    if spec.program == OLLAMA:
        return f"{spec.name} is Ollama's: delete it with `ollama rm {spec.name}`"
    if folder := place if spec.program else isinstance(place, str) and lm_studio_copy(place):
        return f"{folder} is {LM_STUDIO}'s: delete it there, under My Models"
    if isinstance(place, Path) and place.exists():
        return f"Tutti did not download {place}: delete it yourself if you no longer need it"
    return None


def _row(removal: Removal) -> tuple[str, str, str]:
    return (
        format_size(removal.size),
        "shared" if removal.shared else removal.what,
        str(removal.path),
    )


def _size(removals: list[Removal]) -> str:
    return format_size(sum(removal.size for removal in removals))

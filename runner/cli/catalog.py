"""`runner models`, `pull` and `show`: models before they are served."""

import dataclasses
import logging
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path

import click
import msgspec

from coordinator.flags import option
from coordinator.logs import printable
from runner.cli.table import print_table
from runner.engines import ENGINES, choose_engines
from runner.engines.machine import Device
from runner.errors import RunnerError
from runner.models.card import Card
from runner.models.catalog import Catalog
from runner.models.files import ModelFiles, fetch, local_files, path_on_disk, stored_path
from runner.models.fit import check_fit, known_need
from runner.models.metadata import ModelMetadata
from runner.models.profile import Profile
from runner.models.progress import format_size
from runner.models.resolve import profile_of, resolve_profile
from runner.models.spec import ModelSpec, catalog_specs, parse_spec
from runner.node.launcher import probe_device

log = logging.getLogger(__name__)

_SYSTEM_WIDTH = 60

engine_option = option(
    "--engine",
    type=click.Choice(["auto", *ENGINES]),
    default="auto",
    help="auto chooses for each model, and prefers MLX on Apple silicon.",
)
cards_option = option(
    "--cards",
    type=click.Path(path_type=Path),
    metavar="FOLDER",
    help="Your own model cards, beside the built-in ones.",
)


@click.command()
@engine_option
@cards_option
def models(engine: str, cards: Path | None) -> None:
    """List the catalog, with what fits this machine and what is on disk.

    It includes what Ollama and LM Studio have downloaded.
    """
    specs = catalog_specs(load_catalog(cards), *choose_engines(engine))
    devices = _devices(specs)
    rows = [("NAME", "MEMORY", "FITS", "ON DISK", "ABOUT")]
    for spec in specs:
        need = known_need(spec)
        rows.append(
            (
                spec.name,
                format_size(need) if need else "?",
                _word(need <= devices[spec.engine].memory_total) if need else "?",
                _word(path_on_disk(spec) is not None),
                spec.card.description if spec.card else "",
            )
        )
    print_table(rows)
    click.echo()
    for name, device in devices.items():
        click.echo(f"{name} on {device.name}, with {format_size(device.memory_total)} of memory")


@click.command()
@click.argument("sources", metavar="MODEL...", nargs=-1, required=True)
@engine_option
@cards_option
@option("--ignore-fit", is_flag=True, help="Download a model that seems too large.")
@option("--refresh", is_flag=True, help="Replace files that are outdated or damaged.")
def pull(
    sources: tuple[str, ...], engine: str, cards: Path | None, ignore_fit: bool, refresh: bool
) -> None:
    """Download each MODEL, and convert it if the engine needs that."""
    engines, catalog = choose_engines(engine), load_catalog(cards)
    specs = [parse_spec(text, catalog, *engines) for text in sources]
    if not ignore_fit and (missing := [spec for spec in specs if not path_on_disk(spec)]):
        devices = _devices(missing)
        for spec in missing:
            check_fit(spec, devices[spec.engine])
    for spec in specs:
        files = fetch(spec, refresh=refresh)
        click.echo(printable(f"{spec.name} is ready for {spec.engine}: {files.path}"))


@click.command()
@click.argument("model")
@engine_option
@cards_option
def show(model: str, engine: str, cards: Path | None) -> None:
    """Print MODEL's profile, and where each value came from. Downloads nothing."""
    spec = parse_spec(model, load_catalog(cards), *choose_engines(engine), offline=True)
    heading = [("name", spec.name), ("engine", spec.engine), ("source", str(spec.source))]
    # `stored_path` says what is wrong with a folder that is there.
    if path := path_on_disk(spec) or stored_path(spec):
        files = local_files(spec) or ModelFiles(spec.name, path, spec.card)
        profile = resolve_profile(files)
        info = files.describe(profile)
        weights = filter(None, [info.architecture, info.quantization, format_size(info.size_bytes)])
        heading += [("path", str(path)), ("weights", ", ".join(weights))]
        if files.projector:
            heading += [("projector", str(files.projector))]
    else:
        profile = profile_of(ModelMetadata(), _card_of(spec))
        heading += [("path", "not on disk, so this is only what its card and family say")]
    if spec.draft:
        heading += [("draft", str(spec.draft_spec.source if spec.draft_spec else spec.draft))]
    if need := known_need(spec):
        heading += [("memory", format_size(need))]
    print_table(heading)
    click.echo()
    print_table([("SETTING", "VALUE", "FROM"), *_settings(profile), *_engine_settings(spec.card)])


def load_catalog(folder: Path | None) -> Catalog:
    catalog = Catalog.load(folder)
    for problem in catalog.problems:
        log.warning("%s", problem)
    return catalog


def _devices(specs: list[ModelSpec]) -> dict[str, Device]:
    return {engine: probe_device(engine) for engine in dict.fromkeys(s.engine for s in specs)}


def _card_of(spec: ModelSpec) -> Card:
    if not spec.card:
        raise RunnerError(f"{spec.name} has no card and is not on disk: `runner pull` it first")
    return spec.card


def _settings(profile: Profile) -> Iterator[tuple[str, str, str]]:
    values = dataclasses.asdict(profile)
    origins = values.pop("origins")
    values |= {f"sampling.{name}": value for name, value in values.pop("sampling").items()}
    for name in ("template", "tool_template"):
        values[name] = f"{len(values[name]):,} characters" if values[name] else None
    values["system"] = textwrap.shorten(values["system"], _SYSTEM_WIDTH)
    for name, value in values.items():
        yield name, _word(value), origins.get(name, "default")


def _engine_settings(card: Card | None) -> Iterator[tuple[str, str, str]]:
    if card:
        for name, value in msgspec.structs.asdict(card.engine).items():
            if value is not None:
                yield f"engine.{name}", _word(value), f"card {card.name}"


def _word(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Mapping):
        value = tuple(f"{name}={text}" for name, text in value.items())
    if isinstance(value, tuple):
        value = " ".join(value)
    return "-" if value in (None, "") else str(value)

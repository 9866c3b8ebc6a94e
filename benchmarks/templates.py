"""How many of a folder's chat templates Tutti can serve. Nothing is timed.

python -m benchmarks.templates llama.cpp/models/templates
"""

import tomllib
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

import click

from benchmarks.template_checks import checks
from benchmarks.template_checks.model import TemplateModel
from benchmarks.template_checks.served import served_cases
from runner.errors import InvalidRequest
from runner.models.profile import Profile

LABELS = tomllib.loads(Path(checks.__file__).with_name("labels.toml").read_text())


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--serve",
    "engine",
    type=click.Choice(["llamacpp", "mlx"]),
    help="Also send the call cases through HTTP, to scripted models on this engine.",
)
def main(folder: Path, engine: str | None) -> None:
    paths = sorted(folder.glob("*.jinja"))
    if not paths:
        raise click.UsageError(f"{folder} holds no .jinja file.")
    tried, passed = Counter[str](), Counter[str]()
    results = ((path.stem, *result) for path in paths for result in _run(path))
    served = served_cases(folder, engine) if engine else ()
    cases = ((name, "call cases hold through HTTP", faults) for name, faults in served)
    for name, check, faults in chain(results, cases):
        tried[check] += 1
        passed[check] += not faults
        if faults:
            click.echo(f"{name}: {check}: {'; '.join(faults)[:200]}")
    click.echo()
    for check, count in tried.items():
        click.echo(f"{passed[check]:3} of {count:3}  {check}")


def _run(path: Path) -> Iterator[tuple[str, list[str]]]:
    model = TemplateModel(path.read_text())
    yield "resolves to the labelled formats", _mislabelled(path.stem, model.profile)
    yield "renders a tool loop", (faults := checks.tool_loop(model))
    if faults:
        return
    yield "renders every accepted body, losing no text", checks.bodies(model)
    yield "keeps quoted markers as text", _faults(checks.markers, model)
    yield "shows schemas and names whole", checks.details(model)
    if model.profile.reasoning_format:
        yield "has one empty reasoning block at most", _faults(checks.empty_blocks, model)
    if model.profile.call_format:
        yield "parses a rendered call back", _faults(checks.round_trip, model)


def _faults(check: Callable[[TemplateModel], list[str]], model: TemplateModel) -> list[str]:
    try:
        return check(model)
    except InvalidRequest as error:
        return [str(error)]


def _mislabelled(name: str, profile: Profile) -> list[str]:
    faults = []
    for kind, found in (("reasoning", profile.reasoning_format), ("calls", profile.call_format)):
        label = next((label for label, names in LABELS[kind].items() if name in names), None)
        if found != label:
            faults.append(f"{kind} is {found}, not {label}")
    return faults


if __name__ == "__main__":
    main()

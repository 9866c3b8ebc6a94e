"""`runner usage`: requests and tokens by day, key and model."""

import csv
import io
import json
import re
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import click
import httpx

from coordinator.flags import option
from coordinator.logs import printable
from runner.cli.client import Client, with_client
from runner.cli.table import print_table, print_warnings

_option = partial(option, prefix="TUTTI_USAGE_")
_COUNTS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens", "total_tokens")
# A spreadsheet runs what follows one of these, at the start of a cell. Some end cells at `;`.
_FORMULA = re.compile(r"(^|;)(?=[\s\"]*[=+\-@＝＋－＠])")


@click.command()
@_option("--since", metavar="YYYY-MM-DD", help="The first day, in UTC.")
@_option("--until", metavar="YYYY-MM-DD", help="The last day.")
@_option("--days", type=click.IntRange(1, 36500), metavar="N", help="The last N days, with today.")
@_option("--name", "names", multiple=True, help="Only the key of this name. May be repeated.")
@_option(
    "--model",
    "models",
    multiple=True,
    metavar="PATTERN",
    help="Only these models. May be repeated.",
)
@_option(
    "--by",
    multiple=True,
    default=["day,key,model"],
    metavar="COLUMNS",
    help="One row for each of these, summed over the others.",
)
@_option(
    "--format",
    "style",
    type=click.Choice(["table", "json", "csv"], False),
    default="table",
)
@_option("--json", "as_json", is_flag=True, help="The same as --format json.")
@_option("--csv", "as_csv", is_flag=True, help="The same as --format csv.")
@with_client
def usage(client: Client, style: str, as_json: bool, as_csv: bool, **filters: Any) -> None:
    """Show requests and tokens by day, key and model. Only the admin sees other keys'."""
    if as_json and as_csv:
        raise click.UsageError("give --json or --csv, not both")
    query = _query(**filters)
    report = client.get(f"/api/usage?{httpx.QueryParams(query)}")
    rows, groups = report["usage"], query["by"].split(",")
    if as_json or style == "json":
        click.echo(json.dumps(rows, indent=2))
    elif as_csv or style == "csv":
        _print_csv(rows, groups)
    elif rows:
        _print_table(rows, groups)
    else:
        click.echo("No requests were counted.")
    print_warnings(report["warnings"])


def _query(
    since: str | None,
    until: str | None,
    days: int | None,
    names: tuple[str, ...],
    models: tuple[str, ...],
    by: tuple[str, ...],
) -> dict[str, Any]:
    if days and since:
        raise click.UsageError("give --days or --since, not both")
    if days:
        since = str(datetime.now(UTC).date() - timedelta(days - 1))
    groups = dict.fromkeys(" ".join(by).lower().replace(",", " ").split())
    return {"since": since, "until": until, "key": names, "model": models, "by": ",".join(groups)}


def _print_csv(rows: list[dict[str, Any]], groups: list[str]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*groups, *_COUNTS])
    for row in rows:
        labels = [_FORMULA.sub(r"\1'", printable(row[name])) for name in groups]
        writer.writerow([*labels, *(row[name] for name in _COUNTS)])
    click.echo(text.getvalue(), nl=False)


def _print_table(rows: list[dict[str, Any]], groups: list[str]) -> None:
    if len(rows) > 1:
        total = {name: sum(row[name] for row in rows) for name in _COUNTS}
        rows = [*rows, dict.fromkeys(groups, "") | {groups[0]: "Total"} | total]
    head = [name.removesuffix("_tokens").upper() for name in (*groups, *_COUNTS)]
    body = [[*(row[n] for n in groups), *(f"{row[n]:,}" for n in _COUNTS)] for row in rows]
    print_table([head, *body], numbers=len(_COUNTS))

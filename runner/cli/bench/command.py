"""`runner bench`: the speed of any OpenAI endpoint."""

import json
import secrets
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import click

from coordinator.flags import option
from coordinator.logs import printable
from runner.cli.bench import workloads
from runner.cli.bench.client import BenchClient
from runner.cli.bench.quartiles import Quartiles
from runner.errors import RunnerError

_KINDS = ("prose", "edit", "agents", "cached", "pause")
_COUNT = click.IntRange(1, 1024)
_TOKENS = click.IntRange(1, 1_000_000)
_SECONDS = click.IntRange(1, 86400)
_RATE = {"tokens_per_second": "tokens/s", "first_token_ms": "ms to the first token"}
_AGENTS = {"seconds": "s in all", "prompt_tokens": "prompt tokens", "cached_tokens": "were cached"}
_CACHED = {"cold_ms": "ms cold", "cached_ms": "ms cached", "speedup": "times as fast"}
_PAUSE = {"pause_ms": "ms of silence at most", "first_token_ms": "ms to prefill the prompt"}


class _Work(NamedTuple):
    name: str
    title: str
    run: Callable[[BenchClient, workloads.Round], workloads.Figures]
    shown: dict[str, str]  # figures, with the words that follow each


def _listed(kind: click.ParamType[Any]) -> Callable[[click.Context, click.Parameter, str], Any]:
    def convert(context: click.Context, parameter: click.Parameter, text: str) -> list[Any]:
        parts = (kind.convert(part.strip(), parameter, context) for part in text.split(","))
        return list(dict.fromkeys(parts))

    return convert


def _object(_: click.Context, __: click.Parameter, text: str | None) -> dict[str, Any]:
    try:
        fields = json.loads(text or "{}")
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise click.BadParameter('write a JSON object, such as {"top_k": 40}')
    return fields


@click.command()
@option("--url", default="http://127.0.0.1:8000", help="The server, or an SDK's base URL.")
@option("--key", help="An API key.")
@option("--model", help="The served model.  [default: the only one]")
@option(
    "--only",
    default=",".join(_KINDS),
    metavar="WORK[,WORK]",
    callback=_listed(click.Choice(_KINDS)),
    help="The work to time.",
)
@option("--rounds", type=_COUNT, default=3, help="How often each is timed.")
@option(
    "--concurrency",
    default="1,4,16",
    metavar="N[,N]",
    callback=_listed(_COUNT),
    help="Requests at once, for prose.",
)
@option("--tokens", type=_TOKENS, default=128, help="The length of each prose reply.")
@option("--agents", type=_COUNT, default=8, help="Agents that share the system prompt.")
@option("--turns", type=_COUNT, default=4, help="Turns of each agent.")
@option(
    "--prompt-tokens",
    type=_TOKENS,
    default=2000,
    help="The system prompt's length. `pause` sends twice as much.",
)
@option(
    "--body",
    metavar="JSON",
    callback=_object,
    help="Fields for every request. A null leaves that field out.",
)
@option(
    "--seed",
    type=int,
    help="Send the same prompts to another server.  [default: new ones, which no cache holds]",
)
@option("--timeout", type=_SECONDS, default=600, help="Seconds of silence allowed.")
@option("--json", "as_json", is_flag=True, help="Print every round's figures as JSON.")
def bench(url: str, key: str | None, model: str | None, as_json: bool, **flags: Any) -> None:
    """Time any OpenAI endpoint: prose, a code edit, agents, a cached prefix and pauses."""
    seed = secrets.randbelow(10**9) if flags["seed"] is None else flags["seed"]
    results = {}
    with closing(BenchClient(url, model or "", key, flags["body"], flags["timeout"])) as client:
        client.model = model or _only_model(client)
        client.warm_up()
        heading = f"{client.model} at {client}, seed {seed}: medians, with quartiles"
        click.echo(printable(heading), err=as_json)
        for work in _chosen(flags):
            rounds = [work.run(client, workloads.Round(seed, n)) for n in range(flags["rounds"])]
            results[work.name] = rounds
            click.echo(f"\n{work.title}", err=as_json)
            for figure, words in work.shown.items():
                quartiles = Quartiles.of([each[figure] for each in rounds])
                click.echo(f"  {quartiles} {words}", err=as_json)
    if as_json:
        about = {"version": 1, "url": str(client), "model": client.model, "seed": seed}
        click.echo(json.dumps(about | {"results": results}, indent=2))


def _only_model(client: BenchClient) -> str:
    models = client.chat_models()
    if not models:
        raise RunnerError(f"{client} lists no chat model: load one, or name it with --model")
    if len(models) > 1:
        raise RunnerError(f"choose a --model: {client} has {', '.join(models[:20])}")
    return models[0]


def _chosen(flags: dict[str, Any]) -> Iterator[_Work]:
    length, count, turns = flags["prompt_tokens"], flags["agents"], flags["turns"]
    # fmt: off
    works = [
        *(_Work(f"prose-{n}", f"Prose, {n} at once",
                partial(workloads.prose, requests=n, tokens=flags["tokens"]), _RATE)
          for n in flags["concurrency"]),
        _Work("edit", "A code edit", workloads.edit, _RATE | {"copied": "% of it copied"}),
        _Work("agents", f"{count} agents of {turns} turns, on one {length:,}-token system prompt",
              partial(workloads.agents, count=count, turns=turns, system_tokens=length), _AGENTS),
        _Work("cached", f"The first token after a {length:,}-token prefix",
              partial(workloads.cached, system_tokens=length), _CACHED),
        _Work("pause", f"A stream, while a {2 * length:,}-token prompt arrives",
              partial(workloads.pause, prompt_tokens=2 * length), _PAUSE),
    ]
    # fmt: on
    return (work for work in works if work.name.partition("-")[0] in flags["only"])

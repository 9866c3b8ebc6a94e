"""Whether one request can hurt the others, and how a request's cost grows with its size.

A scripted gpt-oss model runs on llama.cpp, with each process capped at 3 GB of address space.
Beside each heavy request, a bystander streams one long reply after another. Every request is within
the limit on a body's size.
"""

from functools import partial

import click

from benchmarks.isolation.heavy import isolation, slow_schema, turns
from benchmarks.isolation.measuring import SCRIPTS
from benchmarks.isolation.scaling import SCALED, scaling
from tests.support.models import scripted_model, small_model
from tests.support.processes import Runner, keep_to_loopback

CAPPED = ("sh", "-c", 'ulimit -v 2929687 && exec "$@"', "sh")  # in KiB


@click.command(help=__doc__)
@click.option("--only", type=click.Choice(["isolation", "turns", "scaling"]))
@click.option("--rounds", default=3, help="Requests of each size.")
def main(only: str | None, rounds: int) -> None:
    keep_to_loopback()
    model = scripted_model("harmony", "llamacpp", SCRIPTS)
    serve = partial(Runner, "llamacpp", prefix=CAPPED)
    if only in (None, "isolation"):
        with serve({"m": model}, "--context", 2048) as runner:
            isolation(runner)
        with serve({"m": model}, "--stall-timeout", 5) as runner:
            slow_schema(runner)
    if only in (None, "turns"):
        models = dict.fromkeys("mb", small_model())
        with serve(models, "--memory", "1K", "--ignore-fit") as runner:
            turns(runner)
    if only in (None, "scaling"):
        print("\n| Input | Sizes | Median times | Ratio | Memory added |\n|---|---|---|---|---|")
        for name in SCALED:
            with serve({"m": model}) as runner:  # a new one, with no freed memory to reuse
                scaling(runner, name, rounds)


if __name__ == "__main__":
    main()

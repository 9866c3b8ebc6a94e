"""A long prompt's first token when it is cold, restored from disk, and fetched from another node.

`moves` prefills one prompt once, on llama.cpp. It then sends the same prompt after SIGTERM and a
restart, after a drain to MLX, and after a drain back to a llama.cpp node with an empty cache.

`split` sends a new prompt to an MLX node without OpenBLAS, first alone and then beside a llama.cpp
node. No role is set, so measured speeds decide. It needs Linux, for MLX's reference BLAS.
"""

import shutil
import tempfile
from contextlib import ExitStack
from importlib.metadata import distribution
from pathlib import Path
from random import Random
from typing import Any

import click

from benchmarks.local_model import SMOLLM
from runner.cli.bench.texts import instructions, question
from runner.cli.table import print_table
from runner.engines.machine import usable_cores
from runner.models.catalog import Catalog
from runner.models.files import fetch
from runner.models.spec import parse_spec
from tests.support.models import chat_body
from tests.support.processes import Coordinator, Node, keep_to_loopback, wait_for

_TIMEOUT = 3600  # seconds, for a large model on a small machine
_REPLY_TOKENS = 8

Stats = dict[str, Any]


class Cluster(ExitStack):
    """Each node is named after its engine, and keeps its --home across restarts."""

    def __init__(self, sources: dict[str, str], tokens: int, flags: tuple[object, ...]) -> None:
        super().__init__()
        self._sources, self._tokens = sources, tokens
        self._timeouts = ("--stall-timeout", _TIMEOUT, "--drain-timeout", _TIMEOUT)
        self._flags = ("--context", tokens * 5 // 4 + 512, "--slots", 1, *flags)
        self._nodes: dict[str, Node] = {}
        self.homes = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._coordinator = self.enter_context(Coordinator(*self._timeouts))

    def start(self, engine: str, **environment: str) -> None:
        """Returns once it has answered a short request."""
        environment |= {"HF_HUB_OFFLINE": "1", "TUTTI_HOME": str(self.homes / engine)}
        flags = (self._coordinator.address, *self._flags, *self._timeouts, "--ignore-fit")
        node = Node(engine, engine, {"m": self._sources[engine]}, *flags, env=environment)
        self._nodes[engine] = self.enter_context(node)
        self._coordinator.wait_for_node(node, "m")
        self.ask("Hello", engine)

    def stop(self, engine: str) -> None:
        node = self._nodes.pop(engine)
        node.popen.terminate()
        node.popen.wait()

    def probed(self, source: str, target: str) -> None:
        def link() -> Any:
            return self._coordinator.nodes()[target]["workers"][0]["peers"].get(source)

        found = wait_for(link, "the probe", _TIMEOUT)
        verdict = (
            found["refusal"] or f"KL {found['kl']}, {found['bytes_per_second'] / 1e6:.0f} MB/s"
        )
        print(f"The probe from {source} to {target}: {verdict}", flush=True)
        if found["refusal"]:
            raise click.ClickException(
                "the pair was refused: use the same weights, or --transfer-kl"
            )

    def drain(self, engine: str) -> None:
        self._coordinator.http.post(f"/api/nodes/{engine}/drain").raise_for_status()

    def prompt(self, seed: int) -> str:
        random = Random(seed)
        return f"{instructions(random, self._tokens)}\n\n{question(random)}"

    def ask(self, text: str, node: str = "") -> Stats:
        response = self._coordinator.http.post(
            "/v1/chat/completions",
            json=chat_body("m", text, max_tokens=_REPLY_TOKENS),
            headers={"X-Tutti-Node": node} if node else {},
            timeout=_TIMEOUT,
        )
        reply = response.raise_for_status().json()
        return dict(reply["tutti"], message=reply["choices"][0]["message"])


def moves(cluster: Cluster, mlx: bool) -> dict[str, Stats]:
    prompt = cluster.prompt(0)
    cluster.start("llamacpp")
    if mlx:  # before the costly prefill, in case the pair is refused
        cluster.start("mlx")
        cluster.probed("llamacpp", "mlx")
        cluster.stop("mlx")
    rows = {"cold": cluster.ask(prompt)}
    print(f"Cold: {rows['cold']['first_token_seconds']:.2f} s", flush=True)
    cluster.stop("llamacpp")
    cluster.start("llamacpp")
    rows["after SIGTERM and a restart"] = cluster.ask(prompt)
    if mlx:
        cluster.start("mlx")
        cluster.probed("llamacpp", "mlx")
        cluster.drain("llamacpp")
        rows["after a drain to MLX"] = cluster.ask(prompt)
        cluster.stop("llamacpp")
        shutil.rmtree(cluster.homes / "llamacpp")
        cluster.start("llamacpp")
        cluster.probed("mlx", "llamacpp")
        cluster.drain("mlx")
        rows["after a drain back"] = cluster.ask(prompt)
    return rows


def split(cluster: Cluster) -> dict[str, Stats]:
    # Preloaded ahead of OpenBLAS, it takes its place.
    blas = next(Path(str(distribution("mlx").locate_file(""))).glob("mlx*.libs/libblas*"), None)
    if blas is None:
        raise click.ClickException("MLX has no reference BLAS here: pass --only moves")
    cluster.start("mlx", LD_PRELOAD=str(blas), LD_LIBRARY_PATH=str(blas.parent))
    rows = {"MLX alone": cluster.ask(cluster.prompt(1), "mlx")}
    cluster.start("llamacpp")
    cluster.probed("llamacpp", "mlx")
    cluster.probed("mlx", "llamacpp")
    return rows | {"MLX beside llama.cpp": cluster.ask(cluster.prompt(2), "mlx")}


def report(rows: dict[str, Stats], same_prompt: bool) -> None:
    first = next(iter(rows.values()))
    table = [("", "NODE", "TOKENS", "CACHED", "FROM", "FIRST TOKEN", "SOONER", "SAME REPLY")]
    for name, stats in rows.items():
        seconds = stats["first_token_seconds"]
        table.append(
            (
                name,
                stats["node"],
                str(stats["prompt_tokens"]),
                f"{stats['cached_tokens'] / stats['prompt_tokens']:.1%}",
                ", ".join(f"{k} {n}" for k, n in stats["cache_sources"].items() if n) or "-",
                f"{seconds:.3f} s",
                f"{first['first_token_seconds'] / seconds:.1f}x",
                ("yes" if stats["message"] == first["message"] else "no") if same_prompt else "-",
            )
        )
    print_table(table)


@click.command(help=__doc__)
@click.option("--model", default=SMOLLM, show_default=True, help="For `moves`.")
@click.option("--mlx-model", help="The same model's weights for MLX.  [default: --model]")
@click.option("--tokens", default=8000, show_default=True, help="About the prompt's length.")
@click.option("--mlx/--no-mlx", default=True, help="Without, only the restart is measured.")
@click.option("--split-model", default=SMOLLM, show_default=True)
@click.option("--split-tokens", default=1000, show_default=True)
@click.option("--only", type=click.Choice(["moves", "split"]))
@click.option("--threads", type=click.IntRange(1), default=usable_cores)
@click.option("--transfer-kl", default=0.01, show_default=True, help="As `runner` takes it.")
def main(
    model: str,
    mlx_model: str | None,
    tokens: int,
    mlx: bool,
    split_model: str,
    split_tokens: int,
    only: str | None,
    threads: int,
    transfer_kl: float,
) -> None:
    flags = ("--threads", threads, "--transfer-kl", transfer_kl)
    moving = {"llamacpp": model} | ({"mlx": mlx_model or model} if mlx else {})
    moving = {} if only == "split" else moving
    splitting = dict.fromkeys(("llamacpp", "mlx"), split_model) if mlx and only != "moves" else {}
    for engine, source in {*moving.items(), *splitting.items()}:
        fetch(parse_spec(source, Catalog.load(), engine))
    keep_to_loopback()
    if moving:
        with Cluster(moving, tokens, flags) as cluster:
            report(moves(cluster, mlx), same_prompt=True)
    if splitting:
        with Cluster(splitting, split_tokens, flags) as cluster:
            report(split(cluster), same_prompt=False)


if __name__ == "__main__":
    main()

"""Images on SmolVLM: the first token of a question and of its follow-up, and the greedy reply.

Each round draws a new picture, so that no cache holds it. Tutti on llama.cpp and llama-server get
the same two GGUF files and the same requests, one straight after the other. MLX gets one tile
(`detail: low`), since a tile takes it seconds on a CPU.
"""

import base64
import io
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from random import Random

import click
from PIL import Image, ImageDraw

from benchmarks.peers import install
from benchmarks.peers.pairing import Rounds, interleave
from benchmarks.peers.servers import LLAMA, OFFLINE, TUTTI, llama_server
from runner.cli.bench.client import BenchClient, Messages
from runner.cli.bench.quartiles import Quartiles
from runner.cli.bench.workloads import Figures
from runner.engines import ENGINES
from runner.engines.machine import usable_cores
from runner.models.catalog import Catalog
from runner.models.files import ModelFiles, fetch
from runner.models.spec import parse_spec
from tests.support.processes import Runner, keep_to_loopback

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLOURS = ("red", "green", "blue", "yellow", "black")
WIDTH, HEIGHT = 512, 256
QUESTION, FOLLOW_UP = "What colour is the circle?", "Describe the picture."
REPLY_TOKENS = 32
CONTEXT = 4096


def picture(number: int) -> tuple[str, str]:
    """A colour, and the data URL of a circle of it."""
    random, colour = Random(number), COLOURS[number % len(COLOURS)]
    image, file = Image.new("RGB", (WIDTH, HEIGHT), "white"), io.BytesIO()
    centre = random.randrange(128, WIDTH - 128), HEIGHT // 2
    ImageDraw.Draw(image).circle(centre, random.randrange(80, 120), colour)
    image.save(file, "PNG")
    return colour, f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def converse(
    client: BenchClient, number: int, detail: str, replies: dict[int, list[tuple[str, str]]]
) -> Figures:
    colour, url = picture(number)
    image = {"type": "image_url", "image_url": {"url": url, "detail": detail}}
    history: Messages = [{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}]
    first = client.chat(history, REPLY_TOKENS)
    history += [{"role": "assistant", "content": first.content}]
    second = client.chat([*history, {"role": "user", "content": FOLLOW_UP}], REPLY_TOKENS)
    replies.setdefault(number, []).append((first.content.strip(), second.content.strip()))
    return {
        "prompt tokens": first.prompt_tokens,
        "s to the first token": first.first_token,
        "s to the follow-up's": second.first_token,
        "times sooner": first.first_token / second.first_token,
        "named": colour in first.content.lower(),
    }


@contextmanager
def tutti(engine: str, threads: int) -> Iterator[BenchClient]:
    flags = ("--threads", threads, "--context", CONTEXT)
    with (
        Runner(engine, {"bench": SMOLVLM}, *flags, env=OFFLINE) as runner,
        closing(BenchClient(runner.url, "bench")) as client,
    ):
        client.warm_up()
        yield client


def print_figures(title: str, rounds: Rounds, contender: str) -> None:
    mine = [each[contender] for each in rounds]
    print(f"\n{title}: named the colour in {sum(each['named'] for each in mine)} of {len(mine)}")
    for figure in [name for name in mine[0] if name != "named"]:
        print(f"  {Quartiles.of([each[figure] for each in mine])} {figure}")


def beside_llama_server(files: ModelFiles, rounds: int, threads: int) -> None:
    replies: dict[int, list[tuple[str, str]]] = {}
    projector = ("--mmproj", str(files.projector))
    with (
        tutti("llamacpp", threads) as ours,
        llama_server(install.llama_server(), files.path, threads, CONTEXT, *projector) as peer,
    ):
        measure = partial(converse, detail="auto", replies=replies)
        measured = interleave({TUTTI: ours, LLAMA: peer.endpoint}, rounds, measure)
    print_figures("Tutti on llama.cpp", measured, TUTTI)
    print_figures(LLAMA, measured, LLAMA)
    first = "s to the first token"
    ratios = [each[TUTTI][first] / each[LLAMA][first] for each in measured]
    print(f"\nTutti's first token takes {Quartiles.of(ratios)} times llama-server's")
    different = [pair for pair in replies.values() if pair[0] != pair[1]]
    print(f"Both greedy replies agree in {rounds - len(different)} of {rounds} rounds")
    for pair in different:
        print(f"  {pair[0]} and {pair[1]}")


@click.command(help=__doc__)
@click.option("--engine", "engines", type=click.Choice(ENGINES), multiple=True, default=ENGINES)
@click.option("--rounds", type=click.IntRange(1, 64), default=3, show_default=True)
@click.option("--threads", type=click.IntRange(1), default=usable_cores)
def main(engines: tuple[str, ...], rounds: int, threads: int) -> None:
    files = {engine: fetch(parse_spec(SMOLVLM, Catalog.load(), engine)) for engine in engines}
    if "llamacpp" in engines:
        install.llama_server()
    keep_to_loopback()
    if "llamacpp" in engines:
        beside_llama_server(files["llamacpp"], rounds, threads)
    if "mlx" in engines:
        with tutti("mlx", threads) as client:
            measure = partial(converse, detail="low", replies={})
            print_figures("Tutti on MLX", interleave({TUTTI: client}, rounds, measure), TUTTI)


if __name__ == "__main__":
    main()

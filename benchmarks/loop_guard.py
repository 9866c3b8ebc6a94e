"""How often the loop guard cuts repetitive text that is no loop, and how many loops it catches.

The text is what Python and numpy install, and the machine's own logs. Each file is split into
replies of 2,048 SmolLM2 tokens.
"""

import base64
import random
import sysconfig
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import click
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.local_model import SMOLLM
from runner.generation.loop_guard import MAX_PERIOD, MIN_REPEATS, MIN_TOKENS, LoopGuard
from tutti_proto import generation_pb2 as pb

REPLY = 2048
FILE_BYTES = 24_000
LIBRARY = Path(sysconfig.get_path("stdlib"))
PACKAGES = Path(sysconfig.get_path("purelib"))


def _heads(paths: Iterable[Path]) -> Iterator[bytes]:
    for path in sorted(paths)[:100]:
        try:
            with path.open("rb") as file:
                yield file.read(FILE_BYTES)
        except OSError:
            continue


def _texts(paths: Iterable[Path]) -> list[str]:
    return [head.decode(errors="replace") for head in _heads(paths)]


def _matrices() -> Iterator[str]:
    rng = np.random.default_rng(0)
    for size in (8, 16, 32, 64):
        square = np.ones((size, size), int)
        sparse = (rng.random((size, size)) < 0.05).astype(int)
        for matrix in (np.eye(size, dtype=int), np.tril(square), sparse, square.cumsum(0)):
            yield str(matrix.tolist())


def corpus(logs: Path) -> dict[str, list[str]]:
    readmes = (path.read_text(errors="replace") for path in PACKAGES.glob("*.dist-info/METADATA"))
    images = [*LIBRARY.glob("idlelib/Icons/*.png"), *LIBRARY.glob("idlelib/Icons/*.gif")]
    packed = [*images, *LIBRARY.glob("ensurepip/_bundled/*.whl")]
    return {
        "source files": _texts(LIBRARY.glob("*.py")),
        "tables in source": _texts(LIBRARY.glob("encodings/cp*.py")),
        "CSV tables": _texts(PACKAGES.glob("numpy/**/*.csv")),
        "Markdown tables": [
            "".join(line for line in text.splitlines(True) if line.startswith("|"))
            for text in readmes
        ],
        "base64": [base64.encodebytes(head).decode() for head in _heads(packed)],
        "matrices (generated)": list(_matrices()),
        "logs": _texts(logs.glob("**/*.log")),
    }


def first_loop(tokens: Iterable[int]) -> int | None:
    guard = LoopGuard(pb.LoopGuard())
    return next((count for count, token in enumerate(tokens, 1) if guard.feed(token)), None)


@click.command(help=__doc__)
@click.option("--logs", type=Path, default=Path("/var/log"), help="A folder of *.log files.")
def main(logs: Path) -> None:
    tokenizer = Tokenizer.from_file(hf_hub_download(SMOLLM, "tokenizer.json"))
    prose: list[int] = []
    for kind, texts in corpus(logs).items():
        files = [tokenizer.encode(text).ids for text in texts]
        replies = [ids[at : at + REPLY] for ids in files for at in range(0, len(ids), REPLY)]
        replies = [reply for reply in replies if len(reply) >= MIN_TOKENS]
        began = time.process_time()
        cut = sum(first_loop(reply) is not None for reply in replies)
        cost = (time.process_time() - began) / max(1, sum(map(len, replies)))
        print(f"{kind:22} {cut} of {len(replies)} replies cut; {cost * 1e6:.2f} µs a token")
        prose = prose or [token for reply in replies for token in reply]

    rng, caught, tries = random.Random(0), 0, 4
    for period in list(range(1, MAX_PERIOD + 1)) * tries:
        start, lead = rng.randrange(len(prose) - REPLY), rng.randrange(1000)
        cycle = prose[start + lead : start + lead + period]
        span = max(MIN_TOKENS, MIN_REPEATS * period)
        caught += first_loop(prose[start : start + lead] + (cycle * span)[:span]) is not None
    print(f"loops of period 1 to {MAX_PERIOD}: {caught} of {MAX_PERIOD * tries} caught in time")


if __name__ == "__main__":
    main()

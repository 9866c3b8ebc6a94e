"""Shows sizes, and progress: a bar on a terminal, or a few lines in a log."""

import logging
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

log = logging.getLogger(__name__)

# Bytes done, bytes in all, and the stage: downloading, converting or quantizing.
Progress = Callable[[int, int, str], None]
GB = 10**9  # as model pages state sizes


def format_size(size: float) -> str:
    if 0 < size < 10**6:
        return f"{math.ceil(size / 1000)} kB"
    return f"{size / GB:.1f} GB" if size >= GB else f"{size / 10**6:.0f} MB"


@contextmanager
def show_progress(label: str) -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield _logged(label)
        return
    from tqdm import tqdm

    bars: dict[str, tqdm[NoReturn]] = {}

    def draw(done: int, total: int, stage: str) -> None:
        # Made late, so that bytes from an earlier attempt do not count towards the speed.
        if stage not in bars:
            close()
            title = f"{stage} {label}"
            bars[stage] = tqdm(desc=title, initial=done, total=total, unit="B", unit_scale=True)
        bars[stage].update(done - bars[stage].n)

    def close() -> None:
        for bar in bars.values():
            bar.close()

    try:
        yield draw
    finally:
        close()


def _logged(label: str) -> Progress:
    last = None

    def report(done: int, total: int, stage: str) -> None:
        nonlocal last
        if total and (tenth := (stage, done * 10 // total)) != last:
            last = tenth
            log.info("%s %s: %d%% of %s", stage, label, done * 100 // total, format_size(total))

    return report

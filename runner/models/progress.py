"""Shows sizes, and progress: a bar on a terminal, or a few lines in a log."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

Progress = Callable[[int, int], None]  # bytes done, and bytes in all
GB = 10**9  # as model pages state sizes


def format_size(size: float) -> str:
    return f"{size / GB:.1f} GB" if size >= GB else f"{size / 10**6:.0f} MB"


@contextmanager
def show_progress(label: str) -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield _logged(label)
        return
    from tqdm import tqdm

    bar = None

    def draw(done: int, total: int) -> None:
        nonlocal bar
        # Made late, so that bytes from an earlier attempt do not count towards the speed.
        if bar is None:
            bar = tqdm(desc=label, initial=done, total=total, unit="B", unit_scale=True)
        bar.update(done - bar.n)

    try:
        yield draw
    finally:
        if bar is not None:
            bar.close()


def _logged(label: str) -> Progress:
    last = -1

    def report(done: int, total: int) -> None:
        nonlocal last
        if total and (tenth := done * 10 // total) != last:
            last = tenth
            log.info("downloading %s: %d%% of %s", label, done * 100 // total, format_size(total))

    return report

"""Shows a download to the operator: a bar on a terminal, and a few lines in a log."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from runner.models.sizes import format_size

log = logging.getLogger(__name__)

Progress = Callable[[int, int], None]  # bytes done, and bytes in all


@contextmanager
def shown(label: str) -> Iterator[Progress]:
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

    def note(done: int, total: int) -> None:
        nonlocal last
        if total and (tenth := done * 10 // total) != last:
            last = tenth
            log.info("downloading %s: %d%% of %s", label, done * 100 // total, format_size(total))

    return note

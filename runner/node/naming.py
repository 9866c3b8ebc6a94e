"""A name for a node that was given none."""

import itertools
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout


@contextmanager
def default_name(engine: str, home: Path) -> Iterator[str]:
    """The same after a restart, and different for each runner on one machine."""
    base = f"{socket.gethostname().partition('.')[0].lower()}-{engine}"
    with ExitStack() as held:
        for number in itertools.count(1):
            name = base if number == 1 else f"{base}-{number}"
            try:
                home.mkdir(mode=0o700, parents=True, exist_ok=True)
                held.enter_context(FileLock(home / f"{name}.lock", blocking=False))
            except Timeout:
                continue
            except OSError:
                pass  # a read-only home: the coordinator reports a clash if there is one
            break
        yield name

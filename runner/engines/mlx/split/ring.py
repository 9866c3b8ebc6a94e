"""Joining `mlx.distributed`'s ring, which a process can do only once."""

import json
import os
import signal
import socket
from tempfile import NamedTemporaryFile

import mlx.core as mx

from runner.errors import RunnerError

FORM_SECONDS = 30.0


def free_address(host: str) -> str:
    with socket.create_server((host, 0)) as probe:
        return f"{host}:{probe.getsockname()[1]}"


def join_ring(rank: int, addresses: list[str]) -> mx.distributed.Group:
    """On the main thread only."""
    # MLX waits for its neighbour with no timeout and holds the GIL, so only a signal ends that.
    handler = signal.signal(signal.SIGALRM, lambda *_: None)
    timer = signal.setitimer(signal.ITIMER_REAL, FORM_SECONDS, 0.5)
    try:
        with NamedTemporaryFile("w") as hosts:
            json.dump([[address] for address in addresses], hosts)
            hosts.flush()
            os.environ.update(MLX_HOSTFILE=hosts.name, MLX_RANK=str(rank))
            return mx.distributed.init(strict=True, backend="ring")
    except RuntimeError as error:
        raise RunnerError(
            f"the ring of {', '.join(addresses)} did not form ({error}): each of these machines "
            "must reach the next one, and the last the first, on any port; check their firewalls"
        ) from error
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)

"""MLX shards on threads, and heads in processes of their own: a process joins one ring only."""

import multiprocessing
import socket
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress

from runner.engines.interface import EngineSettings
from runner.engines.mlx.split.shard import Shard, listen


@contextmanager
def shard_of(folder, check_fit=lambda ranks: None, **settings):
    """Its address. Each rank is a real process."""
    shard = Shard(folder, EngineSettings(threads=1, **settings), check_fit)

    def serve():
        with suppress(OSError):
            shard.serve(listener)

    with listen("127.0.0.1", 0) as listener:
        threading.Thread(target=serve, daemon=True).start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)


def as_head(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()

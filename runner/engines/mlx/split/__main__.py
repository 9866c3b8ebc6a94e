"""A shard's rank in one group. It ends with the group, since a ring cannot be joined twice."""

import os

from runner.errors import RunnerError
from tutti_proto.ipc import Parent


def serve(parent: Parent) -> None:
    from runner.engines.mlx.split.messages import Done
    from runner.engines.mlx.split.rank import Rank, load_part, make_offer

    path, host, settings = parent.receive()
    parent.send(make_offer(path, host))
    model, loaded = load_part(path, parent.receive(), settings)
    parent.send(loaded)
    rank = Rank(path, model, parent.receive(), settings)
    parent.send(Done())
    while True:
        _, done = rank.apply(parent.receive())
        parent.send(done)


if __name__ == "__main__":
    parent = Parent()

    from runner.engines.mlx.split.messages import Failed

    try:
        serve(parent)
    except Exception as error:
        known = isinstance(error, RunnerError)
        parent.send(Failed.because(error if known else f"{type(error).__name__}: {error}"))
    os._exit(1)  # MLX's exit handlers may wait for the ring

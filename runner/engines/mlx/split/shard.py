"""A shard's listener. It gives one head at a time a process that holds a part of the model."""

import logging
import socket
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import NoReturn

from runner.engines import worker_environment
from runner.engines.interface import EngineSettings
from runner.engines.mlx.split import messages
from runner.engines.mlx.split.messages import Channel
from runner.engines.shard_network import (
    MLX_GREETING,
    cannot_listen,
    listening_address,
    read_greeting,
)
from runner.errors import RunnerError
from tutti_proto.ipc import Child

log = logging.getLogger(__name__)

_GREETING_SECONDS = 10.0
_HANDOVER_SECONDS = 2.0  # a restarted head may come before its last rank has ended


def listen(host: str, port: int) -> socket.socket:
    host = listening_address(host)
    try:
        return socket.create_server((host, port))
    except OSError as error:
        raise cannot_listen(host, port, str(error.strerror).partition(" (")[0]) from None


class Shard:
    """The model is the operator's: nothing that a head sends names a file."""

    def __init__(
        self, path: Path, settings: EngineSettings, check_fit: Callable[[int], None]
    ) -> None:
        """`check_fit` is given the number of ranks, and raises RunnerError."""
        self._path, self._settings, self._check_fit = path, settings, check_fit
        self._hello = messages.Hello(messages.versions())
        self._taken = threading.Lock()

    def serve(self, listener: socket.socket) -> NoReturn:
        while True:
            with suppress(ConnectionError):
                connection, (peer, _) = listener.accept()
                threading.Thread(target=self._greet, args=(connection, peer), daemon=True).start()

    def _greet(self, connection: socket.socket, peer: str) -> None:
        with connection, suppress(OSError):
            connection.settimeout(_GREETING_SECONDS)
            if not read_greeting(connection):
                return
            connection.sendall(MLX_GREETING)
            with closing(Channel(connection)) as head:
                head.send(self._hello)
                ranks = head.receive(messages.Join).ranks
                connection.settimeout(None)
                try:
                    self._admit(head, peer, ranks)
                except RunnerError as error:
                    log.error("refused the head at %s: %s", peer, error)
                    head.send(messages.Failed.because(error))

    def _admit(self, head: Channel, peer: str, ranks: int) -> None:
        self._check_fit(ranks)
        if not self._taken.acquire(timeout=_HANDOVER_SECONDS):
            raise RunnerError("it serves one head at a time: stop the one that holds it")
        try:
            log.info("the head at %s is here, for a group of %d", peer, ranks)
            self._relay(head)
        finally:
            self._taken.release()
            log.info("the head at %s has left", peer)

    def _relay(self, head: Channel) -> None:
        """This process does no computing, so it sees a head leave whatever the rank waits for."""
        # Quiet, since MLX prints a line for each failed read. Its error reaches the log.
        rank = Child(__package__, environment=worker_environment("mlx"), quiet=True)
        answers = threading.Thread(target=_relay_answers, args=(rank, head), daemon=True)
        answers.start()
        try:
            rank.send((self._path, head.socket.getsockname()[0], self._settings))
            rank.send(head.receive(messages.Ring))
            rank.send(head.receive(messages.Limits))
            while True:
                rank.send(head.receive(messages.Command))
        finally:
            rank.kill()
            answers.join()


def _relay_answers(rank: Child, head: Channel) -> None:
    with suppress(OSError):
        while True:
            answer = rank.receive(messages.ShardMessage)
            if isinstance(answer, messages.Failed):
                log.error("%s", answer.reason)
            head.send(answer)
    head.hang_up()

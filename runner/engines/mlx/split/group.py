"""The head's connections to its shards: reaching them, and ending the worker when one is lost."""

import ipaddress
import logging
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

from msgspec import Struct

from runner.engines.mlx.model import one_line
from runner.engines.mlx.split import messages
from runner.engines.mlx.split.messages import Channel
from runner.engines.shard_network import MLX_GREETING, dial, endpoints_of, read_greeting
from runner.errors import RunnerError

log = logging.getLogger(__name__)

CONNECT_SECONDS = 5.0  # a shard may be starting
_POLL_SECONDS = 0.25
_REASON_SECONDS = 1.0  # a broken ring is often noticed before the shard's reason arrives
_GRACE_SECONDS = 5.0  # for a load to fail by itself, with that reason


class Group:
    """The shards, in the order of their ranks."""

    def __init__(self, addresses: Sequence[str]) -> None:
        self.endpoints = endpoints_of(addresses)
        _check_endpoints(self.endpoints)
        self._serving = False
        self._loss = ""
        self._lost, self._closed = threading.Event(), threading.Event()
        with ExitStack() as stack:
            self._channels = [stack.enter_context(closing(_connect(e))) for e in self.endpoints]
            self._connections = stack.pop_all()
        # The last shard closes the ring, so this is an address that it can reach.
        self.host: str = self._channels[-1].socket.getsockname()[0]
        self._answers: list[SimpleQueue[Any]] = [SimpleQueue() for _ in self.endpoints]
        for index in range(len(self.endpoints)):
            threading.Thread(target=self._read, args=(index,), daemon=True).start()

    def send(self, each: Sequence[Struct]) -> None:
        for channel, message in zip(self._channels, each, strict=True):
            with suppress(OSError):  # its reader reports that
                channel.send(message)

    def broadcast(self, message: Struct) -> None:
        self.send([message] * len(self._channels))

    def gather(self, kind: type, seconds: float | None = None) -> list[Any]:
        """Each shard's next answer."""
        answers = []
        for endpoint, queue in zip(self.endpoints, self._answers, strict=True):
            try:
                answers.append(queue.get(timeout=seconds))
            except Empty:
                raise RunnerError(
                    f"the shard at {endpoint} gave no answer in {seconds:g} s"
                ) from None
            if not isinstance(answers[-1], kind):
                raise RunnerError(self._loss or f"the shard at {endpoint} is out of step")
        return answers

    @contextmanager
    def forming(self) -> Iterator[None]:
        """Within it a lost shard fails the load. After it, one ends this process at once."""
        try:
            yield
            self._serving = True
            if self._lost.is_set():
                raise RunnerError(self._loss)
        except Exception as error:
            lost = self._lost.wait(_REASON_SECONDS)
            self.close()
            raise RunnerError(self._loss) if lost else error from None

    def abandon(self, error: Exception) -> NoReturn:
        """The ranks are out of step. Only a new worker can form a new ring."""
        self._lost.wait(_REASON_SECONDS)
        _end_worker(self._loss or f"the split model failed ({one_line(error)})")

    def close(self) -> None:
        self._closed.set()
        self._connections.close()

    def _read(self, index: int) -> None:
        endpoint, channel = self.endpoints[index], self._channels[index]
        loss = f"lost the shard at {endpoint}; the model comes back when it does"
        with suppress(OSError, ValueError):  # the second after `close`
            while not isinstance(answer := channel.receive(messages.ShardMessage), messages.Failed):
                self._answers[index].put(answer)
            loss = f"the shard at {endpoint} says: {answer.reason}"
        self._loss = self._loss or loss
        self._lost.set()
        for queue in self._answers:
            queue.put(None)
        # The engine's thread may be idle, or wait for ever in the ring.
        if not self._closed.wait(0 if self._serving else _GRACE_SECONDS):
            _end_worker(self._loss)


def _end_worker(reason: str) -> NoReturn:
    """Its replies fail over, where an error would fail them."""
    log.error("%s", reason)
    os._exit(1)


def _check_endpoints(endpoints: list[str]) -> None:
    if len(endpoints) >= messages.MAX_RANKS:
        raise RunnerError(f"a ring has at most {messages.MAX_RANKS} ranks: name fewer --shards")
    if len({ipaddress.ip_address(e.partition(":")[0]).is_loopback for e in endpoints}) > 1:
        raise RunnerError(
            "shards on other machines cannot reach one on loopback: start that one with --host "
            "and this machine's address"
        )


def _connect(endpoint: str) -> Channel:
    host, _, port = endpoint.partition(":")
    command = f"`runner shard --engine mlx --model MODEL --host {host} --port {port}`"
    deadline = time.monotonic() + CONNECT_SECONDS
    while True:
        try:
            connection = dial(endpoint, CONNECT_SECONDS)
            break
        except OSError:
            if time.monotonic() > deadline:
                raise RunnerError(
                    f"no shard is at {endpoint}: on that machine, run {command}"
                ) from None
            time.sleep(_POLL_SECONDS)
    with ExitStack() as stack:
        stack.enter_context(connection)
        try:
            connection.sendall(MLX_GREETING)
            if not read_greeting(connection):
                raise RunnerError(
                    f"what listens at {endpoint} is no MLX shard: for one of llama.cpp, use "
                    f"--engine llamacpp here, or else run {command} there"
                )
            channel = stack.enter_context(closing(Channel(connection)))
            _check_versions(endpoint, channel.receive(messages.Hello).versions)
        except OSError:
            raise RunnerError(
                f"the shard at {endpoint} does not answer: check the network, and that it was "
                f"started as {command}"
            ) from None
        connection.settimeout(None)
        stack.pop_all()
    return channel


def _check_versions(endpoint: str, theirs: dict[str, str]) -> None:
    for name, ours in messages.versions().items():
        if theirs.get(name) != ours:
            raise RunnerError(
                f"the shard at {endpoint} has {name} {theirs.get(name)}, and this machine {ours}: "
                "install the same versions of Tutti, MLX and mlx-lm on both"
            )

"""Real `runner`, `coordinator` and Redis processes, on a network with only loopback."""

import ctypes
import fcntl
import itertools
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

BIN = Path(sys.executable).parent
TIMEOUT = 120
# Below the ports that the kernel hands out, with a range for each process of a test run.
_FIRST_PORT = 20_000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 12)
_ports = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + 1000))


def free_port():
    """One that nothing else takes while its server starts."""
    for port in _ports:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def wait_for(condition, what="a condition", timeout=TIMEOUT):
    """Return the first true value of `condition`; a connection that fails counts as false."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if value := condition():
                return value
        time.sleep(0.05)
    raise AssertionError(f"gave up waiting for {what}")


class Process:
    """A command in a process group of its own, with a --home of its own. Use it in `with`."""

    def __init__(self, program, *arguments, env=None, prefix=()):
        self.folder = Path(tempfile.mkdtemp(prefix="tutti-test-"))
        self.home = self.folder / "home"
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("TUTTI_")}
        environment = inherited | {"TUTTI_HOME": str(self.home)} | (env or {})
        with (self.folder / "output").open("wb") as output:
            self.popen = subprocess.Popen(
                [*prefix, BIN / program, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                cwd=self.folder,
                start_new_session=True,
            )

    @property
    def output(self):
        return (self.folder / "output").read_text(errors="replace")

    def wait_for(self, condition, what="a condition"):
        def while_alive():
            ended = self.popen.poll() is not None
            with suppress(httpx.TransportError):
                if value := condition():
                    return value
            assert not ended, "it exited"

        try:
            return wait_for(while_alive, what)
        except AssertionError as error:
            raise AssertionError(f"{what}: {error}. Its output:\n{self.output}") from None

    def wait_for_output(self, text):
        self.wait_for(lambda: text in self.output, f"the output {text!r}")

    def workers(self):
        found = []
        for child in psutil.Process(self.popen.pid).children():
            with suppress(psutil.NoSuchProcess):
                found += [child] if "runner.node" in child.cmdline() else []
        return found

    def exit_status(self):
        return self.popen.wait(TIMEOUT)

    def signal_all(self, number):
        """As a dying, frozen or waking machine does: to the supervisor and its workers."""
        with suppress(ProcessLookupError):
            os.killpg(self.popen.pid, number)

    def kill(self):
        self.signal_all(signal.SIGKILL)
        self.popen.wait()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.kill()
        if failure:
            print(self.output)
        shutil.rmtree(self.folder, ignore_errors=True)


class Server(Process):
    """A process that answers HTTP. `http` is a client whose base URL is `url`."""

    def __init__(self, program, *arguments, port=None, grpc_port=None, key=None, **options):
        self.port, self.grpc_port = port or free_port(), grpc_port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.address = f"127.0.0.1:{self.grpc_port}"
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=TIMEOUT)
        ports = ("--port", self.port, "--grpc-port", self.grpc_port)
        super().__init__(program, *ports, *arguments, **options)

    def nodes(self):
        return {node["name"]: node for node in self.http.get("/api/cluster").json()["nodes"]}

    def wait_for_node(self, node, *models):
        """Wait until the node's workers serve these models through this coordinator."""

        def serves():
            entry = self.nodes().get(node.name)
            return entry and set(models) <= set(entry["models"])

        node.wait_for(serves, f"{node.name} to serve {models}")

    def __exit__(self, *failure):
        self.http.close()
        super().__exit__(*failure)


class Coordinator(Server):
    """`coordinator`, which answers by the time that `with` is entered."""

    def __init__(self, *arguments, **options):
        super().__init__("coordinator", *arguments, **options)

    def __enter__(self):
        return _started(self, "Try ")


class Runner(Server):
    """`runner` alone, with its models loaded by the time that `with` is entered."""

    def __init__(self, engine, models, *arguments, **options):
        super().__init__("runner", *_node_flags(engine, models), *arguments, **options)

    def __enter__(self):
        return _started(self, "Try ")


class Node(Process):
    """`runner --join`. Nothing is waited for: see `Coordinator.wait_for_node`."""

    def __init__(self, name, engine, models, address, *arguments, **options):
        self.name = name
        flags = (*_node_flags(engine, models), "--name", name, "--join", address)
        super().__init__("runner", *flags, *arguments, **options)


def _node_flags(engine, models):
    """`models` maps each served name to its source."""
    flags = [flag for name, source in models.items() for flag in ("--model", f"{name}={source}")]
    return ["--engine", engine, "--threads", 1, *flags]


def _started(process, last_line):
    try:
        process.wait_for_output(last_line)
    except BaseException:
        process.__exit__(None)
        raise
    return process


class RedisServer(Process):
    def __init__(self, port=None, *arguments):
        program = shutil.which("redis-server")
        assert program, "redis-server is not installed: `make test` installs it"
        self.port = port or free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        flags = ("--port", self.port, "--bind", "127.0.0.1", "--save", "", *arguments)
        super().__init__(program, *flags)

    def __enter__(self):
        self.wait_for_output("Ready to accept connections")
        return self


_CLONE_NEWNET = 0x40000000
_SET_INTERFACE_FLAGS = 0x8914
_UP_LOOPBACK_RUNNING = 0x49


def keep_to_loopback():
    """Move this thread, and all that it starts, to a network of its own. That needs root."""
    if sys.platform != "linux" or ctypes.CDLL(None).unshare(_CLONE_NEWNET):
        return False
    with socket.socket() as handle:
        fcntl.ioctl(
            handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP_LOOPBACK_RUNNING)
        )
    return True

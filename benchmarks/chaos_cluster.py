"""The chaos benchmark's cluster, and the faults that can be injected."""

import json
import random
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import Coordinator, Node, Process, RedisServer, wait_for

KEY = "chaos"
MODEL = "scripted"
NODES = ("llamacpp-1", "mlx-1", "llamacpp-2", "mlx-2")
_HUB = "10.99.0.1"


class ChaosCluster(ExitStack):
    """With `isolated`, each node has a network namespace of its own, behind a veth link."""

    def __init__(self, model_for: Callable[[str], object], isolated: bool) -> None:
        super().__init__()
        self.noticed: dict[str, list[float]] = {}  # seconds, by fault
        self.damaged_files = 0
        self._model_for = model_for
        self._isolated = isolated
        self._nodes: dict[str, Any] = {}
        self._prefixes: dict[str, list[str]] = {}

    def start(self) -> None:
        self._homes = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._redis = self.enter_context(RedisServer())
        host = _HUB if self._isolated else "127.0.0.1"
        if self._isolated:
            _ip([], f"address add {_HUB}/32 dev lo")
        flags = ["--host", "0.0.0.0", "--advertise", host, "--admin-key", KEY]
        # The scripted model prefills too quickly for a transfer to be worth it.
        flags += ["--cache-transfer", "always"]
        flags += ["--redis", self._redis.url, "--log-format", "json"]
        first = self.enter_context(Coordinator(*flags, key=KEY))
        second = self.enter_context(Coordinator(*flags, "--home", first.home, key=KEY))
        self.coordinators = (first, second)
        # Nodes are told only of the first, and learn of the second through Redis.
        self._address = f"{host}:{first.grpc_port}"
        (self._token,) = re.findall(r"--join-token (\S+)", first.output)
        for number, name in enumerate(NODES, 1):
            self._prefixes[name] = self._isolate(name, number) if self._isolated else []
            self._start_node(name)
        self.wait_for_all_nodes()

    def _isolate(self, name: str, number: int) -> list[str]:
        hold = ("-n", "sh", "-c", "echo ready; exec sleep infinity")
        holder = self.enter_context(Process(shutil.which("unshare"), *hold))
        holder.wait_for_output("ready")
        inside = ["nsenter", "-n", "-t", str(holder.popen.pid)]
        _ip([], f"link add {name} type veth peer name uplink netns {holder.popen.pid}")
        _ip([], f"address add 10.99.{number}.1/24 dev {name}", f"link set {name} up")
        _ip(inside, f"address add 10.99.{number}.2/24 dev uplink", "link set uplink up")
        _ip(inside, "link set lo up", f"route add default via 10.99.{number}.1")
        return inside

    def _start_node(self, name: str) -> None:
        engine = name.partition("-")[0]
        flags = (self._address, "--join-token", self._token, "--slots", 2, "--context", 4096)
        # Without the RAM tier, all that is saved is read back from files.
        tiers = ("--home", self._homes / name, "--cache-ram", 0)
        models = {MODEL: self._model_for(engine)}
        node = Node(name, engine, models, *flags, *tiers, prefix=self._prefixes[name])
        self._nodes[name] = self.enter_context(node)

    def wait_for_all_nodes(self) -> None:
        for coordinator in self.coordinators:
            for node in self._nodes.values():
                coordinator.wait_for_node(node, MODEL)

    def kill(self, name: str) -> None:
        self._inject("kill", name, self._nodes[name].kill)
        self._start_node(name)

    def terminate(self, name: str) -> None:
        self._inject("terminate", name, self._nodes[name].popen.terminate)
        self._nodes[name].exit_status()
        self._start_node(name)

    def freeze(self, name: str) -> None:
        self._inject("freeze", name, lambda: self._nodes[name].signal_all(signal.SIGSTOP))
        self._nodes[name].signal_all(signal.SIGCONT)

    def partition(self, name: str) -> None:
        self._inject("partition", name, lambda: _ip([], f"link set {name} down"))
        _ip([], f"link set {name} up")

    def drain(self, name: str) -> None:
        self._wait_for_work(name)
        self._command(name, "drain")
        wait_for(lambda: not self._state(name, "running"), f"{name}'s replies to move")
        time.sleep(0.5)  # later requests fetch from it too
        self._command(name, "resume")

    def kill_source(self, name: str) -> None:
        """While another node is fetching a cache from it."""

        def drained_into_transfer() -> bool:
            self._command(name, "resume")
            self._wait_for_work(name)
            self._command(name, "drain")
            return any(self._state(name, "exports") for _ in range(50))

        wait_for(drained_into_transfer, f"a transfer from {name}")
        self._nodes[name].kill()
        self._start_node(name)

    def cut_cache_files(self, _: str) -> None:
        """On every node, while it runs: a file is cut short, has a byte changed, or is left."""
        for path in self._homes.glob("*/kv-cache/*/*.kv"):
            with suppress(FileNotFoundError), path.open("r+b") as file:
                place, kind = random.randrange(path.stat().st_size + 1), random.randrange(3)
                if kind == 0:
                    file.truncate(place)
                elif kind == 1:
                    file.seek(place)
                    file.write(random.randbytes(1))
                self.damaged_files += kind < 2

    def counts(self, metric: str, label: str) -> Counter[str]:
        """A metric's totals over both coordinators, by one label."""
        totals: Counter[str] = Counter()
        for coordinator in self.coordinators:
            for family in text_string_to_metric_families(coordinator.http.get("/metrics").text):
                for sample in family.samples:
                    if sample.name == f"tutti_{metric}_total":
                        totals[sample.labels[label]] += int(sample.value)
        return totals

    def _command(self, name: str, verb: str) -> None:
        self.coordinators[0].wait_for_node(self._nodes[name], MODEL)
        self.coordinators[0].http.post(f"/api/nodes/{name}/{verb}").raise_for_status()

    def _state(self, name: str, field: str) -> Any:
        return self.coordinators[0].nodes().get(name, {}).get(field)

    def _wait_for_work(self, name: str) -> None:
        for coordinator in self.coordinators:
            coordinator.wait_for_node(self._nodes[name], MODEL)
        wait_for(lambda: self._state(name, "running"), "work")

    def restart_redis(self, _: str) -> None:
        self._redis.kill()
        self._wait_for_store("redis-down")
        self._redis = self.enter_context(RedisServer(self._redis.port))
        self._wait_for_store("redis")

    def _wait_for_store(self, state: str) -> None:
        def stores() -> set[str]:
            views = (each.http.get("/api/cluster").json() for each in self.coordinators)
            return {view["coordinator"]["store"] for view in views}

        wait_for(lambda: stores() == {state}, f"the store to be {state}")

    def _inject(self, fault: str, name: str, act: Callable[[], None]) -> None:
        """Act while the node has work, and return once both coordinators have dropped it."""
        self._wait_for_work(name)
        began = time.time()
        act()
        for coordinator in self.coordinators:
            left = wait_for(lambda c=coordinator: _departure(c, name, began), f"{name} to leave")
            self.noticed.setdefault(fault, []).append(left - began)


def _departure(coordinator: Any, name: str, since: float) -> float | None:
    lines = re.findall(r'.*"worker left".*\n', coordinator.output)
    entries = (entry for entry in map(json.loads, lines) if entry["node"] == name)
    times = (datetime.fromisoformat(entry["time"]).timestamp() for entry in entries)
    return next((when for when in times if when > since - 0.001), None)


def _ip(prefix: list[str], *commands: str) -> None:
    for command in commands:
        subprocess.run([*prefix, "ip", *command.split()], check=True)

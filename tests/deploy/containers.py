"""Runs what a container would, outside one: its image's command, with its whole environment.

Only what a container has to itself is changed: /data, its ports, and the names of its peers.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache

import httpx

from tests.support.models import ROOT
from tests.support.processes import BIN, TIMEOUT, Process, free_port

DEPLOY = ROOT / "deploy"
IMAGES = {
    "tutti-coordinator": "coordinator",
    "tutti-worker-cpu": "cpu",
    "tutti-worker-cuda": "cuda",
}
# The ports that are defaults, and the variables that move them.
_DEFAULT_PORTS = {"TUTTI_PORT": "8000", "TUTTI_GRPC_PORT": "50051"}


@cache
def cluster_secrets():
    """What `deploy/.env` would hold."""
    script = (DEPLOY / "make_env.py").read_text()
    made = subprocess.run(
        [sys.executable, "-"], input=script, text=True, stdout=subprocess.PIPE, check=True
    )
    return dict(line.split("=", 1) for line in made.stdout.splitlines())


def instructions(name):
    """The Dockerfile of an image, as (keyword, text) pairs."""
    text = (DEPLOY / "docker" / f"{IMAGES[name]}.Dockerfile").read_text()
    lines = re.sub(r"(?m)^#.*\n", "", text).replace("\\\n", " ").splitlines()
    return [tuple(line.split(" ", 1)) for line in lines if line]


@dataclass
class Image:
    user: str
    environment: dict
    command: list
    health_check: list

    @classmethod
    def named(cls, name):
        last = dict(instructions(name))
        init, _, *command = json.loads(last["ENTRYPOINT"])
        assert init == "tini"
        environment = dict(word.split("=", 1) for word in shlex.split(last["ENV"]))
        health_check = json.loads(last["HEALTHCHECK"].partition("CMD")[2])
        return cls(last["USER"], _DEFAULT_PORTS | environment, command, health_check)


class Network:
    """Gives each port of each host a free port of this machine."""

    def __init__(self, folder, hosts):
        self.folder = folder
        self._hosts = hosts
        self._ports = {}

    def port(self, host, port):
        return self._ports.setdefault((host, int(port)), free_port())

    def url(self, host, port):
        return f"http://127.0.0.1:{self.port(host, port)}"

    def relocate(self, text, host):
        """`text`, as the container `host` must read it here."""
        names = "|".join(map(re.escape, self._hosts))
        text = re.sub(r"(?<=\bport )\d+|(?<=-p )\d+", lambda m: str(self.port(host, m[0])), text)
        text = re.sub(rf"({names}):(\d+)", lambda m: f"127.0.0.1:{self.port(m[1], m[2])}", text)
        return re.sub(r"(?<![\w/])/data\b", lambda _: str(self.folder / host), text)


class Container(Process):
    def __init__(self, network, host, image, environment, command=None, files=None):
        self.host, self._network = host, network
        self.image = Image.named(image) if image in IMAGES else Image("", {}, command, [])
        (network.folder / host).mkdir()
        for path, content in (files or {}).items():
            with open(network.relocate(path, host), "w") as file:
                file.write(content)
        self.environment = {
            name: self._setting(name, value)
            for name, value in (self.image.environment | environment).items()
        }
        self.environment["PATH"] = f"{BIN}{os.pathsep}{os.environ['PATH']}"
        super().__init__(shutil.which("env"), "-i", *self._words(self.image.command))

    def get(self, port, path, **options):
        return httpx.get(self._network.url(self.host, port) + path, timeout=TIMEOUT, **options)

    def passes(self, check):
        """Whether a command succeeds in the container."""
        return not subprocess.run(["env", "-i", *self._words(check)]).returncode

    def _words(self, command):
        settings = [f"{name}={value}" for name, value in self.environment.items()]
        return [*settings, *(self._network.relocate(word, self.host) for word in command)]

    def _setting(self, name, value):
        if name.endswith("_PORT"):
            return self._network.port(self.host, value)
        if name == "TUTTI_ADVERTISE":
            assert value == self.host, "nodes could not reach it by the name that it advertises"
            return "127.0.0.1"
        return self._network.relocate(value, self.host)

"""A model split over processes, through a real coordinator."""

import json
import os
import re
import socket
from contextlib import ExitStack
from signal import SIGSTOP
from unittest.mock import patch

import psutil
import pytest

from runner.cli.shard import _announce
from runner.engines.llamacpp import group
from runner.engines.llamacpp.shard import serve_shard
from runner.engines.machine import host_memory
from runner.engines.shard_network import resolve
from runner.errors import RunnerError
from tests.support.engines import checked_request, run, saying, text
from tests.support.processes import Coordinator, Node, Process, free_port
from tests.support.random_gguf import ARCHITECTURES, random_gguf

REQUEST = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "temperature": 0}


def start_shard(port):
    return Process("runner", "shard", "--port", port, "--threads", 1)


@pytest.fixture(scope="module")
def shard():
    with start_shard(0) as process:
        process.wait_for_output("On the head")
        process.address = re.search(r"Shard on (\S+),", process.output)[1]
        yield process


@pytest.fixture(autouse=True)
def own_environment():
    """A head sets a variable that would last into other tests' engines."""
    with patch.dict(os.environ):
        yield


def test_a_shard_listens_on_loopback_alone_by_default(shard):
    listening = psutil.Process(shard.popen.pid).net_connections()
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
    assert "Warning" not in shard.output


@pytest.mark.linux
def test_a_shard_on_a_cpu_tells_the_memory_that_is_really_free(shard):
    [processor] = group.connect([shard.address])
    assert 0 < processor.free < processor.total
    assert processor.free == pytest.approx(host_memory()[1], rel=0.25)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_caching_and_drafts_stay_exact_across_a_shard(architecture, shard, llamacpp, cold):
    scheduler, prompt = llamacpp(architecture, shards=(shard.address,)), text(1, 200)
    assert "shard" in scheduler.engine.device
    requests = [
        checked_request(prompt + text(seed, 9), 100, guide=saying([*prompt[:70], 256]))
        for seed in range(2)
    ]
    run(scheduler, *requests)
    assert requests[1].cached_tokens == 200
    cold(architecture).check(*requests)


def test_a_shard_that_is_taken_says_so(shard, monkeypatch):
    monkeypatch.setattr(group, "CONNECT_SECONDS", 0.3)
    other_head = socket.create_connection(tuple(shard.address.split(":")))
    with other_head, pytest.raises(RunnerError, match="each serves one model at a time"):
        group.connect([shard.address])


@pytest.mark.parametrize(
    ("addresses", "message"),
    [
        (["127.0.0.1"], "takes HOST:PORT"),
        (["127.0.0.1:99999"], "takes HOST:PORT"),
        (["127.0.0.1:7", "localhost:7"], "one shard twice"),
        (["127.0.0.1:{free}"], "run `runner shard --host 127.0.0.1 --port"),
    ],
)
def test_a_wrong_address_gets_the_cure(addresses, message, monkeypatch):
    monkeypatch.setattr(group, "CONNECT_SECONDS", 0.3)
    with pytest.raises(RunnerError, match=message):
        group.connect([address.format(free=free_port()) for address in addresses])


def test_an_unknown_host_is_named(monkeypatch):
    def unknown(host):
        raise socket.gaierror

    monkeypatch.setattr(socket, "gethostbyname", unknown)
    with pytest.raises(RunnerError, match="--shards 'nowhere' is no IPv4 address"):
        resolve("nowhere", "--shards")


@pytest.mark.parametrize("host", ["0.0.0.0", "0", ""])
def test_a_shard_never_listens_on_every_interface(host):
    with pytest.raises(RunnerError, match="never listens on every interface"):
        serve_shard(host, 0, 1, print)


def test_a_busy_port_gets_one_line(shard):
    with start_shard(shard.address.split(":")[1]) as second:
        assert second.exit_status() == 1
        assert re.fullmatch(r"Error: cannot listen on .*choose a free --port.*\n", second.output)


def test_an_address_off_loopback_comes_with_a_warning(capsys):
    _announce("192.0.2.1:50052", "CPU")
    assert "no authentication" in capsys.readouterr().err


def ask(coordinator, tokens, after_first=lambda: None):
    """The node that began a streamed reply, and the reply's text."""
    body = REQUEST | {"max_tokens": tokens, "stream": True, "loop_guard": False}
    pieces = []
    with coordinator.http.stream("POST", "/v1/chat/completions", json=body) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                [choice] = json.loads(line[6:])["choices"]
                if piece := choice["delta"].get("content"):
                    pieces.append(piece)
                    after_first() if len(pieces) == 1 else None
    assert choice["finish_reason"] == "length"
    return response.headers["x-tutti-node"], "".join(pieces)


def resident(process):
    """Of the process that holds the weights."""
    parent = psutil.Process(process.popen.pid)
    return max(member.memory_info().rss for member in [parent, *parent.children()])


def test_a_group_serves_as_one_worker_fails_over_and_comes_back():
    path, port = random_gguf("llama", width=512, layers=8), free_port()
    flags = ("--context", 512, "--cache-memory", "8M", "--no-speculate")
    with ExitStack() as stack:
        member = stack.enter_context(start_shard(port))
        coordinator = stack.enter_context(Coordinator())
        member.wait_for_output("On the head")
        empty = resident(member)

        def join(name, *more):
            node = Node(name, "llamacpp", {"m": path}, coordinator.address, *flags, *more)
            coordinator.wait_for_node(stack.enter_context(node), "m")
            return node

        head = join("group", "--shards", f"127.0.0.1:{port}")
        half = pytest.approx(path.stat().st_size / 2, rel=0.35)
        assert resident(member) - empty == half
        node, split = ask(coordinator, 150)
        assert node == "group"

        whole = []

        def replace_the_group():
            member.popen.send_signal(SIGSTOP)  # holds the reply while the other node starts
            whole.append(join("whole"))
            member.kill()

        assert ask(coordinator, 150, replace_the_group) == ("group", split)
        assert ask(coordinator, 150) == ("whole", split)
        assert resident(whole[0]) > path.stat().st_size

        member = stack.enter_context(start_shard(port))
        coordinator.wait_for_node(head, "m")
        assert resident(whole[0]) - resident(head) == half
        whole[0].kill()
        assert ask(coordinator, 20)[0] == "group"

        member.kill()  # while it is idle
        head.wait_for(lambda: not coordinator.nodes()["group"]["models"], "the group to leave")
        head.wait_for_output(f"lost the shard at 127.0.0.1:{port}")

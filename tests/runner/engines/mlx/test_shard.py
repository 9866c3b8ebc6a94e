"""`runner shard --engine mlx`: what it refuses, and a group in a real cluster."""

import json
import os
import pickle
import re
import shutil
import socket
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from signal import SIGCONT, SIGKILL, SIGSTOP
from unittest.mock import patch

import msgspec
import psutil
import pytest
from click.testing import CliRunner

from runner.cli.main import main
from runner.cli.shard import _announce
from runner.engines import load_engine
from runner.engines.interface import EngineSettings
from runner.engines.llamacpp import group as llamacpp_group
from runner.engines.machine import Device
from runner.engines.mlx.split import engine, group, messages
from runner.engines.mlx.split.shard import listen
from runner.engines.shard_network import MLX_GREETING, dial, is_mlx_shard
from runner.errors import RunnerError
from runner.models.catalog import Catalog
from runner.models.fit import check_fit, memory_need
from runner.models.spec import parse_spec
from tests.support import random_mlx
from tests.support.mlx_shards import as_head, shard_of
from tests.support.processes import Coordinator, Node, Process, free_port
from tests.support.random_mlx import write_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def shard(folder):
    with shard_of(folder) as address:
        yield address


@pytest.fixture(autouse=True)
def no_wait_for_a_reason(monkeypatch):
    monkeypatch.setattr(group, "_REASON_SECONDS", 0)


def refusal(folder, *shards):
    with pytest.raises(RunnerError) as caught:
        load_engine("mlx", folder, EngineSettings(shards=shards))
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_one_changed_weight_is_refused(folder, shard, tmp_path):
    weights = shutil.copytree(folder, tmp_path / "copy") / "model.safetensors"
    data = bytearray(weights.read_bytes())
    data[len(data) // 2] ^= 1
    weights.write_bytes(data)
    assert re.search(f"{shard} has other weights.*same --model", refusal(weights.parent, shard))


def test_a_config_counts_by_its_values(folder, tmp_path):
    path = shutil.copytree(folder, tmp_path / "copy") / "config.json"
    config = json.loads(path.read_text())

    def digest(config):
        path.write_text(json.dumps(config, indent=2, sort_keys=True), newline="\r\n")
        return engine.make_offer(path.parent, "127.0.0.1").weights

    assert digest(config) == engine.make_offer(folder, "127.0.0.1").weights
    assert digest(config) != digest(config | {"rope_theta": 5e5})


def test_another_kind_of_device_is_refused(folder, shard):
    with patch("runner.engines.mlx.split.rank.probe", lambda: Device("Metal (M4)", 1, 1)):
        assert re.search("on CPU, and this machine on Metal.*one kind", refusal(folder, shard))


@pytest.mark.parametrize("name", ["protocol", "Tutti", "MLX", "mlx-lm"])
def test_another_version_is_refused(folder, shard, name):
    ours = messages.versions()
    with patch.object(messages, "versions", lambda: ours | {name: "99"}):
        assert f"has {name} {ours[name]}, and this machine 99: install" in refusal(folder, shard)


def test_a_model_that_cannot_be_split_is_refused_before_any_shard_is_asked(folder, tmp_path):
    nowhere = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    assert re.search(r"2 KV heads .* among 3 machines.*\(1, 2\)", refusal(folder, *nowhere))
    write_model(tmp_path, "mamba")
    assert re.search("cannot split a mamba.*--engine llamacpp", refusal(tmp_path, nowhere[0]))


def test_groups_of_quantized_weights_that_do_not_divide_are_refused(tmp_path):
    with shard_of(write_model(tmp_path, bits=4)) as shard:
        assert "do not divide among 2 machines" in as_head(refusal, tmp_path, shard)


def test_a_shard_that_lost_its_files_says_so(folder, tmp_path):
    with shard_of(tmp_path) as shard:
        assert f"the shard at {shard} says: MLX cannot load {tmp_path}" in refusal(folder, shard)


def test_a_part_that_does_not_fit_is_refused(tmp_path):
    with patch.dict(random_mlx.ARCHITECTURES, llama={"intermediate_size": 8192}):
        spec = parse_spec(str(write_model(tmp_path)), Catalog.load(), "mlx")
    size, embeddings = (tmp_path / "model.safetensors").stat().st_size, 2 * 96 * 32 * 4
    saved = memory_need(spec) - (need := memory_need(half := replace(spec, ranks=2)))
    assert saved == pytest.approx(1.05 * (size - embeddings) / 2, abs=2)
    check_fit(half, Device("CPU", need, 0))
    with shard_of(tmp_path, lambda ranks: check_fit(half, Device("CPU", need - 1, 0))) as shard:
        assert re.search("says: .* on each of 2 machines.*more --shards", refusal(tmp_path, shard))


def test_a_shard_that_is_taken_says_so(folder, shard):
    with closing(group.Group([shard])) as other_head:
        other_head.broadcast(messages.Join(2))
        other_head.gather(messages.Offer)
        assert "one head at a time" in refusal(folder, shard)


def test_a_wrong_address_gets_the_cure(folder, monkeypatch):
    monkeypatch.setattr(group, "CONNECT_SECONDS", 0.5)
    assert "takes HOST:PORT" in refusal(folder, "127.0.0.1")
    assert "run `runner shard --engine mlx" in refusal(folder, f"127.0.0.1:{free_port()}")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "does not answer" in refusal(folder, f"127.0.0.1:{silent.getsockname()[1]}")
    with patch.object(group, "dial", side_effect=AssertionError):
        with pytest.raises(RunnerError, match="cannot reach one on loopback"):
            group.Group(["127.0.0.1:7", "192.0.2.1:7"])
        with pytest.raises(RunnerError, match="one shard twice"):
            group.Group(["127.0.0.1:7", "localhost:7"])


def test_each_engine_names_a_shard_of_the_other(folder, shard, monkeypatch):
    monkeypatch.setattr(llamacpp_group, "CONNECT_SECONDS", 3)
    with patch.dict(os.environ), pytest.raises(RunnerError, match="runs MLX: use --engine mlx"):
        llamacpp_group.connect([shard])
    with Process("runner", "shard", "--port", port := free_port()) as other:
        other.wait_for_output("On the head")
        assert re.search("no MLX shard.*--engine llamacpp", refusal(folder, f"127.0.0.1:{port}"))


def framed(data):
    return MLX_GREETING + len(data).to_bytes(4) + data


@pytest.mark.parametrize(
    "data",
    [
        b"GET / HTTP/1.1\r\n\r\n",
        MLX_GREETING + b"\xff" * 4,
        framed(pickle.dumps(messages.Join(2))),
        framed(msgspec.msgpack.encode(messages.Join(0))),
        framed(msgspec.msgpack.encode(messages.Free(0))),
    ],
    ids=["HTTP", "too long", "a pickle", "no ranks", "out of turn"],
)
def test_a_shard_hangs_up_on_nonsense_and_serves_on(shard, data):
    with dial(shard, 5) as connection, suppress(ConnectionResetError):
        connection.sendall(data)
        while connection.recv(1024):
            pass
    assert is_mlx_shard(shard, 5)


def test_a_shards_port_has_the_guards_of_llamacpps(shard, capsys):
    with pytest.raises(RunnerError, match="never listens on every interface"):
        listen("0.0.0.0", 0)
    with pytest.raises(RunnerError, match=r"in use\): choose a free --port"):
        listen("127.0.0.1", int(shard.partition(":")[2]))
    _announce("192.0.2.1:50052", "CPU", "mlx")
    assert "no authentication" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("shard --engine mlx", "give it the head's --model"),
        ("shard --model m", "--model needs --engine mlx"),
        ("shard --engine mlx --model m.gguf", "no such file"),
        ("--engine mlx --shards 127.0.0.1:7", "exactly one --model"),
        ("--engine mlx --model m --shards 127.0.0.1:7 --gpu-layers 3", "needs --engine llamacpp"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, message):
    with patch("runner.cli.main.configure_logs"):
        result = CliRunner().invoke(main, flags.split())
    assert result.exit_code
    assert message in result.output


def ask(coordinator, tokens, after_first=lambda: None):
    """The nodes that wrote a streamed reply, and the reply's text."""
    body = {"model": "m", "prompt": "Hello", "temperature": 0, "max_tokens": tokens}
    body |= {"stream": True, "loop_guard": False}
    pieces = []
    with coordinator.http.stream("POST", "/v1/completions", json=body) as response:
        assert response.status_code == 200, response.read()
        for line in response.iter_lines():
            if line.startswith("data: {"):
                [choice] = (chunk := json.loads(line[6:]))["choices"]
                if choice["text"]:
                    pieces.append(choice["text"])
                    after_first() if len(pieces) == 1 else None
    assert choice["finish_reason"] == "length"
    return chunk["tutti"]["nodes"], "".join(pieces)


def test_a_group_serves_as_one_worker_fails_over_and_comes_back(folder):
    port, flags = free_port(), ("--no-speculate", "--stall-timeout", 6)
    with ExitStack() as stack:

        def start_shard():
            arguments = ("--engine", "mlx", "--model", folder, "--port", port, "--threads", 1)
            return stack.enter_context(Process("runner", "shard", *arguments))

        def join(name, *more):
            node = Node(name, "mlx", {"m": folder}, coordinator.address, *flags, *more)
            return stack.enter_context(node)

        def drain_whole(draining):
            action = "drain" if draining else "resume"
            coordinator.http.post(f"/api/nodes/whole/{action}").raise_for_status()
            whole.wait_for(lambda: coordinator.nodes()["whole"]["draining"] == draining, action)

        def interrupt(number):
            member.signal_all(number)
            drain_whole(False)

        member = start_shard()
        coordinator = stack.enter_context(Coordinator("--stall-timeout", 6))
        whole = join("whole")
        member.wait_for_output(f"--engine mlx --model {folder} --shards 127.0.0.1:{port}")
        assert "authentication" not in member.output
        listening = psutil.Process(member.popen.pid).net_connections()
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
        head = join("group", "--shards", f"127.0.0.1:{port}")
        coordinator.wait_for_node(whole, "m")
        _, expected = ask(coordinator, 400)

        for number in (SIGSTOP, SIGKILL):
            coordinator.wait_for_node(head, "m")
            drain_whole(True)
            assert ask(coordinator, 40) == (["group"], expected[:40])
            assert ask(coordinator, 400, partial(interrupt, number)) == (
                ["group", "whole"],
                expected,
            )
            head.wait_for(lambda: not coordinator.nodes()["group"]["models"], "the group to leave")
            member.signal_all(SIGCONT)
        head.wait_for_output(f"lost the shard at 127.0.0.1:{port}")

        member = start_shard()
        coordinator.wait_for_node(head, "m")
        drain_whole(True)
        assert ask(coordinator, 40) == (["group"], expected[:40])
        member.kill()  # while it is idle
        head.wait_for(lambda: not coordinator.nodes()["group"]["models"], "the group to leave")

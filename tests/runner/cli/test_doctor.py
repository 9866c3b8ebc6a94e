import sqlite3
from contextlib import closing

import pytest
from click.testing import CliRunner

from runner.cli.doctor import checks, doctor
from runner.cli.doctor.checks import check_cluster
from runner.engines.machine import Device
from runner.errors import RunnerError
from tests.support.fake_worker import ACCEPT, ScriptedWorker, call, fail, finish, say
from tests.support.processes import Coordinator, free_port, wait_for
from tutti_proto.generation_pb2 import ROLE_TOOL, Embeddings, Update

APIS = ("Chat Completions", "Responses", "Anthropic Messages", "Ollama")


class Capable:
    """The script of a model that calls the tool, and repeats its result."""

    def __init__(self, worker):
        self.worker = worker

    def __iter__(self):
        request = self.worker.requests[-1]
        last = request.chat.messages[-1]
        if last.role == ROLE_TOOL or not request.tools:
            return iter([ACCEPT, say(reasoning="Tell.", content=last.content), finish()])
        asked = call(request.tools[0].name, '{"door": "front"}')
        return iter([ACCEPT, say(reasoning="Ask."), asked, finish("TOOL_CALLS")])


def capable(coordinator, node, **model):
    worker = ScriptedWorker(coordinator, node, **{"calls_tools": True, "context": 65536} | model)
    worker.script = Capable(worker)
    return worker


@pytest.fixture(scope="module")
def coordinator():
    with Coordinator("--queue-timeout", 0.2) as started:
        yield started


@pytest.fixture
def device(monkeypatch):
    """Spares a test the real probe's process. `device(...)` gives a Device, or raises."""
    monkeypatch.setattr(checks, "probe_device", lambda _: Device("CPU", 8 << 30, 4 << 30))
    return lambda probe: monkeypatch.setattr(checks, "probe_device", probe)


@pytest.fixture
def run(tmp_path):
    def findings(url, *arguments):
        result = CliRunner().invoke(
            doctor, ["--url", url, "--home", str(tmp_path), *arguments], catch_exceptions=False
        )
        lines = result.output.split("\n\n")[0].splitlines()
        found = {line[6:].partition(": ")[0]: (line[:4].strip(), line[6:]) for line in lines}
        assert result.exit_code == any(line.startswith("FAIL") for line in lines)
        return found

    return findings


def levels(found, subject):
    return [found[f"{subject}, {api}"][0] for api in APIS]


def test_a_real_worker_that_calls_only_when_forced(scripted, engine_name, run):
    runner = scripted(engine_name)
    [node] = runner.nodes()
    found = run(runner.url, "--engine", engine_name, "--model", "harmony")
    assert found["engine"][1].startswith(f"engine: {engine_name} on ")
    assert levels(found, f"harmony on {node}") == ["warn"] * 4
    assert "of its own accord" in found[f"harmony on {node}, Responses"][1]
    assert "FAIL" not in {level for level, _ in found.values()}


def test_each_worker_is_tried_and_a_broken_one_is_not_covered_for(coordinator, device, run):
    with (
        capable(coordinator, "Åsa’s Mac", name="pair") as good,
        capable(coordinator, "box", name="pair") as broken,
    ):
        broken.script = [ACCEPT, fail("INTERNAL", "out of memory\x1b[2J")]
        found = run(coordinator.url, "--model", "pair")
        assert (len(good.requests), len(broken.requests)) == (8, 4)
        assert "pair on box, Ollama" not in run(coordinator.url, "--node", "Åsa’s Mac")
    assert levels(found, "pair on Åsa’s Mac") == ["ok"] * 4
    assert levels(found, "pair on box") == ["FAIL"] * 4
    assert all(r"out of memory\x1b" in found[f"pair on box, {api}"][1] for api in APIS)
    with closing(sqlite3.connect(coordinator.home / "responses.sqlite3")) as database:
        assert database.execute("SELECT key FROM responses").fetchall() == []


def test_a_call_that_cannot_be_forced(coordinator, device, run):
    with ScriptedWorker(coordinator, name="mute", calls_tools=True):
        found = run(coordinator.url, "--model", "mute")
    assert levels(found, "mute on mini") == ["FAIL", "FAIL", "FAIL", "warn"]
    assert "--context 32768" in found["mute on mini"][1]


def test_models_without_tools_get_what_they_can_answer(coordinator, device, run):
    with (
        capable(coordinator, "mini", name="plain", calls_tools=False),
        ScriptedWorker(coordinator, name="vectors", embedding_size=2) as embedder,
    ):
        embedder.script = [Update(embeddings=Embeddings(vectors=[bytes(8)]))]
        found = run(coordinator.url)
        assert run(coordinator.url, "--node", "nowhere")["nowhere"][0] == "FAIL"
    assert levels(found, "plain on mini") == ["ok"] * 4
    assert found["vectors on mini, embeddings"][1].endswith("vectors of 2")


def test_no_coordinator_and_no_node(coordinator, device, run):
    assert "start `runner`" in run(f"127.0.0.1:{free_port()}")["coordinator"][1]
    wait_for(lambda: not coordinator.nodes(), "earlier workers to leave")
    assert "no node has joined" in run(coordinator.url)["coordinator"][1]


def test_faults_of_this_machine(device, tmp_path):
    def broken(_):
        raise RunnerError("it cannot start: install it again")

    (tmp_path / "file").touch()
    device(broken)
    found = {f.subject: f.level for f in checks.check_install("auto", tmp_path / "file" / "home")}
    assert found == {"install": "ok", "home": "FAIL", "engine": "FAIL"}
    device(lambda _: Device("CPU", 1, 1, warning="the GPU is unused"))
    *_, last = checks.check_install("auto", tmp_path)
    assert (last.level, last.text) == ("warn", "the GPU is unused")


def test_faults_that_the_coordinator_reports(scripted):
    cluster = scripted().http.get("/api/cluster").json()
    assert [finding.level for finding in check_cluster("url", cluster)] == ["ok"]
    [node] = cluster["nodes"]
    cluster["coordinator"]["store"] = "redis-down"
    cluster["refusals"] = [{"node": "", "address": "a", "reason": "wrong secret"}]
    node |= {"version": "0.0.1", "draining": True}
    node["offers"][0]["error"] = "it does not fit"
    node["workers"][0]["state"] = "stalled"
    cures = ("--redis", "wrong secret", "upgrade", "--undo", "does not fit", "restart it")
    _, *findings = check_cluster("url", cluster)
    assert all(cure in finding.text for cure, finding in zip(cures, findings, strict=True))

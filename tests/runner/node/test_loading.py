"""Load on request, within the node's memory, and what the operator sees of it."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from click.testing import CliRunner

from runner.cli.status import status
from runner.node import worker
from tests.support.fake_hub import local_hub
from tests.support.models import ANSWER, answer_from, chat_body, small_model
from tests.support.processes import TIMEOUT, Coordinator, Node, Runner

ON_A_MAC = (
    "import sys, runner.engines as engines; engines.is_apple_silicon = lambda: True; "
    "from runner.cli.main import main; main(sys.argv[2:])"
)


def served(runner):
    (node,) = runner.nodes().values()
    return set(node["models"])


def status_of(server):
    return CliRunner().invoke(status, ["--url", server.url], catch_exceptions=False).output


def test_an_idle_model_makes_room_and_a_busy_one_gives_up_its_turn():
    models = {"a": small_model(), "b": small_model()}
    with Runner("llamacpp", models, "--name", "n", "--memory", "1K", "--ignore-fit") as runner:
        assert runner.http.post("/api/nodes/n/unload", json={"model": "b"}).is_success
        runner.wait_for(lambda: served(runner) == {"a"})

        assert answer_from(runner, "b") == ANSWER
        runner.wait_for(lambda: served(runner) == {"b"})

        for name in (str(small_model()), "gpt-oss-20b", "openai/gpt-oss-20b"):
            response = runner.http.post("/v1/chat/completions", json=chat_body(name))
            assert response.status_code == 404
        assert served(runner) == {"b"}

        answered = threading.Event()

        def keep_busy():
            answers = [answer_from(runner, "b")]
            while not answered.wait(0.2):
                answers.append(answer_from(runner, "b"))
            return set(answers)

        with ThreadPoolExecutor() as pool:
            others = pool.submit(keep_busy)
            try:
                assert answer_from(runner, "a") == ANSWER
            finally:
                answered.set()
        assert others.result() == {ANSWER}


def test_a_mac_serves_a_gguf_beside_mlx_weights():
    models = {"folder": small_model("mlx"), "file": small_model("llamacpp")}
    with Runner("auto", models, prefix=(sys.executable, "-c", ON_A_MAC)) as runner:
        assert answer_from(runner, "folder") == answer_from(runner, "file") == ANSWER
        rows = [row.split() for row in status_of(runner).splitlines()]
        assert any({"mlx", "folder", "serving"} <= set(row) for row in rows)
        assert any({"llamacpp", "file", "serving"} <= set(row) for row in rows)
        assert len(runner.workers()) == 2
        assert "Warning" not in status_of(runner)


def test_a_first_download_shows_in_the_log_and_in_status(monkeypatch, tmp_path):
    weights, resume = small_model().read_bytes(), threading.Event()

    class HeldAfterTheFirst(list):
        def append(self, download):
            assert not self or resume.wait(TIMEOUT)
            super().append(download)

    with local_hub(monkeypatch, tmp_path) as hub, Coordinator() as coordinator:
        hub.repos["owner/m"] = {"m-F16.gguf": weights}
        hub.cuts, hub.sent = [len(weights) // 2], HeldAfterTheFirst()
        with Node("n", "llamacpp", {"m": "owner/m"}, coordinator.address) as node:
            node.wait_for(lambda: " downloading " in status_of(coordinator), "its status")
            resume.set()
            coordinator.wait_for_node(node, "m")
            assert "downloading m: 100%" in node.output


def test_only_a_slow_load_reports_and_at_a_bounded_rate(monkeypatch):
    clock, sent = SimpleNamespace(now=0), []
    monkeypatch.setattr(worker, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def reported(*moments):
        clock.now = 0
        sent.clear()
        report = worker._progress_reporter(SimpleNamespace(send=sent.append), 100)
        for clock.now, fraction in moments:
            report(fraction)
        return [message.done for message in sent]

    assert reported((0.1, 0.5), (0.2, 1)) == []
    assert reported((0.1, 0.1), (2, 0.2), (2.1, 0.3), (3, 0.9), (3.1, 1)) == [20, 90, 100]

"""`runner reload` and SIGHUP, against real processes."""

import os
import pty
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from runner.cli.main import main
from tests.support.fake_worker import BackgroundWorkers, ScriptedWorker
from tests.support.models import ANSWER, answer_from, chat_body, small_model
from tests.support.processes import BIN, TIMEOUT, Coordinator, Node, Runner

CHAT = "/v1/chat/completions"


@pytest.fixture(autouse=True)
def quiet(tmp_path, monkeypatch):
    monkeypatch.setenv("TUTTI_HOME", str(tmp_path / "elsewhere"))
    monkeypatch.setattr("runner.cli.main.configure_logs", lambda *_: None)


def reload(server, *arguments):
    result = CliRunner().invoke(main, ["reload", "--url", server.url, *arguments])
    return result.exit_code, result.output.splitlines()


def context_of(server, model):
    return server.http.get(f"/v1/models/{model}").json()["context_length"]


def test_a_coordinator_takes_aliases_and_keys_and_names_what_it_cannot(tmp_path):
    (file := tmp_path / "s.toml").write_text("admin_key = 'boss'\napi_key = 'old'")
    with Coordinator("--settings", file, key="boss") as server, ScriptedWorker(server) as worker:

        def status(key, model=worker.model, path=CHAT):
            headers = {"Authorization": f"Bearer {key}"}
            return server.http.post(path, json=chat_body(model), headers=headers).status_code

        assert status("old", path="/api/reload") == 403
        good = f"admin_key = 'boss'\napi_key = 'new'\nalias = 'gpt-*={worker.model}'\n"
        for bad in ("prot = 1", "tls_key = 's.toml'"):
            file.write_text(good + bad)
            code, (line,) = reload(server, "--key", "boss")
            assert code == 1 and str(file) in line and "The running settings stay" in line
            assert (status("old"), status("new")) == (200, 401)

        file.write_text(good + "queue_limit = 5\nport = 1")
        left = [
            "coordinator: needs a restart for queue_limit",
            "coordinator: a flag or a variable overrides the file's port",
        ]
        applied = ["coordinator: changed alias", "coordinator: changed api_key"]
        assert reload(server, "--key", "boss") == (0, [*applied, *left])
        assert (status("old"), status("new", "gpt-4")) == (401, 200)
        assert reload(server, "--key", "boss") == (0, left)

        file.write_text(good.replace("'new'", "'newer'"))
        server.popen.send_signal(signal.SIGHUP)
        server.wait_for(lambda: status("newer") == 200, "SIGHUP to reload")


def test_each_node_answers_for_itself_and_an_old_or_lost_one_holds_nothing_up():
    with Coordinator() as server, BackgroundWorkers(server) as fakes, ThreadPoolExecutor() as pool:
        good, lost, old = (fakes.node(name) for name in ("good", "lost", "old"))
        asked = pool.submit(reload, server)
        good.send_result(good.commands(), applied=["restarted m"], needs_restart=["slots"])
        assert lost.commands().reload
        lost.die()
        old.send_result(old.commands(), error="this node does not know that command: upgrade it")
        assert asked.result(TIMEOUT) == (
            1,
            [
                "coordinator: nothing has changed",
                "good: restarted m",
                "good: needs a restart for slots",
                "lost: the node left the cluster",
                "old: It is too old to reload: restart it if its cards have changed.",
                "Error: lost could not reload: mend that, and reload again",
            ],
        )


def test_a_runner_takes_changed_cards_and_models_and_a_bad_card_changes_nothing(tmp_path):
    (tmp_path / "cards").mkdir()
    card, file = tmp_path / "cards" / "m.toml", tmp_path / "s.toml"
    start = f"extends = 'gpt-oss-20b'\nweights.llamacpp = '{small_model()}'\n"
    card.write_text(start + "context = 1024\nengine.slots = 2")
    file.write_text("cards = 'cards'\nmodel = 'm'\nname = 'mini'\n")
    with Runner("llamacpp", {}, "--settings", file) as runner:
        assert "m, 1,024 tokens, 2 slots" in runner.output
        file.write_text(
            f"cards = 'cards'\nname = 'mini'\nmodel = ['m', 'n={small_model()}']\nalias = 'a=m'"
        )
        (tmp_path / "cards" / "n.toml").write_text("engine.slots = 2")
        card.write_text(start + "contxt = 2048")
        code, (line,) = reload(runner)
        assert code == 1 and "m.toml: unknown key `contxt`" in line
        assert runner.http.post(CHAT, json=chat_body("a")).status_code == 404
        assert context_of(runner, "m") == 1024

        card.write_text(start + "context = 2048\nengine.slots = 3")
        code, lines = reload(runner)
        assert code == 0
        assert set(lines) == {"coordinator: changed alias", "mini: restarted m", "mini: loaded n"}
        assert context_of(runner, "m") == 2048
        assert answer_from(runner, "a") == ANSWER
        assert answer_from(runner, "n") == ANSWER
        slots = {w["model"]: w["slots"] for w in runner.nodes()["mini"]["workers"]}
        assert slots == {"m": 3, "n": 2}


def test_a_joined_node_reads_its_own_file_and_cards(tmp_path):
    (tmp_path / "cards").mkdir()
    (card := tmp_path / "cards" / "m.toml").write_text("context = 1024")
    (file := tmp_path / "s.toml").write_text("cards = 'cards'")
    with (
        Coordinator() as server,
        Node("box", "llamacpp", {"m": small_model()}, server.address, "--settings", file) as node,
    ):
        node.wait_for_output("Node ")
        server.wait_for_node(node, "m")
        card.write_text("context = 2048")
        file.write_text("cards = 'cards'\nslots = 1")
        assert reload(server)[1][1:] == ["box: restarted m", "box: needs a restart for slots"]
        assert context_of(server, "m") == 2048

        file.write_text("crads = 'cards'")
        node.popen.send_signal(signal.SIGHUP)
        node.wait_for_output("the nearest valid key is `cards`")
        assert answer_from(server) == ANSWER


def test_the_hangup_of_a_closed_terminal_still_ends_the_server():
    terminal, inside = pty.openpty()
    command = [BIN / "coordinator", "--port", "0", "--grpc-port", "0"]
    with subprocess.Popen(command, stdin=inside, stdout=subprocess.PIPE) as server:
        try:
            assert any(line.startswith(b"Try") for line in server.stdout)
            os.close(inside)
            os.close(terminal)
            server.send_signal(signal.SIGHUP)
            assert server.wait(TIMEOUT) == 0
        finally:
            server.kill()


def test_under_nohup_a_hangup_neither_ends_nor_reloads(tmp_path):
    (file := tmp_path / "s.toml").write_text("")
    with Coordinator("--settings", file, prefix=["nohup"]) as server:
        file.write_text("alias = 'a=m'")
        server.popen.send_signal(signal.SIGHUP)
        assert reload(server) == (0, ["coordinator: changed alias"])


def test_a_deleted_model_file_holds_up_no_reload_and_its_model_goes_on(tmp_path):
    (file := tmp_path / "s.toml").write_text("")
    weights = shutil.copy(small_model(), tmp_path / "m.gguf")
    with Runner("llamacpp", {"m": weights}, "--settings", file) as runner:
        weights.unlink()
        file.write_text("alias = 'a=m'")
        code, lines = reload(runner)
        assert code == 0 and "coordinator: changed alias" in lines
        assert answer_from(runner, "a") == ANSWER
        runner.wait_for_output("m.gguf is gone, so m keeps its old settings")

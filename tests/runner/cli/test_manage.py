from click.testing import CliRunner

from runner.cli.main import main
from tests.runner.models.test_external import LIBRARY, add_to_ollama
from tests.support.models import ANSWER, answer_from, small_model
from tests.support.processes import Runner


def test_load_and_unload_take_turns_with_a_model_of_ollamas(monkeypatch, tmp_path):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    monkeypatch.setattr("runner.cli.main.configure_logs", lambda *_: None)
    add_to_ollama(tmp_path, f"{LIBRARY}/a/3b", model=small_model().read_bytes())
    with Runner("llamacpp", {"m": small_model()}, "--name", "n", "--memory", "400M") as runner:

        def run(*words):
            flags = ["--url", runner.url, "--home", str(runner.home)]
            return CliRunner().invoke(main, [*words, *flags], catch_exceptions=False).output

        def offers():
            return {offer["model"]: offer for offer in runner.nodes()["n"]["offers"]}

        runner.wait_for(lambda: "a:3b" in offers())
        assert (offers()["a:3b"]["program"], offers()["a:3b"]["displaces"]) == ("Ollama", ["m"])
        assert run("load", "A:3B") == "Unloaded m to make room.\na:3b is loaded on n.\n"
        assert answer_from(runner, "a:3b") == ANSWER
        assert run("unload", "a:3b", "--node", "n") == "Unloaded a:3b on n.\n"
        assert runner.nodes()["n"]["models"] == []
        assert run("unload", "m:latest") == "m was not loaded.\n"
        assert "run `runner pull gpt-oss-20b` there" in run("load", "gpt-oss-20b")
        assert "on disk: " in run("load", "nothing")
        assert "joined nodes: n" in run("load", "m", "--node", "x")

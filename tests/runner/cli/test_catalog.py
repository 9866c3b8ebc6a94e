import re

import pytest
from click.testing import CliRunner

from runner.cli.main import main
from runner.engines.machine import Device
from tests.runner.models.test_external import LIBRARY, add_to_ollama
from tests.support.fake_hub import local_hub
from tests.support.models import scripted_model
from tests.support.processes import Process, Runner


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with local_hub(monkeypatch, tmp_path) as hub:
        gguf = scripted_model("harmony", "llamacpp").read_bytes()
        hub.repos["ggml-org/gpt-oss-20b-GGUF"] = {"gpt-oss-20b-mxfp4.gguf": gguf}
        hub.repos["ggml-org/gpt-oss-120b-GGUF"] = {"gpt-oss-120b-MXFP4.gguf": gguf}
        yield hub


@pytest.fixture
def run(hub, monkeypatch):
    """Run a command in this process, on a machine with 16 GB."""
    monkeypatch.setattr("runner.cli.catalog.probe_device", lambda _: Device("CPU", 16 * 10**9, 0))
    monkeypatch.setattr("runner.cli.main.configure_logs", lambda *_: None)
    return lambda *words: CliRunner().invoke(main, [*map(str, words), "--engine", "llamacpp"])


def rows(result):
    assert result.exit_code == 0, result.output
    cells = (re.split(r"  +", line) for line in result.stdout.splitlines())
    return {row[0]: row[1:] for row in cells}


def test_models_says_what_fits_and_what_is_on_disk(run, hub):
    assert rows(run("models"))["gpt-oss-20b"][:3] == ["13.5 GB", "yes", "no"]
    assert not hub.asked
    assert "gpt-oss-20b is ready" in run("pull", "gpt-oss-20b").stdout
    listed = rows(run("models"))
    assert listed["gpt-oss-20b"][:3] == ["13.5 GB", "yes", "yes"]
    assert listed["gpt-oss-120b"][:3] == ["66.0 GB", "no", "no"]


def test_models_lists_what_ollama_has_downloaded(run, monkeypatch, tmp_path):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    add_to_ollama(
        tmp_path, f"{LIBRARY}/a/3b", model=scripted_model("think", "llamacpp").read_bytes()
    )
    assert rows(run("models"))["a:3b"][1:] == ["yes", "yes", "From Ollama"]


def test_pull_refuses_what_cannot_fit_unless_told_to(run, hub):
    refused = run("pull", "gpt-oss-20b", "gpt-oss-120b")
    assert refused.exit_code == 1 and not hub.asked
    assert re.fullmatch(r"Error: gpt-oss-120b needs about 66.0 GB.*16.0 GB.*\n", refused.stderr)
    assert run("pull", "gpt-oss-120b", "--ignore-fit").exit_code == 0
    assert hub.downloaded == {"gpt-oss-120b-MXFP4.gguf"}


def test_show_names_where_each_value_came_from(run, hub):
    shown = rows(run("show", "gpt-oss-20b"))
    assert "not on disk" in shown["path"][0] and not hub.asked
    assert shown["default_effort"] == ["medium", "card gpt-oss-20b"]
    shown = rows(run("show", scripted_model("think", "llamacpp")))
    assert shown["toggleable"] == ["yes", "template"]
    assert shown["context"] == ["32768", "model files"]
    assert shown["renderer"] == ["template", "default"]
    assert "`runner pull` it first" in run("show", "me/other").stderr


def test_a_bad_card_is_reported_and_text_in_a_card_stays_text(run, tmp_path, caplog):
    (tmp_path / "bad.toml").write_text("rnak = 1")
    (tmp_path / "good.toml").write_text('repo = "a/b"\ndescription = "\\u001b[2J"')
    assert rows(run("models", "--cards", tmp_path))["good"] == ["?", "?", "no", "\\x1b[2J"]
    assert "bad.toml: unknown key `rnak`; the nearest valid key is `rank`" in caplog.text


def test_a_runner_refuses_a_huge_model_before_any_download(hub, tmp_path):
    (tmp_path / "huge.toml").write_text("repo = 'a/b'\nmemory_gb = 9000")
    flags = ("--cards", tmp_path, "--model", "huge", "--join", "127.0.0.1:1")
    with Process("runner", *flags) as runner:
        assert runner.exit_status() == 1 and not hub.asked
        assert "9000.0 GB" in runner.output and "--ignore-fit" in runner.output


def test_a_bare_runner_serves_a_pulled_card_within_its_context(run, hub, tmp_path):
    hub.publish("me/m", scripted_model("think", "mlx"))
    (tmp_path / "mine.toml").write_text("repo = 'me/m'\ncontext = 1024")
    assert run("pull", "mine", "--cards", tmp_path).exit_code == 0
    hub.asked.clear()
    with Runner("llamacpp", {}, "--cards", tmp_path) as runner:
        assert "mine, 1,024 tokens" in runner.output
        body = {"model": "mine", "messages": [{"role": "user", "content": "Hello"}]}
        reply = runner.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]
    assert reply["reasoning_content"] == "Unscripted thought."
    assert reply["content"] == "Unscripted answer."
    assert not hub.asked

import json
import os
import subprocess
import tomllib

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from coordinator.security.secrets import ensure_secrets
from runner.cli.config import config
from runner.cli.config.formats import FORMATS
from runner.cli.config.target import ServedModel, Target
from tests.support.fake_worker import ScriptedWorker
from tests.support.processes import Coordinator, free_port

AWKWARD = "a \"b\" 'c' $HOME `id` \\ {env:HOME} {file:x} é😀\x7f\n#"


def run(url, home, *arguments):
    return CliRunner().invoke(config, [*arguments, "--url", url, "--home", str(home)])


def sourced(text):
    """The variables that a real shell has after reading `text`."""
    done = subprocess.run(["/bin/sh", "-c", f"{text}\nenv -0"], capture_output=True, env={})
    return dict(os.fsdecode(line).split("=", 1) for line in done.stdout.split(b"\0") if line)


def parsed(client, text):
    """The address, key and model, as the client would read them."""
    if client == "codex":
        settings = tomllib.loads(text)
        provider = settings["model_providers"][settings["model_provider"]]
        bearer = provider.get("http_headers", {}).get("Authorization", "none")
        return provider["base_url"], bearer.removeprefix("Bearer "), settings["model"]
    if client == "opencode":
        assert "{env:" not in text
        assert "{file:" not in text
        settings = json.loads(text)
        name, model = settings["model"].split("/", 1)
        provider = settings["provider"][name]
        assert model in provider["models"]
        return provider["options"]["baseURL"], provider["options"]["apiKey"], model
    env = sourced(text)
    if client == "claude":
        [model] = {value for name, value in env.items() if name.endswith("_MODEL")}
        return f"{env['ANTHROPIC_BASE_URL']}/v1", env["ANTHROPIC_AUTH_TOKEN"], model
    return env["OPENAI_API_BASE_URL"], env["OPENAI_API_KEY"], env["DEFAULT_MODELS"]


def read_back(client, text):
    model = ServedModel(text)
    return parsed(client, FORMATS[client](Target("http://a:1", text, model, (model,))).text)


@pytest.mark.parametrize("client", FORMATS)
def test_awkward_text_stays_text(client):
    assert read_back(client, AWKWARD) == ("http://a:1/v1", AWKWARD, AWKWARD)


@given(st.sampled_from(["codex", "opencode"]), st.text(min_size=1))
def test_any_text_stays_text(client, text):
    assert read_back(client, text) == ("http://a:1/v1", text, text)


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    """A coordinator that wants the keys in its home, and three kinds of model."""
    home = tmp_path_factory.mktemp("home")
    secrets, _ = ensure_secrets(home)
    flags = ("--home", home, "--api-key", secrets.api_key, "--admin-key", secrets.admin_key)
    with (
        Coordinator(*flags, "--alias", "gpt-*=org/tools", "--queue-timeout", 0.1) as coordinator,
        ScriptedWorker(coordinator, name="embedder", embedding_size=384),
        ScriptedWorker(coordinator, name="chatter", vision=True),
        ScriptedWorker(coordinator, name="org/tools", calls_tools=True, context=65536),
    ):
        yield coordinator.url, home, secrets


@pytest.mark.parametrize("client", FORMATS)
def test_it_picks_a_model_with_tools_and_never_the_admin_key(keyed, client):
    url, home, secrets = keyed
    result = run(url, home, client)
    assert parsed(client, result.stdout) == (f"{url}/v1", secrets.api_key, "org/tools")
    assert secrets.admin_key not in result.output
    assert "--context" not in result.stderr


def test_limits_and_other_models_come_from_the_cluster(keyed):
    codex = tomllib.loads(run(*keyed[:2], "codex", "--model", "gpt-5").stdout)
    assert (codex["model"], codex["model_context_window"]) == ("org/tools", 65536)
    assert (codex["web_search"], codex["features"]["view_image"]) == ("disabled", False)
    models = json.loads(run(*keyed[:2], "opencode").stdout)["provider"]["tutti"]["models"]
    assert {name: model["limit"] for name, model in models.items()} == {
        "org/tools": {"context": 65536, "output": 16384},
        "chatter": {"context": 4096, "output": 1024},
    }
    assert models["org/tools"]["modalities"]["input"] == ["text"]
    assert models["chatter"]["modalities"]["input"] == ["text", "image"]
    seeing = tomllib.loads(run(*keyed[:2], "codex", "--model", "chatter").stdout)
    assert seeing["features"]["view_image"] is True
    assert sourced(run(*keyed[:2], "open-webui").stdout)["RAG_EMBEDDING_MODEL"] == "embedder"


def test_a_model_that_suits_no_agent_is_pointed_out(keyed):
    advice = run(*keyed[:2], "claude", "--model", "chatter").stderr
    assert "cannot call tools" in advice
    assert "a larger --context" in advice


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--model", "nope"), "Known models: "),
        (("--model", "embedder"), "gives embeddings"),
        (("--key", "wrong"), "The API key is wrong"),
    ],
)
def test_refusals(keyed, arguments, words):
    result = run(*keyed[:2], "codex", *arguments)
    assert (result.stdout, words in str(result.exception)) == ("", True)


def test_on_another_machine_it_asks_for_the_key(keyed, tmp_path):
    assert "give the client's key as --key" in str(run(keyed[0], tmp_path, "codex").exception)


def test_a_coordinator_that_wants_no_key_is_given_none(scripted, keyed):
    assert parsed("claude", run(scripted().url, keyed[1], "claude").stdout)[1] == "none"


def test_without_a_coordinator_it_says_what_it_guessed(tmp_path):
    url = f"http://127.0.0.1:{free_port()}"
    result = run(url, tmp_path, "codex", "--model", "m")
    assert (result.exit_code, parsed("codex", result.stdout)) == (0, (f"{url}/v1", "none", "m"))
    assert "is a guess (no answer from" in result.stderr

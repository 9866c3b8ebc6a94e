"""Each library's view of the models."""

from types import SimpleNamespace

import openai
import pytest

from coordinator.api.context import RequestContext
from coordinator.cluster.registry import Registry
from coordinator.errors import ApiError
from coordinator.security.caller import LOCAL, set_caller
from coordinator.settings import Settings
from tests.support.clients import anthropic_client, ollama_client, openai_client
from tests.support.fake_worker import ACCEPT, ScriptedWorker, finish, say
from tests.support.models import FORMATS, chat_body
from tests.support.processes import Coordinator
from tutti_proto.cluster_pb2 import ModelInfo


def test_openai(scripted):
    models = openai_client(scripted().url).models
    assert {model.id for model in models.list() if model.loaded} == set(FORMATS)
    assert scripted().http.get("/v1/models/").json()["object"] == "list"
    harmony = models.retrieve("harmony")
    assert harmony.context_length == harmony.max_model_len > 0
    assert harmony.capabilities["reasoning_efforts"] == ["low", "medium", "high"]
    assert (harmony.capabilities["tools"], harmony.capabilities["reasoning_toggleable"]) == (
        True,
        False,
    )
    with pytest.raises(openai.NotFoundError, match="harmony"):
        models.retrieve("nonesuch")


def test_anthropic(scripted):
    models = anthropic_client(scripted().url).models
    assert {model.id for model in models.list()} >= set(FORMATS)
    assert models.retrieve("think").max_input_tokens > 0


def test_ollama(scripted):
    client = ollama_client(scripted().url)
    listed = {model.model: model for model in client.list().models}
    assert listed["think:latest"].size > 0
    assert listed["think:latest"].modified_at.year > 2000
    assert {model.model for model in client.ps().models} == {f"{name}:latest" for name in FORMATS}
    shown = client.show("think:latest")
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert shown.modelinfo["llama.context_length"] > 0
    assert scripted().http.get("/api/version").json()["version"].count(".") == 2


def test_a_key_sees_its_own_models_and_reasoning_field():
    with (
        Coordinator("--admin-key", "root", key="root") as server,
        ScriptedWorker(server, name="allowed") as worker,
        ScriptedWorker(server, name="other"),
    ):
        wanted = {"name": "ada", "models": ["allow*"], "reasoning_field": "reasoning"}
        key = {
            "Authorization": f"Bearer {server.http.post('/api/keys', json=wanted).json()['key']}"
        }
        for headers in (key, key | {"anthropic-version": "2023-06-01"}):
            listed = server.http.get("/v1/models", headers=headers).json()["data"]
            assert [model["id"] for model in listed] == ["allowed"]
        for path in ("/v1/models/other", "/props?model=other"):
            assert server.http.get(path, headers=key).status_code == 403

        worker.script = [ACCEPT, say(reasoning="Hm."), finish()]
        for asked, field in (("", "reasoning"), ("reasoning_content", "reasoning_content")):
            headers = key | {"X-Tutti-Reasoning-Field": asked}
            reply = server.http.post("/chat/completions", json=chat_body(None), headers=headers)
            message = reply.json()["choices"][0]["message"]
            assert [name for name in message if "reasoning" in name] == [field]


def test_aliases_and_names_with_a_slash(coordinator):
    with (
        ScriptedWorker(coordinator, name="aliased"),
        ScriptedWorker(coordinator, name="org/model:Q4"),
    ):
        assert openai_client(coordinator.url).models.retrieve("org/model:Q4").id == "org/model:Q4"
        body = chat_body("claude-haiku-4-5", max_tokens=1)
        assert coordinator.http.post("/v1/messages", json=body).json()["model"] == "aliased"


def test_the_name_may_be_left_out_only_where_one_model_can_be_meant(coordinator, worker):
    def ask():
        return coordinator.http.post("/v1/chat/completions", json=chat_body(None)).json()

    coordinator.wait_for(lambda: ask().get("model") == worker.model, "earlier workers to leave")
    with ScriptedWorker(coordinator) as other:
        assert other.model in ask()["error"]["message"]


def test_no_model_is_described_before_a_node_has_joined(tmp_path):
    registry = Registry(Settings(tmp_path, queue_timeout=3600))
    cluster = SimpleNamespace(registry=registry, resolve=registry.resolve)
    http = SimpleNamespace(scope={})
    set_caller(http.scope, LOCAL, "")
    ctx = RequestContext(SimpleNamespace(cluster=cluster), http, {})
    assert ctx.model("later").name == ctx.model("later:latest").name == "later"
    with pytest.raises(ApiError, match="does not exist"):
        ctx.known_model("later")


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("qwen", "qwen"),
        ("Qwen", "Qwen"),
        ("Qwen:latest", "Qwen"),
        ("LLAMA:3B", "llama:3b"),
        (" Phi:LATEST", "phi"),
        ("tagged", "tagged:latest"),
        ("PHI", "llama:3b"),
        ("GPT-4:latest", "phi"),
        ("claude-opus", "phi"),
        ("Claude-Opus", "phi"),
        ("pharaoh", "llama:3b"),
        ("phi:latest", "phi"),
        ("QWEN", "could mean 'Qwen' or 'qwen'"),
        ("llama", "does not exist"),
        ("qwen:7b", "does not exist"),
    ],
)
def test_which_model_a_name_means(tmp_path, name, meant):
    aliases = {"PHI": "llama:3b", "gpt-4": "Phi:latest", "claude-*": "phi", "ph*": "llama:3b"}
    registry = Registry(Settings(tmp_path, aliases=tuple(aliases.items()), queue_timeout=0))
    names = ("qwen", "Qwen", "llama:3b", "phi", "tagged:latest")
    for each in names:
        registry.note_departure(ModelInfo(name=each))
    if meant in names:
        assert registry.resolve(name).name == meant
    else:
        with pytest.raises(ApiError, match=meant):
            registry.resolve(name)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/api/chat"])
def test_every_dialect_takes_any_spelling(sent, worker, path):
    body = chat_body(f"{worker.model.upper()}:latest", max_tokens=9)
    assert sent(path, **body).model == worker.model

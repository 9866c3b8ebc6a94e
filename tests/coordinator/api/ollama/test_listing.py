"""/api/tags, /api/ps and /api/pull, with nodes that report what a test needs."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import ollama
import pytest

from tests.support.fake_hub import local_hub
from tests.support.fake_worker import BackgroundWorkers, offer
from tests.support.models import ANSWER, small_model
from tests.support.processes import Coordinator, Runner
from tutti_proto import cluster_pb2 as wire

ALIASES = ("fast=small", "llama3:8b=Big", "gpt-*=small", "lost=absent", "small=Big")
CARD = 'version = 1\nname = "ours"\n[weights]\nllamacpp = "owner/ours"\n'


@pytest.fixture(scope="module")
def server():
    flags = [flag for alias in ALIASES for flag in ("--alias", alias)]
    flags += ["--queue-timeout", 0.1]  # until then, any name might yet be good
    with Coordinator(*flags, "--admin-key", "root", "--api-key", "user", key="root") as started:
        yield started


@pytest.fixture
def fakes(server):
    with BackgroundWorkers(server) as started:
        yield started


def client(server, key="root"):
    return ollama.Client(server.url, headers={"x-api-key": key})


def test_names_have_tags_and_aliases_are_listed(server, fakes):
    fakes.node("box", offers=[offer(name) for name in ("small", "Big", "org/tiny:Q4")])
    listed = {model.model: model.digest for model in client(server).list().models}
    assert list(listed) == ["Big:latest", "org/tiny:Q4", "small:latest", "fast:latest", "llama3:8b"]
    assert listed["fast:latest"] == listed["small:latest"] != listed["Big:latest"]
    assert all(client(server).show(name) for name in listed)


def test_a_key_sees_only_its_models(server, fakes):
    fakes.node("box", offers=[offer("small"), offer("Big")])
    key = server.http.post("/api/keys", json={"name": "a", "models": ["small"]}).json()["key"]
    limited = client(server, key)
    assert [model.model for model in limited.list().models] == ["small:latest", "fast:latest"]
    for ask in (limited.show, limited.pull, limited.generate):
        with pytest.raises(ollama.ResponseError, match="may not use"):
            ask("llama3:8b")
    with pytest.raises(ollama.ResponseError, match=r"Known models: small\."):
        limited.show("nonesuch")


def test_ps_adds_up_the_nodes(server, fakes):
    for name, expires, gpu in (("mac", 2_000_000_000, 700), ("box", 2_000_000_060, 0)):
        fakes.node(name, offers=[offer("m", state=wire.OFFER_STATE_LOADED, expires=expires)])
        fakes.worker(name, hello={"gpu_bytes": gpu, "memory_bytes": 1000})
    (model,) = client(server).ps().models
    assert (model.model, model.size, model.size_vram) == ("m:latest", 2000, 700)
    assert model.expires_at == datetime.fromtimestamp(2_000_000_060, UTC)


@pytest.mark.parametrize("name", ["small", "SMALL:latest", "fast"])
def test_anyone_pulls_a_served_model_at_once(server, fakes, name):
    fakes.node("box", offers=[offer("small")])
    assert client(server, "user").pull(name).status == "success"
    lines = client(server, "user").pull(name, stream=True)
    assert [line.status for line in lines] == ["pulling manifest", "success"]


@pytest.mark.parametrize(("key", "name", "status"), [("user", "Card", 403), ("root", "a/b", 404)])
def test_only_an_admin_downloads_and_only_a_card(server, fakes, key, name, status):
    fakes.node("box", catalog=[offer("Card", state=wire.OFFER_STATE_ABSENT)])
    with pytest.raises(ollama.ResponseError) as refusal:
        client(server, key).pull(name)
    assert refusal.value.status_code == status


def test_a_failed_download_ends_its_progress_with_an_error(server, fakes):
    node = fakes.node("box", catalog=[offer("Card", state=wire.OFFER_STATE_ABSENT)])
    card = node.state.catalog[0]

    def begin():
        command = node.commands()
        card.state, card.pulled_bytes, card.pull_total_bytes = wire.OFFER_STATE_PULLING, 3, 10
        node.send_result(command)

    with ThreadPoolExecutor() as threads:
        threads.submit(begin)
        with server.http.stream("POST", "/api/pull", json={"name": "card:latest"}) as reply:
            lines = map(json.loads, reply.iter_lines())
            assert next(lines) == {"status": "pulling manifest"}
            assert {"completed": 3, "total": 10}.items() <= next(lines).items()
            card.state, card.error = wire.OFFER_STATE_ABSENT, "the disk is full"
            node.report()
            assert "the disk is full" in list(lines)[-1]["error"]


def test_a_real_node_downloads_a_card_and_then_serves_it(monkeypatch, tmp_path):
    weights = small_model().read_bytes()
    (tmp_path / "ours.toml").write_text(CARD)
    with local_hub(monkeypatch, tmp_path) as hub:
        hub.repos["owner/ours"] = {"ours-F16.gguf": weights}
        with Runner("llamacpp", {"m": small_model()}, "--cards", tmp_path) as runner:
            *_, last = client(runner).pull("Ours:latest", stream=True)
            assert (last.status, hub.downloaded) == ("success", {"ours-F16.gguf"})
            assert client(runner).generate("ours", "Hello").response == ANSWER


def test_a_catch_all_alias_yields_only_to_names_that_the_operator_chose():
    aliases = ("foo=b", "kept=theirs:1b", "*=a")
    flags = [flag for alias in aliases for flag in ("--alias", alias)]
    flags += ["--admin-key", "root", "--api-key", "user"]
    with Coordinator(*flags, key="root") as server, BackgroundWorkers(server) as fakes:
        theirs = [offer(name, program="Ollama") for name in ("found:8b", "theirs:1b")]
        named = offer("named:2b", program="Ollama", named=True)
        fakes.node("box", offers=[offer("a"), offer("b"), named, *theirs], catalog=[offer("card")])
        meant = {"Foo": "b", "foo:latest": "b", "found:8b": "a", "kept": "theirs:1b"}
        for name, model in (meant | {"named:2b": "named:2b"}).items():
            assert server.http.get(f"/v1/models/{name}").json()["id"] == model
        # For a user, the name means the served model, and so nothing is downloaded.
        assert client(server, "user").pull("card").status == "success"

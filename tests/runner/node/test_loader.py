"""Failed loads, idle timeouts and stopped pulls, on a real node."""

import asyncio
import shutil
import threading
import time

import pytest

from coordinator.cluster.commands import load_model, pull_model
from coordinator.errors import ApiError
from coordinator.security.caller import Caller
from runner.models.catalog import Catalog
from runner.models.spec import parse_spec
from tests.support.cluster import until, with_cluster
from tests.support.fake_hub import local_hub
from tests.support.models import ANSWER, small_model
from tests.support.processes import TIMEOUT
from tutti_proto.generation_pb2 import Chat, Message, Request

ADMIN = Caller("admin", admin=True)


def specs(**sources):
    catalog = Catalog.load()
    return [parse_spec(f"{name}={path}", catalog, "llamacpp") for name, path in sources.items()]


def worker_of(cluster, model):
    return cluster.registry.pool(model).workers.get("n")


async def offer_of(cluster, model, key="admin"):
    overview = await cluster.get("/api/cluster", headers={"Authorization": f"Bearer {key}"})
    (node,) = overview["nodes"]
    return next(each for each in node["offers"] + node["catalog"] if each["model"] == model)


def unloadable():
    """Its header is whole, so only the engine finds the fault."""
    return small_model().read_bytes().replace(b"token_embd.weight", b"token_embX.weight")


@with_cluster(api_keys=("alice",), admin_key="admin")
async def test_a_model_that_cannot_load_costs_no_working_one(cluster, open_node, tmp_path):
    (folder := tmp_path / "private models").mkdir()
    deleted, cut = (shutil.copy(small_model(), folder / f"{name}.gguf") for name in "dc")
    (broken := folder / "b.gguf").write_bytes(unloadable())
    named = specs(m=small_model(), deleted=deleted, cut=cut, broken=broken)
    async with open_node(cluster, named, memory=1000) as node:
        await node.start("m")
        first = await until(lambda: worker_of(cluster, "m"))
        assert (await offer_of(cluster, "broken"))["displaces"] == ["m"]
        deleted.unlink()
        cut.write_bytes(cut.read_bytes()[:-100])
        for name, cause in (("deleted", "no such file"), ("cut", "cut short")):
            chat = await cluster.chat(model=name, key="alice")
            assert chat.error["code"] == "model_load_failed"
            shown = chat.error["message"] + (await offer_of(cluster, name, "alice"))["error"]
            assert "private" not in shown and "models" not in shown
            error = (await offer_of(cluster, name))["error"]
            assert cause in error and str(folder) in error
        assert worker_of(cluster, "m") is first

        assert (await cluster.chat(model="broken")).error["code"] == "model_load_failed"
        second = await until(lambda: worker_of(cluster, "m"))
        assert second is not first
        assert (await cluster.chat(model="broken")).error["code"] == "model_load_failed"
        assert (await cluster.chat()).content == ANSWER
        assert worker_of(cluster, "m") is second

        shutil.copy(small_model(), broken)
        assert (await cluster.chat(model="broken")).content == ANSWER


@with_cluster(admin_key="admin")
async def test_an_idle_model_unloads_and_loads_again_on_request(cluster, open_node):
    registry = cluster.registry
    async with open_node(cluster, specs(m=small_model()), idle_timeout=0.1) as node:
        await node.start("m")
        await until(lambda: not node.report().offers[0].state and not registry.loaded())
        assert node.is_ready

        await load_model(registry, "m", 3600, ADMIN, TIMEOUT)
        assert abs((await offer_of(cluster, "m"))["expires"] - time.time() - 3600) < TIMEOUT
        for never in (-1, float("inf"), float("nan"), 1e300):
            await load_model(registry, "m", never, ADMIN, TIMEOUT)
            assert (await offer_of(cluster, "m"))["expires"] is None
        assert worker_of(cluster, "m").hello.revision

        chat = Chat(messages=[Message(role="ROLE_USER", content="Hello")])
        request = Request(model="m", chat=chat, keep_alive=0)
        events = [event async for event in cluster.coordinator.cluster.submit(request, ADMIN)]
        assert type(events[-1]).__name__ == "Finished"
        await until(lambda: not registry.loaded())


@with_cluster(admin_key="admin")
async def test_a_first_download_is_listed_and_can_be_stopped(
    cluster, open_node, monkeypatch, tmp_path
):
    weights, resume = small_model().read_bytes(), threading.Event()

    class HeldAfterTheFirst(list):
        def append(self, download):
            assert not self or resume.wait(TIMEOUT)
            super().append(download)

    with local_hub(monkeypatch, tmp_path) as hub:
        hub.repos["owner/m"] = {"m-F16.gguf": weights}
        hub.cuts, hub.sent = [len(weights) // 2], HeldAfterTheFirst()
        async with open_node(cluster, specs(m="owner/m")) as node:
            starting = asyncio.create_task(node.start("m"))
            progress = pull_model(cluster.registry, "M")
            while not (await anext(progress)).pull_total_bytes:
                pass
            offer = await offer_of(cluster, "m")
            assert (offer["state"], offer["pull_total_bytes"]) == ("pulling", len(weights))

            stop = await cluster.http.post("/api/nodes/n/stop-pull", json={"model": "m"})
            assert stop.is_success and await starting is None
            offer = await offer_of(cluster, "m")
            assert (offer["state"], offer["error"]) == ("absent", "")
            with pytest.raises(ApiError, match="stopped"):
                _ = [each async for each in progress]

            resume.set()
            _ = [each async for each in pull_model(cluster.registry, "m")]
            offer = await offer_of(cluster, "m")
            assert (offer["state"], offer["size_bytes"]) == ("on_disk", len(weights))

import asyncio

import pytest

from runner.errors import RunnerError
from runner.models.catalog import Catalog
from runner.models.spec import parse_spec
from runner.node.loader import Loader
from tests.runner.node.test_loader import specs, unloadable, worker_of
from tests.support.cluster import until, with_cluster
from tests.support.models import ANSWER, LONG, scripted_model, small_model
from tests.support.processes import TIMEOUT


@with_cluster(queue_timeout=1)
async def test_a_reload_restarts_only_what_changed(cluster, open_node, monkeypatch, tmp_path):
    weights = scripted_model("harmony", "llamacpp", LONG)

    def card(context, path=weights):
        (tmp_path / "m.toml").write_text(f"context = {context}\nweights.llamacpp = '{path}'")
        return parse_spec("m", Catalog.load(tmp_path), "llamacpp")

    (other,) = specs(other=small_model())
    async with open_node(cluster, [card(16384)]) as node:
        await node.start("m")
        assert await node.reload([card(16384), other], []) == ["loaded other"]
        untouched = await until(lambda: worker_of(cluster, "other"))

        chats, unload = [], Loader.unload

        async def unload_during_a_reply(*arguments, **options):
            chats.append(cluster.chat(LONG[0]["id"]))
            await until(lambda: chats[0].reasoning)
            unloading = asyncio.create_task(unload(*arguments, **options))
            await until(lambda: not cluster.registry.pool("m").serving())
            chats.append(cluster.chat())
            await unloading
            # From here on, a busy machine may be slow to connect the new worker.
            cluster.coordinator.cluster._loader._timeout = TIMEOUT

        with monkeypatch.context() as patch:
            patch.setattr(Loader, "unload", unload_during_a_reply)
            assert await node.reload([card(2048), other], []) == ["restarted m"]
        running, waiting = chats
        assert ((await running).finish, running.nodes) == ("stop", ["n"])
        assert (await waiting).content == ANSWER
        assert (current := worker_of(cluster, "m")).context == 2048

        (bad := tmp_path / "bad.gguf").write_bytes(b"no model")
        with pytest.raises(RunnerError, match="not a GGUF"):
            await node.reload([card(1024, bad)], [])
        assert worker_of(cluster, "m") is current

        bad.write_bytes(unloadable())
        with pytest.raises(RunnerError, match="keeps its earlier settings"):
            await node.reload([card(1024, bad), other], [])
        assert (await cluster.chat()).content == ANSWER
        assert worker_of(cluster, "m").context == 2048
        assert worker_of(cluster, "other") is untouched

        assert await node.reload([card(2048)], []) == ["removed other"]
        assert [offer.model.name for offer in node.report().offers] == ["m"]

        # One model takes another's place, which comes back if that fails.
        (broken,) = specs(broken=bad)
        with pytest.raises(RunnerError, match="cannot load broken"):
            await node.reload([broken], [])
        assert (await cluster.chat()).content == ANSWER
        assert await node.reload([other], []) == ["removed m", "loaded other"]

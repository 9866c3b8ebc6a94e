import asyncio
from types import SimpleNamespace

from runner.node import membership
from runner.node.control import NameTaken
from runner.node.endpoint import Endpoint
from runner.node.tasks import running
from tutti_proto.cluster_pb2 import Welcome


def test_a_taken_name_gets_its_grace_period_again_after_each_join(monkeypatch, caplog):
    clock, finished = SimpleNamespace(now=1.0), asyncio.Event()
    answers = [(1, "taken"), (2, "welcome"), (100, "taken"), (107, "taken"), (109, "too long")]

    async def welcomes(_):
        clock.now, answer = answers.pop(0)
        if not answers:
            finished.set()
        if answer != "welcome":
            raise NameTaken(answer)
        yield Welcome(coordinator="c")

    async def find_endpoint(address, *_, **__):
        return Endpoint(address)

    async def scene():
        node = membership.Membership(membership.JoinConfig(["a:1"]), None, lambda _: None)
        async with running(node.run()):
            await asyncio.wait_for(finished.wait(), 60)

    monkeypatch.setattr(membership, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(membership, "find_endpoint", find_endpoint)
    monkeypatch.setattr(membership, "_REDIAL_SECONDS", 0)
    monkeypatch.setattr(membership.ControlStream, "welcomes", welcomes)
    asyncio.run(scene())
    assert [line for line in caplog.messages if "cannot" in line] == ["cannot join a:1: too long"]

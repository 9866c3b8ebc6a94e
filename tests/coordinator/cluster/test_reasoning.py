"""Reasoning comes back by its call's id."""

from tests.support.cluster import with_cluster
from tutti_proto.generation_pb2 import ToolCall

CALL = ToolCall(name="look", arguments="{}")


def follow_up(calls, **fields):
    return [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": None, "tool_calls": calls, **fields},
        *({"role": "tool", "tool_call_id": call["id"], "content": "Seen."} for call in calls),
    ]


async def restored(cluster, worker, messages, **options):
    chat = cluster.chat(messages=messages, **options)
    request = await worker.answer()
    await chat
    return request.chat.messages[1].reasoning


async def calls_after(cluster, worker, **options):
    chat, request = cluster.chat(**options), await worker.accept()
    worker.say(request, tokens=[1], reasoning="First é.", calls=[CALL])
    worker.say(request, tokens=[2], reasoning=" Second.", calls=[CALL])
    worker.finish(request)
    return (await chat).calls


@with_cluster(api_keys=("alice", "bob"), admin_key="admin")
async def test_only_for_the_same_key_and_model_and_only_if_it_is_missing(cluster):
    worker = await cluster.worker("a")
    calls = await calls_after(cluster, worker, key="alice")
    messages = follow_up(calls)

    assert await restored(cluster, worker, messages, key="alice") == "First é. Second."
    assert await restored(cluster, worker, messages, key="bob") == ""
    own = follow_up(calls, reasoning_content="Mine.")
    assert await restored(cluster, worker, own, key="alice") == "Mine."
    foreign = follow_up([calls[0] | {"id": "call_" + "0" * 24}])
    assert await restored(cluster, worker, foreign, key="alice") == ""

    other = await cluster.worker("b", model="n")
    assert await restored(cluster, other, messages, key="alice", model="n") == ""

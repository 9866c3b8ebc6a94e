"""Vocabularies that differ only in their last tokens, as Qwen3.5's two conversions do."""

import pytest
from grpc import StatusCode

from tests.support.cluster import until, with_cluster
from tutti_proto import generation_pb2 as pb

PREFIXES = {248_076: "76", 248_070: "short", 248_069: "69"}
LONG = {"vocabulary_hash": "long", "vocabulary": (248_077, PREFIXES)}
SHORT = {"vocabulary_hash": "short", "vocabulary": (248_070, {248_069: "69"})}
OTHER_TAIL = {"vocabulary_hash": "other", "vocabulary": (248_077, PREFIXES)}
OLDER_SHORT, OLDER_LONG = {"vocabulary_hash": "short"}, {"vocabulary_hash": "long"}


@pytest.mark.parametrize(
    "workers",
    [(LONG, SHORT), (SHORT, LONG), (OLDER_SHORT, LONG), (LONG, OLDER_LONG, SHORT, OLDER_SHORT)],
)
@with_cluster()
async def test_they_join_and_a_reply_moves_between_them(cluster, workers):
    first, chat = await cluster.worker("0", **workers[0]), cluster.chat()
    first.say(await first.accept(), tokens=[248_069], content="H")
    others = [await cluster.worker(str(n), **each) for n, each in enumerate(workers[1:], 1)]
    assert not any(worker.ended.done() for worker in others)
    for worker in (*others[:-1], first):
        await worker.die()
    await others[-1].answer(content="Hi")
    assert (await chat).content == "Hi"


@pytest.mark.parametrize(
    ("first", "second", "ending"),
    [(LONG, OTHER_TAIL, "NAME=SOURCE"), (OLDER_LONG, SHORT, "upgrade a")],
)
@with_cluster()
async def test_what_is_not_known_to_agree_is_refused(cluster, first, second, ending):
    await cluster.worker("a", **first)
    code, reason = await (await cluster.worker("b", **second)).ended
    assert (code, reason.endswith(ending)) == (StatusCode.FAILED_PRECONDITION, True)


@pytest.mark.parametrize("leaves", ["draining", "dying"])
@pytest.mark.parametrize(
    ("accepted", "token"),
    [({"prompt": [248_070]}, 1), ({"sampling": {"logit_bias": {248_070: 1}}}, 1), ({}, 248_070)],
    ids=["prompt", "bias", "generated"],
)
@with_cluster()
async def test_a_reply_never_moves_to_one_that_lacks_its_token(cluster, accepted, token, leaves):
    first, chat = await cluster.worker("a", **LONG), cluster.chat()
    request = await first.requests.get()
    first.say(request, accepted=pb.Accepted(**accepted), tokens=[token], content="H")
    short = await cluster.worker("short", **SHORT)
    if leaves == "dying":
        await first.die()
    else:
        first.report(draining=True)
        await until(lambda: cluster.registry.pool("m").draining)
    await (await cluster.worker("b", **LONG)).answer(content="Hi")
    assert (await chat).nodes == ["a", "b"]
    assert short.requests.empty()

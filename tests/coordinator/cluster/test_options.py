"""The newer options on their way to workers of two releases, and what comes back of them."""

import pytest

from coordinator.errors import ApiError
from coordinator.events import Finished, PromptLogprobs
from coordinator.security.caller import LOCAL
from tests.support.cluster import until, with_cluster
from tests.support.fake_worker import PROMPT
from tutti_proto import generation_pb2 as pb

HELLO = [pb.Message(content="Hello")]


def submit(cluster, **fields):
    if "raw" not in fields:
        fields.setdefault("chat", pb.Chat(messages=HELLO))
    return cluster.coordinator.cluster.submit(pb.Request(model="m", **fields), LOCAL)


async def events(stream, kind):
    return [event async for event in stream if isinstance(event, kind)]


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("grammar", {"grammar": 'root ::= "a"'}),
        ("repeat_last_n", {"sampling": pb.Sampling(repeat_last_n=0)}),
        ("suffix", {"raw": pb.RawPrompt(infill=pb.Infill())}),
    ],
)
@with_cluster()
async def test_an_option_goes_only_to_a_worker_that_honours_it(cluster, name, fields):
    old = await cluster.worker("old", revision=0)
    with pytest.raises(ApiError, match=f"uses {name}.*Upgrade Tutti on old") as refusal:
        await events(submit(cluster, **fields), Finished)
    assert refusal.value.status == 400

    new = await cluster.worker("new", slots=1)
    streams = [submit(cluster, **fields) for _ in range(3)]
    for _ in streams:
        await new.answer()
    assert all([await events(stream, Finished) for stream in streams])
    assert old.requests.empty()


@with_cluster()
async def test_a_chat_that_an_older_worker_finds_too_long_goes_to_one_that_truncates(cluster):
    old = await cluster.worker("old", revision=0)
    stream = submit(cluster, chat=pb.Chat(messages=HELLO, truncate=True))
    request, new = await old.requests.get(), await cluster.worker("new")
    too_long = pb.Failure(kind=pb.FAILURE_KIND_TOO_LONG, message="prompt is too long")
    old.say(request, failure=too_long)
    new.say(await new.requests.get(), failure=too_long)
    with pytest.raises(ApiError, match="too long"):
        await events(stream, Finished)


@with_cluster()
async def test_a_moved_reply_keeps_its_ids_its_truncation_and_the_cards_stop_strings(cluster):
    first, stream = await cluster.worker("a"), submit(cluster, return_tokens=True)
    accepted = pb.Accepted(prompt=PROMPT, max_tokens=9, truncated=True, stop=["#"])
    first.say(await first.requests.get(), accepted=accepted, tokens=[4, 5], content="H")
    await first.die()
    second = await cluster.worker("b", revision=0)
    request = await second.accept()
    second.say(request, tokens=[6], content="Hi")
    second.finish(request, draft_tokens=3, accepted_draft_tokens=2)

    [end] = await events(stream, Finished)
    assert (end.prompt_ids, end.reply_ids, end.truncated) == (PROMPT, [4, 5, 6], True)
    assert (end.draft_tokens, end.accepted_draft_tokens, request.stop) == (3, 2, ["#"])


@with_cluster()
async def test_each_prompt_token_is_scored_once_across_moves(cluster):
    scores = [pb.TokenLogprob(token=token) for token in PROMPT]
    first = await cluster.worker("a")
    stream = submit(cluster, raw=pb.RawPrompt(text="x"), prompt_logprobs=True, top_logprobs=0)
    first.say(await first.accept(), prompt_logprobs=scores[:2])
    await first.die()
    second = await cluster.worker("b")
    request = await second.accept()
    second.say(request, prompt_logprobs=scores[:1])
    second.say(request, prompt_logprobs=scores[1:])
    await second.die()
    assert not (await (await cluster.worker("c")).answer()).prompt_logprobs
    assert [each for e in await events(stream, PromptLogprobs) for each in e.logprobs] == scores


async def phases_become(cluster, *wanted):
    await until(lambda: tuple(s.phase for s in cluster.dispatcher.requests.values()) == wanted)
    listed = (await cluster.get("/api/requests"))["requests"]
    assert tuple(request["phase"] for request in listed) == wanted


@with_cluster()
async def test_a_request_that_waits_at_its_cache_is_queued(cluster):
    home = await cluster.worker("home", slots=1)
    history = [pb.Message(content="word " * 2000)]
    stream = submit(cluster, chat=pb.Chat(messages=history))
    await home.answer()
    await events(stream, Finished)

    await cluster.worker("idle", slots=1)
    history += [pb.Message(role=pb.ROLE_ASSISTANT, content="Hi"), *HELLO]
    for _ in "ab":
        submit(cluster, chat=pb.Chat(messages=history))
    first, _ = await home.accept(), await home.accept()
    await phases_become(cluster, "prefill", "queued")
    home.finish(first)
    await phases_become(cluster, "prefill")


@with_cluster()
async def test_a_request_is_queued_whenever_its_worker_says_that_it_waits(cluster):
    worker, _ = await cluster.worker("a"), submit(cluster)
    request = await worker.accept()
    for update, phase in [
        ({"waiting": True}, "queued"),
        ({"waiting": False}, "prefill"),
        ({"tokens": [1], "content": "Hi"}, "answering"),
        ({"waiting": True}, "queued"),
        ({"waiting": False}, "answering"),
    ]:
        worker.say(request, **update)
        await phases_become(cluster, phase)

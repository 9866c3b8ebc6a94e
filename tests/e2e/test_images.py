"""SmolVLM on both engines. They share one red circle, as a tile takes a CPU seconds to encode."""

import asyncio
import json
from pathlib import Path

import pytest
from huggingface_hub import try_to_load_from_cache

from tests.coordinator.cluster.test_engines import Pair, send_command, there_and_back
from tests.support.attachments import asking, circle, part, tool_turn
from tests.support.clients import DIALECTS
from tests.support.cluster import in_loop
from tests.support.models import ENGINES, ROOT, SMOLVLM

CHAT, MESSAGES, *_ = DIALECTS
RED, QUESTION = circle("red"), "What colour is the circle?"
TILE_TOKENS = 64


def with_few_tiles():
    """The model itself scales each image up to 17 tiles, and only OpenAI's APIs have `detail`."""
    source = Path(try_to_load_from_cache(SMOLVLM, "model.safetensors")).parent
    folder = ROOT / ".cache" / "smolvlm" / source.name
    settings = folder / "preprocessor_config.json"
    if not settings.exists():
        folder.mkdir(parents=True, exist_ok=True)
        for file in source.iterdir():
            if file.name != settings.name:
                (folder / file.name).unlink(missing_ok=True)
                (folder / file.name).symlink_to(file)
        own = json.loads((source / settings.name).read_text())
        settings.write_text(json.dumps(own | {"size": own["max_image_size"]}))
    return folder


@pytest.fixture(scope="module")
def pair():
    with Pair(lambda _: with_few_tiles(), "--context", 1024, "--slots", 2) as running:
        yield running


async def only(cluster, engine):
    [other] = set(ENGINES) - {engine}
    await send_command(cluster, other, "drain")


def about(data, dialect=CHAT):
    return asking(dialect, QUESTION, part(dialect, data))


def cached(chat):
    return chat.usage["prompt_tokens_details"]["cached_tokens"]


@in_loop
async def test_each_library_hears_the_colour_and_a_follow_up_is_cached(pair, engine_name):
    async with pair.cluster() as cluster:
        await only(cluster, engine_name)
        url, replies = cluster.coordinator.inside_url, []
        for dialect in DIALECTS:
            body = {"model": "m", "messages": [about(RED, dialect)], "temperature": 0}
            body = dialect.translate(body | {"max_tokens": 8})
            replies.append(await asyncio.to_thread(dialect.ask, url, body, stream=True))
        [(content, (prompt_tokens, _))] = {(each["content"], each["usage"]) for each in replies}
        assert "red" in content.lower()
        assert prompt_tokens > TILE_TOKENS

        body = {"model": "m", "messages": [about(RED, MESSAGES)]}
        counted = await cluster.http.post("/v1/messages/count_tokens", json=body)
        assert counted.json()["input_tokens"] == prompt_tokens

        later = [{"role": "assistant", "content": content}, {"role": "user", "content": "Why?"}]
        follow_up = await cluster.chat(messages=[about(RED), *later], max_tokens=1)
        assert follow_up.nodes == [engine_name]
        assert cached(follow_up) >= prompt_tokens - 1


@in_loop
async def test_two_pictures_under_one_prompt_share_no_cache(pair):
    async with pair.cluster() as cluster:
        await only(cluster, "llamacpp")
        red = await cluster.chat(messages=[about(RED)], max_tokens=8)
        blue = await cluster.chat(messages=[about(circle("blue"))], max_tokens=8)
    assert ("red" in red.content.lower(), "blue" in blue.content.lower()) == (True, True)
    assert cached(blue) < TILE_TOKENS


@in_loop
async def test_a_corrupt_image_costs_only_its_own_request(pair):
    cut = part(MESSAGES, RED[:200])
    async with pair.cluster() as cluster:
        await only(cluster, "llamacpp")

        async def send(*messages):
            body = {"model": "m", "messages": messages, "max_tokens": 1}
            return (await cluster.http.post(MESSAGES.path, json=body)).json()

        refused = await send(asking(MESSAGES, QUESTION, cut))
        assert "Could not process image: it is damaged" in refused["error"]["message"]
        noted = await send(*tool_turn(MESSAGES, "A screenshot", cut))
        assert any("left out: it is damaged" in each for each in noted["tutti"]["warnings"])


@in_loop
async def test_a_reply_about_an_image_goes_to_the_other_engine_and_back(pair):
    """This ends a node, so it comes last."""
    end = json.loads((with_few_tiles() / "added_tokens.json").read_text())["<end_of_utterance>"]
    body = {
        "messages": [asking(CHAT, "Describe the picture at length.", part(CHAT, RED))],
        "max_tokens": 80,
        "logit_bias": {end: -100},  # so that it cannot end before it has moved
        "loop_guard": False,
    }
    chat = await there_and_back(pair, body)

    assert (chat.error, chat.finish) == (None, "length")
    assert chat.nodes == ["llamacpp", "mlx", "llamacpp"]
    assert chat.usage["completion_tokens"] == 80
    assert "red" in chat.content.lower().split()

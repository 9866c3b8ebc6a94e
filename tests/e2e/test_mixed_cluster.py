"""Real weights on both engines, under one name."""

from concurrent.futures import ThreadPoolExecutor

import openai

from tests.support.models import ENGINES, SMOLLM
from tests.support.processes import Coordinator, Node

NAME = "SmolLM2-135M-Instruct"


def test_both_engines_answer_concurrent_requests():
    small = ("--context", 512, "--slots", 2)
    with (
        Coordinator() as coordinator,
        Node("box", "llamacpp", {}, coordinator.address, "--model", SMOLLM, *small) as box,
        Node("mac", "mlx", {}, coordinator.address, "--model", SMOLLM, *small) as mac,
    ):
        for node in (box, mac):
            coordinator.wait_for_node(node, NAME)
        assert sorted(node["engine"] for node in coordinator.nodes().values()) == sorted(ENGINES)
        client = openai.OpenAI(base_url=f"{coordinator.url}/v1", api_key="none", max_retries=0)
        assert [model.id for model in client.models.list()].count(NAME) == 1

        def ask(_):
            raw = client.chat.completions.with_raw_response.create(
                model=NAME,
                messages=[{"role": "user", "content": "What is the capital of France?"}],
                temperature=0,
                max_tokens=8,
            )
            return raw.headers["x-tutti-node"], raw.parse()

        with ThreadPoolExecutor(8) as pool:
            nodes, replies = zip(*pool.map(ask, range(8)), strict=True)

    assert set(nodes) == {"box", "mac"}
    assert all("Paris" in reply.choices[0].message.content for reply in replies)
    assert len({reply.usage.prompt_tokens for reply in replies}) == 1

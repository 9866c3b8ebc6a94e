"""`--draft`, from the command line to a reply's timings."""

import pytest

from tests.support.processes import Runner
from tests.support.random_heads import write_mtp, write_target


def test_a_draft_model_and_mtp_layers_give_the_same_reply_and_are_counted(tmp_path):
    model = write_mtp(tmp_path / "model.gguf", "qwen35", counting=True)
    small = write_target(tmp_path / "small.gguf", "llama", counting=True)
    drafts = ("--draft", f"drafted={small}", "--draft", "predicted=mtp")
    models = dict.fromkeys(("plain", "drafted", "predicted"), model)
    with Runner("llamacpp", models, *drafts) as runner:
        body = {"prompt": [7], "max_tokens": 60, "temperature": 0.8, "seed": 1, "logprobs": 1}
        plain, *others = (
            runner.http.post("/v1/completions", json=body | {"model": name}).json()
            for name in models
        )
    assert "draft_n" not in plain["timings"]
    scores = plain["choices"][0]["logprobs"]["token_logprobs"]
    for reply in others:
        assert reply["choices"][0]["text"] == plain["choices"][0]["text"]
        assert reply["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(scores, abs=0.02)
        assert reply["timings"]["draft_n"] >= reply["timings"]["draft_n_accepted"] > 0

"""On both engines, a draft model changes the number of passes and nothing else."""

import logging

import numpy as np
import pytest

from runner.engines import load_engine
from runner.engines.interface import EngineSettings, MediaSpan, SamplingParams
from runner.engines.sampling import Sampler
from runner.errors import RunnerError
from runner.scheduler.draft_model import DraftModel
from runner.scheduler.draft_sampler import DraftSampler
from tests.support import random_gguf, random_mlx
from tests.support.engines import PlainRequest, checked_request, on, run, saying, text, tokens_in

SAMPLED = SamplingParams(temperature=1, top_k=40, top_p=0.95, seed=5)


def drafts_plans(scheduler):
    """A list that grows by each pass of the draft model."""
    engine, plans = scheduler.engine.draft_model, []
    execute = engine.execute

    def recorded(plan):
        ruined = execute(plan)
        plans.append(plan)
        return ruined

    engine.execute = recorded
    return plans


@on("llama", "gpt-oss", "qwen35")
def test_the_model_as_its_own_draft_is_right_even_when_it_samples(rig):
    request = checked_request(text(1, 50), 100, SAMPLED)
    steps = len(run(rig.drafted(), request))
    assert request.accepted_draft_tokens >= 0.9 * request.draft_tokens
    assert request.accepted_draft_tokens > 40 and steps < 60
    run(rig.scheduler(speculate=False), plain := request.twin())
    assert request.reply == plain.reply
    rig.check(request)


@pytest.mark.parametrize(("draft", "temperature"), [("mamba", 0), ("llama", 1)])
@on("gpt-oss", "qwen35")
def test_another_model_as_the_draft_changes_no_token(rig, draft, temperature):
    sampling = SamplingParams({5: 13, 6: 11}, temperature=temperature, seed=3)
    scheduler, first = rig.drafted(draft), checked_request(text(1, 40), 60, sampling)
    run(scheduler, first)
    others = [checked_request([*first.tokens[: 40 + n], 9], 20 + n, sampling) for n in (0, 30)]
    run(scheduler, *others)
    requests = [first, *others]
    run(rig.scheduler(speculate=False), *(twins := [request.twin() for request in requests]))
    assert [request.reply for request in requests] == [twin.reply for twin in twins]
    assert sum(request.accepted_draft_tokens for request in requests) > 0
    rig.check(*requests)


@on("llama", "gpt-oss", "mamba")
def test_a_draft_that_was_wrong_is_taken_back_exactly(rig):
    engine, request = rig.drafted().engine, PlainRequest(text(1, 3 * rig.window), 99)
    draft = DraftModel(engine.draft_model)
    for drafted, taken in (([1, 2, 3], [1, 9]), ([4, 5], [4, 5, 6]), ([7, 7, 7], [8]), ([], [])):
        for count in range(len(drafted) + 1):
            logits = draft.predict([(0, request, drafted[:count])])[0]
            expected = rig.logprobs(request.tokens + drafted[:count])[-1]
            assert logits - logits.max() == pytest.approx(expected - expected.max(), abs=0.03)
        request.tokens += taken


@on("llama", engines=["llamacpp"])
def test_all_requests_are_drafted_for_in_one_batch(rig):
    plans = drafts_plans(scheduler := rig.drafted())
    requests = [checked_request(text(n, 9), 100, SAMPLED) for n in range(3)]
    run(scheduler, *requests)
    assert sum(len(plan.chunks) == 3 for plan in plans) > len(plans) / 2
    assert all(request.accepted_draft_tokens > 50 for request in requests)
    rig.check(*requests)


@on("llama", "qwen35")
def test_the_draft_reuses_a_prefix_but_not_another_salts(rig):
    plans, shared = drafts_plans(scheduler := rig.drafted()), text(1, 120)
    starts = []
    for turn, salt in enumerate("aab"):
        plans.clear()
        prompt = shared + text(2 + turn, 5)
        run(scheduler, PlainRequest(prompt, 60, SAMPLED, checkpoints=[120], cache_salt=salt))
        starts.append(plans[0].chunks[0].start)
    assert starts == [0, 120, 0]


@pytest.mark.parametrize("size", [500, 600, 1100])
def test_a_draft_with_other_padding_draws_as_the_model_does(size):
    logits = np.full(1100, -np.inf, np.float32)
    logits[:500] = np.random.default_rng(0).normal(size=500)
    request = PlainRequest([1], 40, SamplingParams({7: 3}, presence_penalty=1, seed=2))
    draft, model = DraftSampler(request, 600), Sampler(request)
    while not request.ended:
        drafted = draft.sample(logits[:size], 0)[0]
        request.accept(*model.sample(logits[:600]))
        assert drafted == request.tokens[-1]


@on("llama")
def test_the_draft_reads_the_text_around_an_image(rig):
    engine, tokens = rig.drafted().engine, text(1, 30)
    request = PlainRequest(tokens, 9, media=[MediaSpan(5, 12, b"image")])
    logits = DraftModel(engine.draft_model).predict([(0, request, [])])[0]
    expected = rig.logprobs(tokens[:5] + tokens[12:])[-1]
    assert logits - logits.max() == pytest.approx(expected - expected.max(), abs=0.03)


@on("llama")
def test_requests_that_overflow_the_cache_are_preempted_and_stay_exact(rig):
    scheduler = rig.drafted(cache_bytes=2 * rig.tight().engine.capabilities.cache_bytes)
    requests = [checked_request(text(n, 60), 180, SAMPLED) for n in range(4)]
    run(scheduler, *requests)
    assert sum(map(tokens_in, scheduler.plans)) > 4 * 240, "nothing was computed again"
    assert any(request.accepted_draft_tokens for request in requests)
    rig.check(*requests)


@on("llama")
def test_a_draft_obeys_the_mask_and_leaves_long_copies_to_prompt_lookup(rig):
    plans, source = drafts_plans(scheduler := rig.drafted()), text(1, 200)
    run(scheduler, request := checked_request(source, 200, guide=saying(source)))
    assert request.reply == source
    assert len(plans) < 40
    rig.check(request)


@on("llama")
def test_a_draft_that_fails_costs_no_reply(rig, caplog):
    scheduler = rig.drafted()
    scheduler.engine.draft_model.execute = lambda plan: {0: FloatingPointError("NaN")}
    with caplog.at_level(logging.WARNING):
        run(scheduler, request := checked_request(text(1, 9), 60))
    assert caplog.messages == ["drafting is paused, since the draft failed: NaN"]
    rig.check(request)


@on("llama")
def test_the_draft_counts_within_the_memory_that_is_allowed(rig):
    alone = rig.scheduler(cache_bytes=1 << 20).engine.capabilities
    engine = rig.drafted(cache_bytes=1 << 20).engine
    own, drafts = engine.capabilities, engine.draft_model.capabilities
    assert own.cache_bytes + drafts.cache_bytes <= 1 << 20
    assert own.memory_bytes >= alone.weight_bytes + own.cache_bytes + drafts.memory_bytes
    assert drafts.memory_bytes >= drafts.weight_bytes + drafts.cache_bytes
    assert own.gpu_bytes == 0
    assert rig.drafted(speculate=False).engine.draft_model is None


@on("llama")
def test_a_draft_that_does_not_fit_is_refused(rig):
    needed = rig.scheduler().engine.capabilities.token_bytes * 2400
    tight = {"context": 2048, "cache_bytes": needed}
    rig.scheduler(**tight)
    with pytest.raises(RunnerError, match=r"does not fit beside the model.*smaller draft"):
        rig.drafted(**tight)
    with pytest.raises(RunnerError, match=r"does not fit beside the model: it needs 0\.\d MB"):
        rig.drafted(memory_bytes=1000)


def test_another_vocabulary_is_refused_on_llamacpp(llamacpp, tmp_path):
    def respell(writer, _):
        writer.kv_data[0]["tokenizer.ggml.tokens"].value[-2] = "<|other|>"

    random_gguf.write(draft := tmp_path / "draft.gguf", "llama", edit=respell)
    with pytest.raises(RunnerError, match=r"another vocabulary.*token 257 is b'<\|other\|>'"):
        llamacpp("llama", draft=draft)


def test_what_mlx_cannot_draft_with_is_refused(tmp_path):
    model, other = (random_mlx.write_model(tmp_path / name) for name in ("model", "other"))
    tokenizer = other / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('"A":', '"AA":'))
    for settings, reason in (
        (EngineSettings(draft=other), r"another vocabulary.*token 32 is b'AA', not b'A'"),
        (EngineSettings(draft="mtp"), "use --engine llamacpp"),
        (EngineSettings(draft=random_gguf.random_gguf("llama")), "use --engine llamacpp"),
        (EngineSettings(draft=tmp_path), "not a folder with a config.json"),
        (EngineSettings(draft=model, shards=("127.0.0.1:1",)), "takes no draft"),
    ):
        with pytest.raises(RunnerError, match=reason):
            load_engine("mlx", model, settings)

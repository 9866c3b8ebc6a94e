"""MTP and EAGLE-3 heads are fed the right states, and change no token."""

from functools import cache
from random import Random

import numpy as np
import pytest

from runner.engines.interface import Chunk, DraftRow, Image, SamplingParams, StepPlan
from runner.errors import RunnerError
from runner.scheduler.tiers.disk import DiskTier
from runner.scheduler.tiers.store import CacheStore
from tests.support.engines import ROUNDING, ColdModel, PlainRequest, checked_request, run, text
from tests.support.random_gguf import random_gguf, random_projector
from tests.support.random_heads import PERIOD, following, write_eagle, write_mtp, write_target
from tests.support.sequences import Sequence

PAIRS = ["qwen35 mtp", "qwen35 mtp-file", "deepseek2 mtp", "gpt-oss eagle3", "llama eagle3-whole"]
each_pair = pytest.mark.parametrize("pair", PAIRS)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    @cache
    def build(pair, counting=False):
        """The model, and what `--draft` is given."""
        (architecture, kind), folder = pair.split(), tmp_path_factory.mktemp("head")
        model, head = folder / "model.gguf", folder / "head.gguf"
        if kind == "mtp":
            return write_mtp(model, architecture, counting), "mtp"
        if kind == "mtp-file":
            write_mtp(model, architecture, counting, head=False)
            return model, write_mtp(head, architecture, counting, trunk=False)
        write_target(model, architecture, counting)
        return model, write_eagle(head, counting, borrows=kind == "eagle3")

    return build


def counted(first, count):
    tokens = [first]
    while len(tokens) < count:
        tokens.append(following(tokens[-1]))
    return tokens


@each_pair
def test_a_head_that_knows_the_model_is_always_right(llamacpp, files, pair):
    """Also in a batch, after a prefix from the cache, and once the pool has grown."""
    model, draft = files(pair, counting=True)
    scheduler, shared = llamacpp(model, draft=draft), [PERIOD] * 90  # which no n-gram matches
    for prompts in ([[*shared, 7]], [[*shared, 100], [200]], [[*shared * 24, 9]]):
        requests = [PlainRequest(prompt, 100, checkpoints=[90]) for prompt in prompts]
        run(scheduler, *requests)
        for request in requests:
            assert request.reply == counted(request.tokens[request.prompt_length - 1], 101)[1:]
            # A recurrent model in a batch drafts only once it is nearly sure.
            assert request.draft_tokens == request.accepted_draft_tokens > 70 / len(requests)


@each_pair
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_head_changes_no_token(llamacpp, files, pair, temperature):
    """With so few likely tokens, even a random head is often right."""
    model, draft = files(pair)
    sampling = SamplingParams({5: 13, 6: 12}, temperature=temperature, seed=3)
    scheduler, plain = llamacpp(model, draft=draft), llamacpp(model, speculate=False)
    requests, prompts = [], [text(1, 150)]
    for _ in range(3):  # each turn shares the state that the last one's rollback has left
        turn = [checked_request(prompt, 60, sampling) for prompt in prompts]
        run(scheduler, *turn)
        requests += turn
        prompts = [[*turn[0].tokens, token] for token in range(len(requests) % 2 + 1)]
    twins = [request.twin() for request in requests]
    run(plain, *twins)
    assert [request.reply for request in requests] == [twin.reply for twin in twins]
    accepted = sum(request.accepted_draft_tokens for request in requests)
    assert 0 < accepted < sum(request.draft_tokens for request in requests)
    ColdModel(model).check(*requests)


@each_pair
def test_a_heads_cache_follows_forks_and_wrong_drafts(llamacpp, files, pair):
    model, draft = files(pair)
    engine, tokens = llamacpp(model, draft=draft).engine, text(1, 61)
    head = engine.draft_head

    def predict(sequence, tokens, drafted=()):
        row = DraftRow(sequence.id, PlainRequest(tokens, 9), list(drafted))
        return head.predict([row])[0].copy()

    expected = predict(Sequence(engine, 0).read(tokens[:60]), tokens)
    source = Sequence(engine, 1).read(tokens[:20])
    head.catch_up(1, PlainRequest(tokens, 9), 15)
    predict(source.read(tokens[20:40]), tokens[:41])
    predict(source, tokens[:41], [3])
    fork = source.read(tokens[40:50]).fork(2, 50).read(tokens[50:60])
    np.testing.assert_allclose(predict(fork, tokens), expected, atol=ROUNDING)
    other = predict(source.read(tokens[50:60]), [*tokens[:60], tokens[60] + 1])
    assert np.abs(other - expected).max() > 5 * ROUNDING, "the head ignores the token"


def test_a_recurrent_model_takes_back_a_short_draft_without_computing_anything_again(
    llamacpp, files
):
    model, draft = files("qwen35 mtp", counting=True)
    scheduler = llamacpp(model, draft=draft)
    request = checked_request([7], 80, SamplingParams(temperature=2.5, seed=1))
    run(scheduler, request)
    assert 0 < request.accepted_draft_tokens < request.draft_tokens
    assert all(len(plan.chunks[0].tokens) == plan.chunks[0].outputs for plan in scheduler.plans)
    ColdModel(model).check(request)


@pytest.mark.parametrize("seed", range(3))
def test_a_state_that_was_rolled_back_can_be_forked_exported_and_moved(llamacpp, files, seed):
    model, draft = files("qwen35 mtp")
    engine, random = llamacpp(model, draft=draft, slots=4).engine, Random(seed)
    texts, cold = {0: text(seed, 40)}, ColdModel(model)
    Sequence(engine).read(texts[0])
    for _ in range(60):
        source, target = random.choice(list(texts)), random.randrange(4)
        length, action = len(texts[source]), random.random()
        if action < 0.4 and target != source:
            engine.free(target)
            texts[target], original = texts[source], Sequence(engine, source)
            original.length = length
            if action < 0.2:
                original.fork(target, length)
            else:
                Sequence(engine, target).restore(original.save())
            continue
        tokens, kept = text(random.randrange(999), 4), random.randint(1, 4)
        kernels = {"flash_attention": random.random() < 0.6, "padding": random.choice([0, 2, 4])}
        engine.execute(StepPlan([Chunk(source, length, tokens, 4)], **kernels))
        logits = engine.logits()[-1].copy()
        expected = cold.logprobs(texts[source] + tokens, length + 3)[0]
        np.testing.assert_allclose(logits - np.logaddexp.reduce(logits), expected, atol=ROUNDING)
        assert engine.fork(source, source, length + kept)
        texts[source] = texts[source] + tokens[:kept]


def test_a_head_starts_after_an_image_and_after_a_restored_prompt(llamacpp, files, tmp_path):
    model, draft = files("qwen35 mtp", counting=True)
    store = CacheStore(0, DiskTier(tmp_path, "m", 1 << 30), trims_anywhere=False)
    options = {"draft": draft, "projector": random_projector("qwen3vl_merger")}
    for tier in (None, "disk"):
        scheduler = llamacpp(model, store=lambda _: store, **options)
        tokens, spans = scheduler.engine.vision.tokenize(Image(np.zeros((32, 32, 3), "B"), b"1"))
        prompt = [*tokens, *[PERIOD] * 300, 7]
        run(scheduler, request := PlainRequest(prompt, 40, media=spans))
        scheduler.save_all()
        store.flush()
        assert next(iter(request.cache_sources), None) == tier
        assert request.reply == counted(7, 41)[1:]
        assert request.draft_tokens == request.accepted_draft_tokens > 20


@pytest.mark.parametrize(
    ("architecture", "head", "reason"),
    [
        ("llama", lambda path: "mtp", "has no MTP layers"),
        ("llama", lambda path: write_mtp(path, "qwen35", trunk=False), "it is for qwen35"),
        ("llama", lambda path: write_eagle(path, layers=(0, 1, 9)), "reads layer 9"),
        ("llama", lambda path: write_eagle(path, width=32), "states of width 32"),
        ("mamba", write_eagle, "no hidden states of a mamba model"),
    ],
)
def test_a_head_for_another_model_is_refused(llamacpp, tmp_path, architecture, head, reason):
    with pytest.raises(RunnerError, match=reason):
        llamacpp(random_gguf(architecture), draft=head(tmp_path / "head.gguf"))


@pytest.mark.parametrize("pair", ["qwen35 mtp-file", "gpt-oss eagle3"])
def test_a_head_is_not_a_model(llamacpp, files, pair):
    with pytest.raises(RunnerError, match="head: give it to --draft"):
        llamacpp(files(pair)[1])

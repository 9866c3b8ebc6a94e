"""Sequences that move between the pool with flash attention and the one without."""

from random import Random

import numpy as np
import pytest

from runner.engines.interface import Chunk, StepPlan
from tests.support.engines import ROUNDING, checked_request, run, text
from tests.support.sequences import Sequence

ATTENDING = pytest.mark.parametrize("architecture", ["llama", "gpt-oss", "qwen35"])


def slow_flash(plan):
    return 0.02 if plan.flash_attention else 0.01


def step(engine, cold, texts, additions, **plan):
    """Add tokens to some sequences, and hold the logits to a run with no cache."""
    chunks = [Chunk(id, len(texts[id]), tokens, 1) for id, tokens in additions.items()]
    assert not engine.execute(StepPlan(chunks, **plan))
    for (id, tokens), logits in zip(additions.items(), engine._logits.copy(), strict=True):
        texts[id] = texts[id] + tokens
        expected = cold.logprobs(texts[id], len(texts[id]) - 1)[0]
        np.testing.assert_allclose(logits - np.logaddexp.reduce(logits), expected, atol=ROUNDING)


@ATTENDING
@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_steps_forks_and_exports_gives_cold_logits(llamacpp, cold, architecture, seed):
    engine, random = llamacpp(architecture, slots=4).engine, Random(seed)
    texts, checkpoints, reference = {0: []}, {}, cold(architecture)
    step(engine, reference, texts, {0: text(seed, 300)})
    visits = 0
    for number in range(120):
        source, target = random.choice(list(texts)), random.randrange(4)
        length, action = len(texts[source]), random.random()
        if target != source and action < 0.3 and texts.pop(target, None):
            engine.free(target)
        if action < 0.2:
            saved = [(n, c) for (*known, n), c in checkpoints.items() if known == texts[source][:n]]
            kept = random.randint(max(1, engine.min_length(source, length), length - 40), length)
            kept, checkpoint = random.choice([(kept, None), *saved[-2:]])
            assert engine.fork(source, target, kept, checkpoint)
            texts[target] = texts[source][:kept]
        elif action < 0.3 and target != source:
            original = Sequence(engine, source)
            original.length = length
            Sequence(engine, target).restore(original.save())
            texts[target] = texts[source]
        elif action < 0.4 and not engine.capabilities.trims_anywhere:
            checkpoints[*texts[source], length] = engine.checkpoint(source)
        else:
            ids = random.sample(list(texts), random.choice([1, random.randint(1, len(texts))]))
            additions = {id: text(number + id, random.choice([1, 1, 3, 12])) for id in ids}
            plan = {
                "flash_attention": random.random() < 0.35,
                "padding": random.choice([0, 1, 2, 9]),
            }
            step(engine, reference, texts, additions, **plan)
            visits += engine._pools._home(ids[0]) is engine._pools._second
    assert visits > 15
    for id in texts:
        engine.free(id)
    assert engine._pools._second is None


def test_a_move_copies_only_new_tokens_and_a_shared_prefix_once(llamacpp, cold, monkeypatch):
    engine, texts, copied = llamacpp("llama").engine, {0: []}, []
    exporter = engine._exporter
    export = exporter.export_tokens
    monkeypatch.setattr(
        exporter, "export_tokens", lambda id, a, b: copied.append(b - a) or export(id, a, b)
    )
    step(engine, cold("llama"), texts, {0: text(1, 500)})
    engine.fork(0, 1, 490)
    texts[1] = texts[0][:490]
    step(engine, cold("llama"), texts, {0: [1], 1: [2]}, flash_attention=False)
    assert sum(copied) == 500
    step(engine, cold("llama"), texts, {0: text(2, 20)})
    step(engine, cold("llama"), texts, {0: [3]}, flash_attention=False)
    assert sum(copied) == 520


def test_the_second_pool_sheds_other_sequences_and_their_gaps(llamacpp, cold):
    engine, texts = llamacpp("llama").engine, {0: [], 1: []}
    for part in range(4):
        step(engine, cold("llama"), texts, {0: text(part, 400), 1: text(9 + part, 50)})
    step(engine, cold("llama"), texts, {0: [1], 1: [1]}, flash_attention=False)
    step(engine, cold("llama"), texts, {1: [2]}, flash_attention=False)
    second = engine._pools._second
    assert list(second.cells) == [1] and second.context.cells == 512
    step(engine, cold("llama"), texts, {0: [2]})


def test_an_empty_sequence_may_begin_in_the_second_pool(llamacpp, cold):
    engine, texts = llamacpp("llama").engine, {0: [], 1: []}
    step(engine, cold("llama"), texts, {0: text(1, 100)})
    step(engine, cold("llama"), texts, {0: [1], 1: text(2, 15)}, flash_attention=False)
    assert engine._pools._home(1) is engine._pools._second


@ATTENDING
def test_idle_prefixes_make_room_for_what_leaves_the_second_pool(llamacpp, cold, architecture):
    """The main pool is full of them, as it is on any server that has run for a while."""
    scheduler = llamacpp(architecture, seconds=slow_flash, context=1280, slots=2)
    for seed in range(4):
        run(scheduler, checked_request(text(20 + seed, 1000), 1))
    for seed in range(3):
        first = checked_request(text(seed, 800), 330, checkpoints=[790])
        run(scheduler, first)
        assert not scheduler.plans[-1].flash_attention
        assert scheduler.engine._pools._second.cells.keys() == {
            scheduler.plans[-1].chunks[0].sequence
        }
        second = checked_request(first.tokens[:-1] + text(9, 100), 20)
        run(scheduler, second)
        assert second.cached_tokens >= 1129
        cold(architecture).check(first, second)


def test_a_step_that_the_second_pool_cannot_hold_runs_in_the_main_one(llamacpp, cold):
    engine, texts = llamacpp("llama", context=512).engine, {0: [], 1: []}
    step(engine, cold("llama"), texts, {0: text(1, 250), 1: text(2, 250)})
    for token in range(10):
        step(engine, cold("llama"), texts, {0: [token], 1: [token]}, flash_attention=False)
    assert engine._pools._home(0) is engine._pools._main


@ATTENDING
def test_a_conversation_decodes_without_flash_attention_where_that_is_faster(
    llamacpp, cold, architecture
):
    scheduler = llamacpp(architecture, seconds=slow_flash)
    first = checked_request(text(1, 900), 40)
    run(scheduler, first)
    second = checked_request(first.tokens + text(2, 90), 40)
    scheduler.plans.clear()
    run(scheduler, second)
    cold(architecture).check(first, second)
    assert second.cached_tokens >= 899
    assert scheduler.plans[0].flash_attention and not scheduler.plans[-1].flash_attention


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ({"context": 1024}, 1024),
        ({"context": 1024, "flash_attention": True}, 0),
        ({"context": 1024, "flash_attention": False}, 0),
    ],
)
def test_the_flag_fixes_the_kernel(llamacpp, settings, tokens):
    engine = llamacpp("llama", **settings).engine
    assert engine.capabilities.second_pool_tokens == tokens
    transposed = engine._exporter._format.full.values[0].transposed
    assert transposed == (settings.get("flash_attention") is False)


@pytest.mark.parametrize(("contexts", "second"), [(1, 0), (2, 0), (3, 1), (8, 1)])
def test_both_pools_stay_within_the_bound_on_the_cache(llamacpp, contexts, second):
    bound = contexts * 1024 * llamacpp("llama").engine.capabilities.token_bytes
    capabilities = llamacpp("llama", context=1024, cache_bytes=bound).engine.capabilities
    assert capabilities.second_pool_tokens == second * 1024
    assert capabilities.cache_bytes + second * 1024 * capabilities.token_bytes == bound

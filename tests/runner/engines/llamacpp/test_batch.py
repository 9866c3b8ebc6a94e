"""Speculation, and the size of a batch."""

import pytest

from runner.engines.interface import Sampling
from runner.engines.llamacpp.batch import BatchPlanner, Slot
from runner.engines.llamacpp.context import BATCH_ROWS, Context
from runner.engines.llamacpp.costs import TILE, StepCosts
from runner.engines.llamacpp.prefixes import Cached
from runner.engines.sampling import Sampler
from tests.support.engines import PlainJob, checked_job, run, saying, text

SOURCE = text(1, 700)
EDITED = [256 if place % 170 == 169 else token for place, token in enumerate(SOURCE)]


@pytest.fixture
def rows(monkeypatch):
    """The size of each batch. Timings are not learnt from, so a busy machine changes nothing."""
    sizes, evaluate = [], Context.evaluate

    def counted(context, runs):
        runs = list(runs)
        sizes.append(sum(len(run.tokens) for run in runs))
        return evaluate(context, runs)

    monkeypatch.setattr(Context, "evaluate", counted)
    monkeypatch.setattr(Context, "seconds_for", lambda _, rows: 3 + rows)
    monkeypatch.setattr(StepCosts, "record_decoding", lambda *_: None)
    return sizes


def test_an_edit_under_masks_takes_few_steps_and_stays_exact(architecture, load, cold, rows):
    job = checked_job(SOURCE, len(EDITED), steer=saying(EDITED))
    reports = run(load(architecture), job)
    assert job.reply == EDITED
    assert len(reports) < len(EDITED) / 3
    cold(architecture).check(job)


@pytest.mark.parametrize("temperature", [0, 1])
def test_guesses_change_no_token(architecture, load, rows, temperature):
    """With so few likely tokens, passages repeat, and many guesses are right and many wrong."""
    sampling = Sampling({5: 13, 6: 9}, temperature=temperature, seed=3)
    guessed, plain = PlainJob(SOURCE, 400, sampling), PlainJob(SOURCE, 400, sampling)
    steps = len(run(load(architecture), guessed))
    assert steps < len(run(load(architecture, speculate=False), plain))
    assert guessed.reply == plain.reply


def test_guessing_stops_where_it_keeps_failing(load, rows):
    engine = load("llama")
    # Each pair has been seen, and never goes on as it did.
    reply = [token for other in range(10, 210) for token in (1, 2, other)]
    run(engine, PlainJob([3], len(reply), steer=saying(reply)))
    assert set(rows[-500:]) == {1}


def test_a_stop_among_right_guesses_ends_the_reply_there(architecture, load, cold, rows):
    engine, reply = load(architecture), [*SOURCE[:300], 256]
    job = checked_job(reply + SOURCE[300:], 600, steer=saying(reply), stops=[256])
    run(engine, job)
    run(engine, following := checked_job(job.tokens + text(2, 5), 5))
    assert job.reply == reply
    assert following.cached_tokens > job.prompt_length + 280
    cold(architecture).check(job, following)


def test_a_wrong_first_guess_leaves_the_prompts_checkpoint(load, rows):
    engine, prompt = load("mamba"), SOURCE[:100] + SOURCE[:60]
    steer = saying([SOURCE[60], 256, 256])
    run(engine, PlainJob(prompt, 30, steer=steer, checkpoints=[len(prompt)]))
    run(engine, following := PlainJob([*prompt, 256, 1], 1))
    assert any(2 < size <= 17 for size in rows), "nothing was guessed"
    assert following.cached_tokens == len(prompt)


def slot(id, length, held):
    job = PlainJob(text(id, length), 9)
    return Slot(job, Cached(id, job.tokens[:held]), Sampler(job), prefilling=not held)


@pytest.mark.parametrize(
    ("tokens_per_second", "streaming", "expected"),
    [(30, True, TILE), (2000, True, 3 * TILE), (9000, True, BATCH_ROWS), (300, False, BATCH_ROWS)],
)
def test_prefill_comes_in_whole_tiles_that_keep_pauses_short(
    tokens_per_second, streaming, expected
):
    costs = StepCosts({1: 1, 4: 2})
    for _ in range(20):
        costs.record_prefill(TILE, TILE / tokens_per_second)
    slots = [slot(0, 4000, 0), *[slot(1, 50, 49)] * streaming]
    planner = BatchPlanner(BATCH_ROWS, costs, recurrent=False)
    [group] = planner.groups(slots)
    entries = planner.plan(group, speculate=True)
    assert sum(len(entry.run.tokens) for entry in entries) == expected

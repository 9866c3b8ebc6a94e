"""What drafting gains and costs, on a simulated engine with the costs of other machines."""

import numpy as np
import pytest

from runner.scheduler.proposers import Calibration, DraftProposer, NgramProposer
from tests.support.engines import PlainRequest, RecordingScheduler, SimulatedEngine, run, tokens_in

VOCABULARY = 2000
TEXT = np.random.default_rng(0).integers(0, VOCABULARY, 20_000).tolist()


def gpu(rows):
    return 1 + 0.02 * rows


def slow_cpu(rows):
    """The second row costs as much as the first."""
    return {1: 1, 2: 2.3, 3: 3}.get(rows, 2.7 + 0.15 * rows)


class Model(SimulatedEngine):
    """It writes TEXT. As a draft, it is wrong at some positions, and may then be unsure."""

    def __init__(self, accuracy=1.0, honest=True, **capabilities):
        super().__init__(vocabulary=VOCABULARY, shares_cells=True, **capabilities)
        self.accuracy, self._honest = accuracy, honest
        self._luck = np.random.default_rng(1).random(len(TEXT))

    def execute(self, plan):
        ends = [(chunk.start + len(chunk.tokens), chunk.outputs) for chunk in plan.chunks]
        self._positions = [n + 1 for end, outputs in ends for n in range(end - outputs, end)]
        return {}

    def sample(self, rows):
        return [(TEXT[self._positions[row]], None) for row, _ in rows]

    def logits(self):
        logits = np.zeros((len(self._positions), VOCABULARY), np.float32)
        for row, position in zip(logits, self._positions, strict=True):
            right = self._luck[position] < self.accuracy
            row[TEXT[position] - (not right)] = 7 if self._honest and not right else 10
        return logits


def simulate(draft, step, share=0.1):
    """A scheduler whose draft takes a `share` of the model's time for each pass."""
    engine = Model(max_draft_tokens=63)
    engine.draft_model = draft
    scheduler = RecordingScheduler(engine, seconds=lambda plan: 1e-3 * step(tokens_in(plan)))
    if draft:
        execute = draft.execute

        def timed(plan):
            scheduler.now += 1e-3 * share * step(tokens_in(plan))
            return execute(plan)

        draft.execute = timed
    return scheduler


def seconds(scheduler, prompt, reply, requests=1, streams=1):
    began = scheduler.now
    for number in range(requests):
        salts = [f"{began} {number} {stream}" for stream in range(streams)]
        batch = [PlainRequest(TEXT[:prompt], reply, cache_salt=salt) for salt in salts]
        run(scheduler, *batch)
        assert all(request.tokens == TEXT[: prompt + reply] for request in batch)
    return scheduler.now - began


def speedup(draft, step, *work, share=0.1):
    return seconds(simulate(None, step), *work) / seconds(simulate(draft, step, share), *work)


@pytest.mark.parametrize(
    ("accuracy", "step", "work", "least"),
    [
        (0.9, gpu, (20, 400), 3),
        (0.6, gpu, (20, 400), 1.6),
        (0.8, gpu, (2000, 400), 1.9),
        (0.8, gpu, (20, 200, 1, 4), 1.8),
        (0.97, slow_cpu, (20, 400), 1.5),
    ],
)
def test_a_good_draft_pays(accuracy, step, work, least):
    assert speedup(Model(accuracy), step, *work) > least


@pytest.mark.parametrize(
    ("draft", "step", "work", "share"),
    [
        (Model(0), gpu, (20, 300, 4), 0.1),
        (Model(0.1, honest=False), gpu, (20, 300, 4), 0.3),
        (Model(1), gpu, (20, 300, 4), 1.5),
        (Model(0.6, honest=False), slow_cpu, (20, 300, 4), 0.1),
        (Model(0.6), slow_cpu, (20, 300, 4, 3), 0.1),
        (Model(0.9), slow_cpu, (3000, 15, 20), 0.1),
    ],
    ids=["wrong", "sure and wrong", "slow", "rows are dear", "in a batch", "short replies"],
)
def test_a_draft_that_does_not_pay_costs_little(draft, step, work, share):
    assert speedup(draft, step, *work, share=share) > 0.97


def test_a_paused_draft_is_tried_again():
    scheduler = simulate(draft := Model(0), gpu)
    paused = seconds(scheduler, 20, 300)
    draft.accuracy = 0.9
    seconds(scheduler, 20, 100, 4)
    assert seconds(scheduler, 20, 300) < paused / 2


def test_a_long_prompt_reaches_the_draft_after_the_first_token_and_in_short_pauses():
    scheduler, pauses = simulate(Model(0.9), lambda rows: 100 + 10 * rows), []
    scheduler.add(request := PlainRequest(TEXT[:3000], 600))
    while not request.reply:
        scheduler.step()
    assert scheduler.now == pytest.approx(0.1 * len(scheduler.plans) + 30)
    while not request.ended:
        began = scheduler.now
        scheduler.step()
        pauses.append(scheduler.now - began)
    assert request.accepted_draft_tokens > 300
    assert max(pauses) < 1


def test_a_draft_model_stops_at_its_own_context():
    draft = Model()
    draft.context = 100
    run(simulate(draft, gpu), request := PlainRequest(TEXT[:20], 300))
    assert 40 < request.accepted_draft_tokens <= 80


@pytest.mark.parametrize(
    ("token", "confidence", "expected"),
    [(9, 0.95, [9]), (9, 0.05, [7, 8, 0]), (7, 0.05, [7, 8, 0])],
    ids=["the draft is sure", "it is unsure", "both agree"],
)
def test_the_proposer_that_promises_more_is_taken(token, confidence, expected):
    proposer = DraftProposer(NgramProposer(), Calibration())
    proposer.update([*range(1, 9), 0, *range(1, 7)])
    proposer.extend(token, confidence)
    assert proposer.propose(sum(proposer.chance(index) > 0 for index in range(3))) == expected

"""On both engines, speculation changes the number of passes and nothing else."""

import pytest

from runner.engines.interface import SamplingParams
from runner.scheduler.scheduler import Scheduler
from tests.support.engines import RARE, PlainRequest, checked_request, finish, on, run, saying, text


def source_for(rig):
    return text(1, 700 if rig.long > 100 else 200)


def test_an_edit_under_masks_takes_few_steps_and_stays_exact(rig):
    source, scheduler = source_for(rig), rig.scheduler()
    edited = [RARE if place % 170 == 169 else token for place, token in enumerate(source)]
    sampling = SamplingParams(seed=3, frequency_penalty=0.3)
    request = checked_request(source, len(edited), sampling, guide=saying(edited))
    reports = run(scheduler, request)
    assert request.reply == edited
    assert len(reports) < len(edited) / 3
    run(scheduler, following := checked_request([*request.tokens, 1], 3))
    assert following.cached_tokens >= len(request.tokens) - 1
    rig.check(request, following)


@pytest.mark.parametrize("temperature", [0, 1])
@on("llama", "gpt-oss", "mamba", "qwen35")
def test_drafts_change_no_token(rig, temperature):
    """With so few likely tokens, passages repeat, and many drafts are right and many wrong."""
    count = 400 if rig.long > 100 else 100
    sampling = SamplingParams({5: 13, 6: 9}, temperature=temperature, seed=3)
    drafted, plain = (checked_request(text(1, rig.long // 3), count, sampling) for _ in "ab")
    steps = len(run(rig.scheduler(), drafted))
    assert steps < len(run(without := rig.scheduler(speculate=False), plain))
    assert set(without.passes[-count + 1 :]) == {(1, 1)}
    assert drafted.reply == plain.reply
    rig.check(drafted)


@on("llama")
def test_drafting_stops_where_it_keeps_failing(rig):
    # Each pair has been seen, and never goes on as it did.
    reply = [token for other in range(3, 95) for token in (1, 2, other)]
    run(scheduler := rig.scheduler(), PlainRequest([3], len(reply), guide=saying(reply)))
    assert set(scheduler.passes[30 - len(reply) :]) == {(1, 1)}


def test_a_stop_among_right_drafts_ends_the_reply_there(rig):
    source, scheduler = source_for(rig), rig.scheduler()
    reply = [*source[: len(source) * 3 // 7], RARE]
    prompt = reply + source[len(reply) :]
    run(scheduler, request := checked_request(prompt, 600, guide=saying(reply), stops=[RARE]))
    run(scheduler, following := checked_request(request.tokens + text(2, 5), 5))
    assert request.reply == reply
    assert following.cached_tokens > len(request.tokens) - 21
    rig.check(request, following)


@on("mamba")
def test_a_wrong_draft_leaves_the_prompts_checkpoint(rig):
    source, scheduler = text(1, 100), rig.scheduler()
    prompt = source + source[:60]
    guide = saying([*source[60:62], RARE, RARE])
    run(scheduler, PlainRequest(prompt, 30, guide=guide, checkpoints=[len(prompt) - 1]))
    assert any(plan.chunks[0].outputs > 2 for plan in scheduler.plans), "nothing was drafted"
    run(scheduler, following := checked_request([*prompt[:-1], RARE, 1], 1))
    assert following.cached_tokens == len(prompt) - 1
    rig.check(following)


@on("gpt-oss")
def test_drafting_goes_on_after_another_request_has_come_and_gone(rig):
    scheduler, passage = rig.scheduler(), text(3, 60)
    scheduler.add(request := checked_request(passage, 60, guide=saying(passage)))
    while len(request.reply) < 12:
        scheduler.step()
    run(scheduler, guest := checked_request([5, 6], 2))
    scheduler.plans.clear()
    finish(scheduler, request)
    assert request.ended and len(scheduler.plans) < 12
    rig.check(request, guest)


@on("llama")
def test_any_proposer_can_draft(rig):
    run(rig.scheduler(speculate=False), plain := checked_request(text(1, 9), 40))

    class Clairvoyant:
        def update(self, tokens):
            self.known = len(tokens)

        def chance(self, index):
            return 1

        def propose(self, count):
            return plain.tokens[self.known : self.known + count]

    drafted = checked_request(text(1, 9), 40, guided=True)
    reports = run(
        Scheduler(rig.scheduler().engine, Clairvoyant, clock=iter(range(999)).__next__), drafted
    )
    assert (drafted.reply, len(reports) < 8) == (plain.reply, True)

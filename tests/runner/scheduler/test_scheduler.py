"""On both engines, batched, chunked and preempted runs say what a cold run says."""

import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.engines.interface import Next, SamplingParams
from runner.errors import InvalidRequest
from tests.support.engines import (
    GREEDY,
    RARE,
    PlainRequest,
    checked_request,
    finish,
    mask_of,
    on,
    prefilled,
    run,
    saying,
    text,
)

ODD = mask_of(range(1, RARE, 2))


def test_requests_join_and_leave_mid_flight(rig):
    scheduler = rig.scheduler()
    lengths = [rig.window * 3, 1, 3, rig.window * 4 + 1, 2, 2]
    requests = [checked_request(text(n, size), 34 - 4 * n) for n, size in enumerate(lengths)]
    requests.append(checked_request(text(7, 2), 1))
    for request in requests:
        scheduler.add(request)
        scheduler.step()
        scheduler.step()
    scheduler.drop(dropped := requests[3])
    kept = len(dropped.reply)
    reports = finish(scheduler, *(request for request in requests if request is not dropped))
    assert 0 < len(dropped.reply) == kept < 22
    assert max(report.decoded for report in reports) == 5
    rig.check(*requests)


def test_a_batch_gives_the_same_greedy_tokens_as_each_request_alone(rig):
    together, alone = ([PlainRequest(text(n, 4 * rig.window), 16) for n in range(4)] for _ in "ab")
    run(rig.scheduler(), *together)
    for request in alone:
        run(rig.scheduler(speculate=False), request)
    assert [request.reply for request in together] == [request.reply for request in alone]


def test_a_seeded_reply_is_the_same_alone_cached_and_batched(rig):
    scheduler, prompt = rig.scheduler(), text(1, 3 * rig.window)
    alone, batched, other = (PlainRequest(prompt, 20, SamplingParams(seed=s)) for s in (5, 5, 6))
    run(scheduler, alone)
    run(scheduler, other, batched)
    assert alone.reply == batched.reply != other.reply


@on("llama")
def test_no_more_requests_run_than_there_are_slots(rig):
    requests = [checked_request(text(seed, 5), 6) for seed in range(5)]
    assert max(report.decoded for report in run(rig.scheduler(slots=2), *requests)) == 2
    rig.check(*requests)


@pytest.mark.parametrize("size", [1, 3, 9])
def test_chunks_say_what_one_pass_says(rig, size):
    request = checked_request(text(1, 3 * size * 3 + 2), 5)
    scheduler = rig.scheduler(chunk=size)
    run(scheduler, request)
    assert max(tokens for _, tokens in scheduler.passes) == size
    rig.check(request)


@pytest.mark.parametrize("context", [0.01, 0.5], ids=["a short stream", "a long stream"])
def test_a_stream_goes_on_while_a_long_prompt_is_prefilled(rig, context):
    scheduler = rig.scheduler(chunk=(chunk := rig.long // 4))
    scheduler.add(stream := checked_request(text(1, 1 + int(context * rig.long)), 20))
    while not stream.reply:
        scheduler.step()
    scheduler.add(long := checked_request(text(2, rig.long), 3))
    while not long.reply:
        said, backlog = len(stream.reply), scheduler.prefill_backlog
        report = scheduler.step()
        assert len(stream.reply) > said
        assert 0 < report.prefilled == backlog - scheduler.prefill_backlog <= chunk + 1
    finish(scheduler, stream, long)
    rig.check(stream, long)


@on("llama")
def test_a_long_prompt_stops_neither_a_stream_nor_a_short_prompt(rig):
    scheduler = rig.scheduler(chunk=16)
    stream, long, short = (checked_request(text(n, n), 50) for n in (4, 321, 9))
    scheduler.add(stream)
    for _ in range(3):
        scheduler.step()
    scheduler.add(long)
    scheduler.add(short)
    assert scheduler.prefill_backlog == 321 + 9
    for step in range(19):
        before = len(stream.reply)
        assert scheduler.step().prefilled <= 16
        assert len(stream.reply) > before
        assert short.reply or step <= scheduler.engine.capabilities.asynchronous
    assert not long.reply
    finish(scheduler, stream, long, short)
    rig.check(stream, long, short)


def test_masks_and_forced_tokens_beside_a_free_request(rig):
    def guide(request):
        return Next((7, 8, 9) if len(request.reply) % 5 == 0 else (), ODD)

    sampling = SamplingParams(seed=5, presence_penalty=1)
    requests = [checked_request(text(1, 10), 24, sampling, guide=guide), checked_request([4], 24)]
    run(rig.scheduler(), *requests)
    assert requests[0].reply[:3] == [7, 8, 9]
    rig.check(*requests)


def test_a_lone_request_takes_its_forced_tokens_in_one_pass(rig):
    key, scheduler = Next(tuple(range(1, 10))), rig.scheduler(speculate=False)
    request = checked_request(text(1, 5), 41, guide=lambda request: request.reply and key)
    reports = run(scheduler, request)
    assert scheduler.passes[-4:] == [(1, 10)] * 4
    assert sum(tokens for _, tokens in scheduler.passes[:-4]) == 5
    assert sum(report.decoded for report in reports) == 5
    rig.check(request)


@pytest.mark.parametrize(
    "answer",
    [Next((1, 2, 3)), Next(tuple(range(50))), Next(mask=mask_of([5])), Next((1,), mask_of([5]))],
    ids=["forced", "long", "mask", "both"],
)
@on("gpt-oss", "qwen35")
def test_a_request_may_force_tokens_though_it_is_not_guided(rig, answer):
    sampling = SamplingParams(seed=1, frequency_penalty=0.5)
    late = checked_request(
        text(1, 9), 60, sampling, guide=lambda r: len(r.reply) == 4 and answer, guided=False
    )
    run(rig.scheduler(), late, other := checked_request(text(2, 3), 15))
    rig.check(late, other)


@on("llama")
def test_nothing_follows_a_stop_token(rig):
    run(rig.scheduler(), free := checked_request(text(1, 5), 12))
    stopped = checked_request(text(1, 5), 12, stops={free.reply[4]})
    run(rig.scheduler(), stopped, checked_request(text(2, 6), 12))
    assert stopped.error is None
    assert stopped.reply == free.reply[: free.reply.index(free.reply[4]) + 1]


def _raise():
    raise RuntimeError("the grammar broke")


FAULTS = {
    "empty mask": lambda: Next(mask=mask_of([])),
    "mask past the vocabulary": lambda: Next(mask=mask_of([400])),
    "malformed mask": lambda: Next(mask="none"),
    "unknown forced token": lambda: Next((400,)),
    "raising": _raise,
}


@pytest.mark.parametrize("guided", [True, False])
@pytest.mark.parametrize("fault", FAULTS)
@on("gpt-oss")
def test_a_failing_request_costs_its_neighbours_nothing(rig, fault, guided):
    def guide(request):
        return len(request.reply) == 3 and FAULTS[fault]()

    scheduler, seeded = rig.scheduler(), SamplingParams(seed=1)
    bad = checked_request(text(1, 6), 12, seeded, guide=guide, guided=guided)
    good = [checked_request(text(n, n), 12, seeded) for n in (5, 9)]
    run(scheduler, good[0], bad, good[1])
    assert bad.error is not None
    run(scheduler, retry := checked_request(text(1, 6), 6, seeded))
    rig.check(*good, retry)


@on("llama", engines=["llamacpp"])
def test_a_sampler_that_raises_leaves_its_neighbour_alone(rig):
    failing = PlainRequest(text(1, 9), 9, SamplingParams(repetition_penalty=0))
    run(rig.scheduler(), failing, neighbour := checked_request(text(2, 9), 9))
    assert failing.error
    rig.check(neighbour)


@pytest.mark.parametrize("prompt", [[], [3, 259], [-1], [1] * 257])
@on("llama")
def test_a_prompt_that_the_engine_cannot_take_is_refused(rig, prompt):
    scheduler = rig.scheduler(context=256)
    scheduler.add(request := PlainRequest(prompt, 1))
    assert isinstance(request.error, InvalidRequest)
    assert f"ids from 0 to {scheduler.engine.capabilities.vocabulary - 1}" in str(request.error)


@on("llama", "gpt-oss", "qwen35")
def test_a_full_cache_preempts_and_resumes(rig):
    scheduler = rig.tight(slots=4, speculate=False)
    seeded = SamplingParams(seed=7, repetition_penalty=1.3, frequency_penalty=0.2)
    count, length = (4, scheduler.engine.context // 2) if rig.long > 100 else (2, 220)
    requests = [
        checked_request(text(n, 50), length, seeded if n % 2 else GREEDY) for n in range(count)
    ]
    reports = run(scheduler, *requests)
    assert max(report.decoded for report in reports) == count
    assert len(reports) > length + 20, "all ran to the end together"
    assert prefilled(reports) > count * 50 + 20, "nothing was computed again"
    assert [request.cached_tokens for request in requests] == [0] * count
    rig.check(*requests)


@on("llama", "gpt-oss", "qwen35")
def test_a_preempted_request_resumes_from_what_is_left_of_its_cache(rig):
    scheduler, requests = rig.scheduler(), [checked_request(text(n, 20), 12) for n in range(2)]
    for request in requests:
        request.guided = True  # so that no step is in flight
        scheduler.add(request)
    for _ in range(5):
        scheduler.step()
    scheduler._preempt()
    assert prefilled(finish(scheduler, *requests)) == 1
    assert requests[1].cached_tokens == 0
    rig.check(*requests)


def test_each_request_may_fill_the_whole_context(rig):
    if rig.long > 100:
        scheduler, prompts = rig.tight(slots=3, context=512), (500, 300, 100)
    else:
        scheduler = rig.scheduler(cache_bytes=rig.model.cache_size.at(64), context=64)
        prompts = (58, 58, 50)
    context = scheduler.engine.context
    requests = [checked_request(text(n, size), context - size) for n, size in enumerate(prompts)]
    reports = run(scheduler, *requests)
    assert [len(request.tokens) for request in requests] == [context] * 3
    assert rig.long > 100 or max(report.decoded for report in reports) == 1
    rig.check(*requests)


@on("llama")
def test_plans_are_plain_data_that_another_engine_can_replay(rig):
    first, second = rig.scheduler(speculate=False), rig.scheduler()
    run(first, request := PlainRequest(text(1, 70), 6, guided=True))
    for plan in first.plans:
        second.engine.execute(pickle.loads(pickle.dumps(plan)))
    [(token, _)] = second.engine.sample([(0, second.engine.sampler(request))])
    assert token == request.reply[-1]


SAMPLINGS = [
    GREEDY,
    SamplingParams(temperature=0, logit_bias={1: 50, 2: 50}),
    SamplingParams(seed=1, top_k=5, repetition_penalty=1.2, frequency_penalty=0.4),
]
GUIDES = [
    None,
    None,
    lambda request: len(request.reply) % 4 == 3 and Next((3, 4), mask_of([5, 6, 7])),
    lambda request: len(request.reply) == 2 and Next(tuple(range(36))),
]


def test_any_traffic_in_a_tight_cache_matches_a_cold_run(rig):
    scale = 6 if rig.long > 100 else 1

    @settings(max_examples=12 if scale > 1 else 4)
    @given(random=st.randoms(use_true_random=True))
    def check(random):
        chunk = random.choice([5, 16, 64]) * scale
        build = random.choice([rig.tight, rig.tight, rig.scheduler])
        scheduler = build(slots=4, context=512 if scale > 1 else 400, chunk=chunk)
        requests, dropped = [], []
        for _ in range(random.randrange(6, 7 + scale)):
            source = random.choice(requests).tokens[: 100 * scale] if requests else []
            prompt = source[: random.choice([0, 20, 1000, random.randrange(100 * scale)])]
            prompt = (prompt + text(random.randrange(1000), random.randrange(1, 25 * scale)))[:390]
            copying = saying([*prompt[:50], RARE, *prompt[51:100]])
            request = checked_request(
                prompt,
                min(120, random.choice([1, 5, 14, 44]) * scale),
                random.choice(SAMPLINGS),
                guide=random.choice([*GUIDES, copying, copying]),
                guided=random.random() < 0.5,
                stops={random.randrange(30)},
                checkpoints=sorted(random.sample(range(len(prompt) + 1), 2)),
            )
            requests.append(request)
            scheduler.add(request)
            for _ in range(random.choice([0, 0, 1, 3, 11])):
                scheduler.step()
            if random.random() < 0.2:
                dropped.append(random.choice(requests))
                scheduler.drop(dropped[-1])
        finish(scheduler, *(request for request in requests if request not in dropped))
        assert scheduler.prefill_backlog == 0
        rig.check(*requests)

    check()

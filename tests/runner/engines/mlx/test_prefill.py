import pytest

from runner.engines.mlx import prefill
from tests.support.engines import PlainJob, finish, run
from tests.support.random_mlx import WINDOW, prompt_of


@pytest.mark.parametrize("size", [1, 3, WINDOW + 1])
def test_chunks_say_what_one_pass_says(rig, chunk, size):
    chunk(size)
    job = PlainJob(prompt_of(3 * WINDOW), 5, top_logprobs=1)
    assert max(report.prefilled for report in run(rig.engine(), job)) == size
    rig.oracle.check(job)


def test_short_prompts_share_a_pass(rig):
    prompts = [prompt_of(length, n) for n, length in enumerate((5, 2, 5, WINDOW + 1, 17))]
    jobs = [PlainJob(prompt, WINDOW + 2, top_logprobs=1) for prompt in prompts]
    run(rig.engine(), *jobs)
    assert rig.model.passes[0] == ((5, 16) if rig.model.new_state().can_undo else (2, 4))
    rig.oracle.check(*jobs)


def test_a_long_prompt_stops_neither_a_stream_nor_a_short_prompt(llama, chunk):
    chunk(16)
    engine = llama.engine()
    stream, long, short = (PlainJob(prompt_of(n, n), 50) for n in (4, 321, 9))
    engine.add(stream)
    engine.step()
    for _ in range(2):
        engine.step()
    engine.add(long)
    engine.add(short)
    assert engine.prefill_backlog == 320 + 8
    for step in range(19):
        before = len(stream.reply)
        assert engine.step().prefilled <= 16
        assert len(stream.reply) > before
        assert short.reply or step == 0
    assert not long.reply
    finish(engine, stream, long, short)
    llama.oracle.check(stream, long, short)


@pytest.mark.parametrize(("speed", "expected"), [(10, 4), (300, 64), (3000, 512), (10**6, 2048)])
def test_pieces_follow_the_speed_of_the_device(llama, monkeypatch, speed, expected):
    monkeypatch.undo()
    monkeypatch.setattr(llama.model, "token_seconds", 0.01)
    pieces = prefill.Prefill(llama.model)
    for _ in range(10):
        count = pieces.budget(prompts=1, streaming=True)
        pieces._adapt(count, count / speed)
    assert pieces.budget(prompts=1, streaming=True) == expected
    assert pieces.budget(prompts=1, streaming=False) == min(8 * expected, 2048)
    assert pieces.budget(prompts=2, streaming=True) == min(2 * expected, 2048)

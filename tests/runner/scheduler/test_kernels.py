"""The choice of attention kernel and padding, on a simulated engine with measured costs."""

import pytest

from tests.support.engines import (
    PlainRequest,
    RecordingScheduler,
    SimulatedEngine,
    run,
    text,
    tokens_in,
)

CPU = {"shares_cells": True, "tile": 64, "second_pool_tokens": 8192, "takes_padding": True}


def attention(per_cell):
    """Without flash attention, each row pays `per_cell` for all cells; with it, 1 for its own."""

    def seconds(plan):
        own = sum(chunk.start * len(chunk.tokens) for chunk in plan.chunks)
        cells = max(chunk.start for chunk in plan.chunks) * tokens_in(plan)
        return 0.01 + 1e-5 * (own if plan.flash_attention else per_cell * cells)

    return seconds


def decoding(seconds, prompts, count=300, **capabilities):
    scheduler = RecordingScheduler(SimulatedEngine(**CPU | capabilities), seconds=seconds)
    run(scheduler, *(PlainRequest(prompt, count) for prompt in prompts))
    return [p for p in scheduler.plans if tokens_in(p) == len(p.chunks) == len(prompts)]


def share_without_flash(plans):
    return sum(not plan.flash_attention for plan in plans) / len(plans)


@pytest.mark.parametrize(("per_cell", "least", "most"), [(0.4, 0.95, 1), (1.5, 0.001, 0.05)])
def test_the_faster_kernel_decodes_deep_in_a_context(per_cell, least, most):
    assert least <= share_without_flash(decoding(attention(per_cell), [text(1, 5000)])) <= most


def test_streams_that_share_a_long_prefix_go_without_flash_attention_together():
    prompts = [text(1, 2000) + text(2 + n, 20) for n in range(8)]
    assert share_without_flash(decoding(attention(0.4), prompts)) > 0.9


@pytest.mark.parametrize(
    ("prompts", "options"),
    [
        ([text(n, 1000) for n in range(8)], {}),
        ([text(1, 100)], {}),
        ([text(1, 9000)], {}),
        ([text(1, 4000)], {"count": 8}),
        ([text(1, 4000)], {"second_pool_tokens": 0}),
    ],
    ids=["unrelated", "shallow", "too long", "short reply", "no second pool"],
)
def test_nothing_is_tried_where_it_cannot_pay(prompts, options):
    assert share_without_flash(decoding(attention(0.01), prompts, **options)) == 0


@pytest.mark.parametrize(
    ("added", "count", "flash"), [(20, 50, False), (90, 50, True), (20, 4, True)]
)
def test_a_short_turn_is_read_by_the_kernel_that_decodes_it(added, count, flash):
    scheduler = RecordingScheduler(SimulatedEngine(**CPU), seconds=attention(0.4))
    run(scheduler, first := PlainRequest(text(1, 5000), 50))
    scheduler.plans.clear()
    run(scheduler, PlainRequest(first.tokens + text(2, added), count))
    assert scheduler.plans[0].flash_attention == flash


def test_a_verdict_holds_while_a_prefill_keeps_interrupting_its_trials():
    scheduler = RecordingScheduler(SimulatedEngine(**CPU), seconds=attention(0.4))
    scheduler.add(PlainRequest(text(1, 5000), 3000))
    while scheduler.step().prefilled or len(scheduler.plans) < 150:
        pass
    scheduler.plans.clear()
    run(scheduler, PlainRequest(text(2, 60_000), 1))
    decoded = [plan for plan in scheduler.plans if tokens_in(plan) == 1]
    assert len(decoded) > 100 and share_without_flash(decoded) > 0.95


def test_a_verdict_from_a_busy_moment_is_corrected():
    steps, quiet = [], attention(0.4)

    def seconds(plan):
        steps.append(not plan.flash_attention)
        return quiet(plan) * (10 if steps[-1] and sum(steps) <= 3 else 1)

    plans = decoding(seconds, [text(1, 5000)])
    assert share_without_flash(plans[:60]) < 0.1 and share_without_flash(plans[100:]) > 0.95


@pytest.mark.parametrize(
    ("milliseconds", "padded"), [((12, 24, 37, 30), True), ((12, 16, 20, 24), False)]
)
def test_three_rows_are_padded_where_four_cost_less(milliseconds, padded):
    def seconds(plan):
        return milliseconds[min(tokens_in(plan) + plan.padding, 4) - 1] / 1000

    plans = decoding(seconds, [text(n, 10) for n in range(3)])
    share = sum(plan.padding for plan in plans) / len(plans)
    assert share > 0.95 if padded else share < 0.05


def test_a_draft_token_takes_the_place_of_padding():
    def seconds(plan):
        return {3: 0.037, 4: 0.03}.get(rows := tokens_in(plan) + plan.padding, rows)

    scheduler = RecordingScheduler(SimulatedEngine(**CPU, max_draft_tokens=8), seconds=seconds)
    run(scheduler, *(PlainRequest(text(n, 10), 200) for n in range(3)))
    plans = [plan for plan in scheduler.plans if len(plan.chunks) == 3][40:]
    assert sum((tokens_in(plan), plan.padding) == (4, 0) for plan in plans) > 0.7 * len(plans)


@pytest.mark.parametrize(("slowdown", "padding"), [(2, 6), (1, 0)])
def test_a_deep_turn_is_padded_to_a_tile_if_that_is_faster(slowdown, padding):
    def seconds(plan):
        rows = tokens_in(plan) + plan.padding
        return rows * 0.003 * (1 if rows >= 64 else slowdown)

    scheduler = RecordingScheduler(SimulatedEngine(**CPU), seconds=seconds)
    run(scheduler, PlainRequest(system := text(1, 2048), 1))
    for seed in range(3):
        run(scheduler, PlainRequest(system + text(2 + seed, 58), 1))
    assert (tokens_in(scheduler.plans[-1]), scheduler.plans[-1].padding) == (58, padding)

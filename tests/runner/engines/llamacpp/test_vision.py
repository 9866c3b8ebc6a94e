"""Images on tiny random models, against libmtmd's own helper on an empty cache."""

import ctypes
import hashlib
import os
from functools import cache

import numpy as np
import pytest
from llama_cpp import mtmd_cpp as mtmd

from runner.engines.interface import Chunk, Image, MediaSpan
from runner.engines.llamacpp import native
from runner.engines.llamacpp.context import Context
from runner.engines.llamacpp.limits import BATCH_SIZE
from runner.engines.llamacpp.offload import MemoryBudget
from runner.errors import InvalidRequest
from tests.support.engines import ColdModel, checked_request, finish, prefilled, run, text
from tests.support.random_gguf import random_gguf, random_projector

# libmtmd makes Gemma's images causal only at the widths of E2B and E4B, which are too large for a
# test. Qwen's encoder gives the same text model such images.
FAMILIES = {
    "gemma4": ("gemma4", "gemma4v"),
    "gemma4 causal": ("gemma4", "qwen3vl_merger"),
    "qwen35": ("qwen35", "qwen3vl_merger"),
}


def picture(seed, height=96, width=132):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image(pixels, hashlib.sha256(pixels.tobytes()).digest())


def asking(scheduler, *parts, count=6, **options):
    """A request whose parts are images and lists of tokens."""
    tokens, media, images = [], [], []
    for part in parts:
        added, spans = part, []
        if isinstance(part, Image):
            added, spans = scheduler.engine.vision.tokenize(part)
            images.append((len(tokens), len(tokens) + len(added), part))
        start = len(tokens)
        media += [MediaSpan(s.start + start, s.end + start, s.digest, s.data) for s in spans]
        tokens += added
    request = checked_request(tokens, count, media=media, **options)
    request.images = images
    return request


class ColdVisionModel(ColdModel):
    """libmtmd lays each image out, and counts the positions."""

    image_batch = BATCH_SIZE

    def __init__(self, architecture, kind):
        super().__init__(random_gguf(architecture))
        mtmd.mtmd_helper_log_set(native.log_callback, None)
        params = mtmd.mtmd_context_params_default()
        params.n_threads, params.warmup, params.print_timings = 1, False, False
        path = os.fsencode(random_projector(kind))
        self._mtmd = mtmd.mtmd_init_from_file(path, self.context._model, params)

    def check(self, *requests):
        for request in requests:
            self._images = getattr(request, "images", [])
            super().check(request)

    def logprobs(self, tokens, first):
        self.context.truncate(0, 0)
        done = position = 0
        for start, end, image in self._images:
            position = self._image(image, self._text(tokens[done:start], position))
            done = end
        position, rows = self._text(tokens[done:first], position), []
        for offset, token in enumerate(tokens[first:]):
            assert self.context.evaluate([Chunk(0, position + offset, [token], 1)])
            rows.append(self.context.logits(1)[0].copy())
        return rows - np.logaddexp.reduce(rows, axis=1, keepdims=True)

    def _text(self, tokens, position):
        for at in range(0, len(tokens), BATCH_SIZE):
            assert self.context.evaluate([Chunk(0, position + at, tokens[at:][:BATCH_SIZE], 0)])
        return position + len(tokens)

    def _image(self, image, position):
        height, width, _ = image.pixels.shape
        data = image.pixels.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        bitmap, chunks = mtmd.mtmd_bitmap_init(width, height, data), mtmd.mtmd_input_chunks_init()
        marker, end = mtmd.mtmd_default_marker(), ctypes.c_int32()
        prompt = mtmd.mtmd_input_text(marker, len(marker), False, True)
        assert not mtmd.mtmd_tokenize(self._mtmd, chunks, prompt, (ctypes.c_void_p * 1)(bitmap), 1)
        assert not mtmd.mtmd_helper_eval_chunks(
            self._mtmd, self.context.pointer, chunks, position, 0, self.image_batch, False, end
        )
        mtmd.mtmd_input_chunks_free(chunks)
        mtmd.mtmd_bitmap_free(bitmap)
        return end.value


reference = cache(ColdVisionModel)


def only(*families):
    return pytest.mark.parametrize("family", families)


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def seeing(family, llamacpp):
    architecture, kind = FAMILIES[family]
    return lambda **settings: llamacpp(architecture, projector=random_projector(kind), **settings)


@pytest.fixture
def check(family):
    return reference(*FAMILIES[family]).check


@pytest.fixture
def encodings(monkeypatch):
    """Has an item for each tile that the engine encodes."""
    calls, encode = [], mtmd.mtmd_encode_chunk
    monkeypatch.setattr(mtmd, "mtmd_encode_chunk", lambda *a: calls.append(a) or encode(*a))
    return calls


def test_images_anywhere_in_a_prompt_give_libmtmds_logits(seeing, check):
    scheduler, tall = seeing(chunk=24), picture(2, 200, 60)
    requests = [
        asking(scheduler, text(1, 50), picture(1), text(2, 5)),
        asking(scheduler, picture(1), tall, text(3, 40), picture(3, 1, 1), [7], count=40),
    ]
    for request in requests:
        run(scheduler, request)
    check(*requests)


@only("gemma4")
def test_attention_in_gemmas_images_is_not_causal(seeing, check, monkeypatch):
    run(scheduler := seeing(), request := asking(scheduler, text(1, 9), picture(1), [7]))
    check(request)
    monkeypatch.setattr(ColdVisionModel, "image_batch", 1)  # no token sees those after it
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check(request)


@only("qwen35")
def test_qwens_text_goes_on_from_the_images_longer_side(seeing, check, monkeypatch):
    scheduler = seeing()
    run(scheduler, request := asking(scheduler, text(1, 9), picture(1, 96, 128), [7]))
    (span,), sequence = request.media, scheduler.plans[-1].chunks[0].sequence
    assert span.end - span.start == 12 * 16
    assert scheduler.engine._context.position(sequence, span.end) == span.start + 16
    monkeypatch.setattr(Context, "add_image", lambda *_: None)
    run(scheduler, wrong := asking(scheduler, text(2, 9), picture(1), [7]))
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check(wrong)


def test_images_batch_with_text_and_with_each_other(seeing, check):
    scheduler = seeing()
    scheduler.add(stream := checked_request(text(1, 20), 40))
    scheduler.step()
    others = [asking(scheduler, text(n, 9 * n), picture(n), text(n, 4), count=20) for n in (2, 3)]
    run(scheduler, *others)
    finish(scheduler, stream)
    assert max(step.sequences for step in scheduler.passes) == 3
    check(stream, *others)


def test_a_follow_up_encodes_nothing(seeing, check, encodings):
    scheduler, start = seeing(), (text(1, 20), picture(1))
    length = asking(scheduler, *start).prompt_length
    run(scheduler, first := asking(scheduler, *start, text(2, 60), checkpoints=[length]))
    run(scheduler, turn := asking(scheduler, *start, first.tokens[length:], text(3, 9)))
    run(scheduler, other := asking(scheduler, *start, text(4, 9)))
    assert turn.cached_tokens == len(first.tokens) - 1
    assert (other.cached_tokens, len(encodings)) == (length, 1)
    check(first, turn, other)


def test_a_prefix_that_ends_with_an_images_last_token_is_reused(seeing, check, encodings):
    scheduler, start = seeing(), (text(1, 20), picture(1))
    end = asking(scheduler, *start).media[0].end
    run(scheduler, first := asking(scheduler, *start, text(2, 60), checkpoints=[end]))
    run(scheduler, second := asking(scheduler, *start, text(3, 9), picture(2), [7]))
    assert second.cached_tokens >= end and len(encodings) == 2
    check(first, second)


def test_two_pictures_under_one_prompt_share_only_what_is_before_them(seeing, check):
    scheduler = seeing()
    requests = [asking(scheduler, text(1, 40), picture(n), text(2, 5)) for n in (1, 2, 3)]
    for request in requests:
        run(scheduler, request)
    assert requests[0].tokens[: -len(requests[0].reply)] == requests[2].tokens[:-6]
    assert requests[2].cached_tokens == requests[2].media[0].start
    assert requests[0].logprobs != requests[2].logprobs
    check(*requests)


def test_choices_about_one_image_encode_it_once(seeing, check, encodings):
    scheduler = seeing()
    requests = [asking(scheduler, text(1, 9), picture(1), text(n, 5), count=40) for n in (2, 3, 4)]
    run(scheduler, *requests)
    assert len(encodings) == 1
    check(*requests)


def test_text_in_a_sequence_that_held_an_image_has_plain_positions(seeing, check):
    scheduler = seeing(slots=1)
    for seed in range(scheduler.engine.capabilities.sequences):
        run(scheduler, asking(scheduler, [seed], picture(1, 24, 40), [7], count=1))
    run(scheduler, plain := checked_request(text(50, 120), 4))
    check(plain)


def test_a_preempted_reply_about_an_image_goes_on_unchanged(seeing, check, monkeypatch):
    scheduler = seeing(cache_bytes=230_000, slots=2)
    room = scheduler.engine._context.cells
    preempted, preempt = [], scheduler._preempt
    monkeypatch.setattr(scheduler, "_preempt", lambda: preempted.append(1) or preempt())
    images = [picture(n, 64, 80) for n in (1, 2)]
    length = room // 2 - asking(scheduler, images[0]).prompt_length - 50
    requests = [asking(scheduler, text(n, length), images[n], [7], count=200) for n in (0, 1)]
    reports = run(scheduler, *requests)
    assert preempted and prefilled(reports) > sum(r.prompt_length for r in requests)
    check(*requests)


@pytest.mark.parametrize("seed", range(2))
def test_branching_conversations_in_a_small_cache_stay_exact(seeing, check, seed):
    random, scheduler = np.random.default_rng(seed), seeing(cache_bytes=260_000, batch_size=96)
    histories, requests = [[]], []
    for number in range(16):
        parts = histories[random.integers(len(histories))][: random.choice([1, 2, 4])]
        image = picture(random.integers(3), 40, random.choice([40, 104]))
        parts = [*parts, image, text(number, random.integers(1, 30))]
        histories.append(parts)
        request = asking(scheduler, *parts, count=random.integers(1, 60))
        if request.limit <= scheduler.engine.context:
            requests.append(request)
            scheduler.add(request)
        for _ in range(random.integers(12)):
            scheduler.step()
    finish(scheduler, *requests)
    assert sum(r.cached_tokens >= r.media[0].end for r in requests) > 1
    check(*requests)


@only("gemma4 causal", "qwen35")
@pytest.mark.parametrize("room", ["grown", "evicted"])
def test_the_cache_may_fill_between_an_images_batches(seeing, check, encodings, room):
    bound = {"cache_bytes": 230_000} if room == "evicted" else {}
    scheduler = seeing(batch_size=64, slots=2, **bound)
    context = scheduler.engine._context
    cells = context.cells
    run(scheduler, earlier := asking(scheduler, [1], picture(1), text(1, cells - 450), count=1))
    run(scheduler, request := asking(scheduler, text(2, 50), picture(2, 144, 144), [7]))
    assert earlier.prompt_length + request.media[0].end > cells
    assert earlier.prompt_length + request.media[0].start + 64 < cells
    assert (context.cells > cells, len(encodings)) == (room == "grown", 2)
    check(earlier, request)


@only("gemma4")
@pytest.mark.parametrize(("batch_size", "most"), [(48, 48), (512, 512), (4096, 1120)])
def test_gemmas_image_fits_one_batch_and_what_it_was_trained_on(seeing, batch_size, most):
    scheduler = seeing(batch_size=batch_size, slots=1)
    for side in (1, 600):
        run(scheduler, request := asking(scheduler, picture(1, side, side), [7], count=1))
        (span,) = request.media
        assert request.error is None and span.end - span.start <= most
    assert span.end - span.start > 0.7 * most


@only("gemma4")
def test_an_image_that_cannot_fit_one_batch_is_refused(seeing):
    with pytest.raises(InvalidRequest, match=r"^Could not process image.*--batch-size"):
        seeing(batch_size=128).engine.vision.tokenize(picture(1, 1, 2048))


@only("qwen35")
def test_an_encoder_that_fails_costs_only_its_request(seeing, check, monkeypatch):
    scheduler = seeing()
    with monkeypatch.context() as patch:
        patch.setattr(mtmd, "mtmd_encode_chunk", lambda *_: 1)
        failed, plain = asking(scheduler, [1], picture(1), [7]), checked_request(text(2, 9), 9)
        run(scheduler, failed, plain)
    run(scheduler, again := asking(scheduler, [1], picture(1), [7]))
    assert "encoder failed" in str(failed.error)
    check(plain, again)


@pytest.mark.parametrize("fault", ["another model's", "cut short", "no projector"])
def test_a_model_with_a_useless_projector_serves_text(llamacpp, cold, tmp_path, caplog, fault):
    data = {
        "another model's": random_projector("qwen3vl_merger", width=32).read_bytes(),
        "cut short": random_projector("qwen3vl_merger").read_bytes()[:-2000],
        "no projector": random_gguf("llama").read_bytes(),
    }
    (path := tmp_path / "mmproj.gguf").write_bytes(data[fault])
    run(scheduler := llamacpp("qwen35", projector=path), request := checked_request([1, 2], 3))
    assert scheduler.engine.vision is None
    assert f"images are off: llama.cpp cannot load {path}" in caplog.text
    cold("qwen35").check(request)


def test_the_projector_takes_memory_from_the_one_device_that_holds_it():
    assert MemoryBudget(100, (), (50,)).less(30) == MemoryBudget(70, (), (50,))
    assert MemoryBudget(100, (40, 40), (50,)).less(30) == MemoryBudget(100, (10, 40), (50,))

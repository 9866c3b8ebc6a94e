"""Images on tiny random models, held to mlx-vlm's forward pass with no cache."""

import gc
import json
import subprocess
import sys
from functools import cache
from itertools import pairwise

import mlx.core as mx
import numpy as np
import pytest

from runner.engines import load_engine
from runner.engines.interface import EngineSettings
from runner.errors import InvalidRequest
from runner.scheduler.scheduler import Scheduler
from tests.support import random_mlx
from tests.support.engines import RARE, RecordingScheduler, finish, run, text
from tests.support.models import ROOT
from tests.support.random_mlx_vision import (
    FAMILIES,
    VisionOracle,
    noise,
    request_with,
    write_model,
)

KINDS = ["idefics3", "qwen3_5", "gemma4_large"]
WIDE, TALL = noise(24, 56), noise(48, 16, seed=1)


class Rig:
    def __init__(self, folder, family, **settings):
        self.engine = load_engine("mlx", folder, EngineSettings(threads=1, **settings))
        self.scheduler = RecordingScheduler(self.engine)
        self.check = VisionOracle(folder, family).check

    def request(self, *parts, **options):
        return request_with(self.engine.vision, parts, **options)

    def ask(self, *parts, **options):
        """Run and check a request. Returns it, and how many spans were encoded for it."""
        self.scheduler.plans.clear()
        run(self.scheduler, request := self.request(*parts, **options))
        self.check(request)
        return request, sum(bool(plan.chunks[0].media) for plan in self.scheduler.plans)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda family: write_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def rig(folder_of, family):
    return Rig(folder_of(family), family)


def rewrite_weights(folder, change):
    path = str(folder / "model.safetensors")
    mx.eval(weights := mx.load(path))
    mx.save_safetensors(path, dict(filter(None, map(change, weights, weights.values()))))


@pytest.mark.parametrize("family", FAMILIES)
def test_images_and_text_decode_in_one_batch(rig):
    requests = [
        rig.request(text(1, 11), WIDE, text(2, 3), TALL, text(3, 5), count=24),
        rig.request(text(4, 9), count=24),
        rig.request(TALL, text(5, 2), count=24),
        rig.request(text(6, 2), WIDE, WIDE, count=24),
    ]
    run(rig.scheduler, *requests)
    assert (4, 1) in rig.scheduler.passes
    rig.check(*requests)


# The tiny Idefics3's tiles outweigh its weights, and the planner shares no pass for such a cache.
@pytest.mark.parametrize("family", ["qwen3_5", "gemma4_large"])
def test_prompts_with_images_share_a_pass_of_text(rig):
    requests = [rig.request(image, text(1, 12)) for image in (WIDE, TALL)]
    for request in requests:  # leave the images in the cache
        rig.ask(request.images[0], text(1, 2), count=1, checkpoints=[request.prompt_length - 12])
    run(rig.scheduler, *requests)
    assert any(sequences == 2 and tokens > 1 for sequences, tokens in rig.scheduler.passes)
    rig.check(*requests)


@pytest.mark.parametrize("family", KINDS)
def test_a_later_turn_encodes_only_what_is_new(rig):
    start = [text(1, 5), WIDE, text(2, 4)]
    first, tiles = rig.ask(*start)
    assert tiles == len(first.media)
    assert rig.ask(*start, first.reply, text(3, 6))[1] == 0
    third, encoded = rig.ask(*start, first.reply, text(3, 6), TALL, text(4, 3))
    assert encoded == len(third.media) - tiles


@pytest.mark.parametrize("family", KINDS)
def test_a_branch_keeps_the_positions_of_just_the_images_before_it(rig):
    before = text(1, 5)
    between = [before, WIDE, text(2, 4)]
    lengths = [len(before), rig.request(*between).prompt_length]
    rig.scheduler.add(running := rig.request(*between, TALL, count=60, checkpoints=lengths))
    while not running.reply:
        rig.scheduler.step()
    branches = [rig.request(*between, text(3, 9)), rig.request(before, text(4, 9))]
    run(rig.scheduler, *branches)
    finish(rig.scheduler, running)
    assert [branch.cached_tokens for branch in branches] == lengths[::-1]
    rig.check(running, *branches)


@pytest.mark.parametrize("family", KINDS)
def test_two_pictures_under_one_prompt_share_nothing(rig):
    (one, _), (other, encoded) = (rig.ask(text(1, 5), noise(24, 56, seed)) for seed in (1, 2))
    assert one.tokens[: one.prompt_length] == other.tokens[: other.prompt_length]
    assert encoded == len(other.media)
    assert one.logprobs[0].chosen != pytest.approx(other.logprobs[0].chosen, abs=1e-3)


@pytest.mark.parametrize("family", KINDS)
def test_a_full_cache_preempts_a_request_and_computes_its_image_again(rig, folder_of, family):
    prompts = [(text(n, 5), image, text(3, 4)) for n, image in enumerate([WIDE, TALL])]
    longest = max(rig.request(*prompt).prompt_length for prompt in prompts)
    size = rig.engine.capabilities
    # One sequence fits at any length, and two only if the newer has lost its image.
    room = 2 * size.sequence_bytes + size.token_bytes * (2 * longest + 70)
    tight = Rig(folder_of(family), family, cache_bytes=room, slots=2, speculate=False)
    requests = [tight.request(*prompt, count=longest + 80) for prompt in prompts]
    run(tight.scheduler, *requests)
    assert (2, 1) in tight.scheduler.passes
    encoded = [span for plan in tight.scheduler.plans if (span := plan.chunks[0].media)]
    assert len(encoded) > len(set(encoded))
    tight.check(*requests)


@pytest.mark.parametrize("family", KINDS)
def test_drafts_after_an_image_change_no_token(rig):
    prompt = text(1, 5), WIDE, text(2, 3)
    plain, _ = rig.ask(*prompt, count=60)

    class MostlyRight:
        def update(self, tokens):
            self.known = len(tokens)

        def chance(self, index):
            return 1

        def propose(self, count):
            places = range(self.known, self.known + count)
            return [plain.tokens[i] if i % 23 else (plain.tokens[i] + 1) % RARE for i in places]

    rig.engine.free(0)
    rig.scheduler.plans.clear()
    drafted = rig.request(*prompt, count=60, guided=True)
    run(Scheduler(rig.engine, MostlyRight, clock=iter(range(999)).__next__), drafted)
    drafts = [plan.chunks[0] for plan in rig.scheduler.plans if plan.chunks[0].outputs > 1]
    right = {chunk.tokens == plain.tokens[chunk.start :][: len(chunk.tokens)] for chunk in drafts}
    assert right == {True, False}
    assert drafted.reply == plain.reply
    rig.check(drafted)


@pytest.mark.parametrize("family", ["idefics3"])
def test_a_stream_goes_on_between_tiles(rig):
    rig.scheduler.add(stream := rig.request(text(1, 5), count=200))
    rig.scheduler.step()
    run(rig.scheduler, request := rig.request(noise(40, 40), count=1))
    steps = ["tile" if p.chunks[0].media else p.chunks[0].outputs for p in rig.scheduler.plans]
    tiles = [index for index, step in enumerate(steps) if step == "tile"]
    assert len(tiles) == len(request.media) == 5
    assert all(1 in steps[a:b] for a, b in pairwise(tiles))
    assert stream.error is None


@pytest.mark.parametrize("family", KINDS)
def test_any_shape_of_image_gets_as_many_tokens_as_embeddings(rig):
    sizes = np.random.default_rng(0).integers(1, 90, (8, 2)).tolist()
    for height, width in [(1, 1), (3, 3), (1, 150), (150, 3), *sizes]:
        for low_detail in (False, True):
            _, spans = rig.engine.vision.tokenize(noise(height, width, 0, low_detail))
            assert len(spans) == 1 or not low_detail
            for span in spans:
                assert len(rig.engine.vision.encode(span).vectors) == span.end - span.start


@pytest.mark.parametrize(
    ("family", "settings", "tokens"),
    [
        ("qwen3_5", {"patch_size": 16, "size": {"longest_edge": 4096**2}}, (4015, 234)),
        ("gemma4", {"patch_size": 16, "max_soft_tokens": 280}, (266, 63)),
    ],
)
def test_a_photo_takes_few_tokens_in_low_detail(tmp_path, family, settings, tokens):
    (write_model(tmp_path, family) / "preprocessor_config.json").unlink()
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    vision = load_engine("mlx", tmp_path, EngineSettings()).vision
    photo = WIDE._replace(pixels=np.broadcast_to(np.uint8(0), (3024, 4032, 3)))
    counts = [len(vision.tokenize(photo._replace(low_detail=low))[0]) - 2 for low in (False, True)]
    assert tuple(counts) == tokens


@pytest.mark.parametrize("family", ["qwen3_5"])
def test_an_image_that_the_model_cannot_take_is_the_clients_fault(rig):
    with pytest.raises(InvalidRequest, match=r"Could not process image.* 900 by 2 .*aspect ratio"):
        rig.engine.vision.tokenize(noise(2, 900))


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("fault", ["raises", "NaN"])
def test_a_failed_encode_ruins_only_its_own_sequence(rig, monkeypatch, fault):
    encode = rig.engine.vision.encode

    def faulty(span):
        embeddings = encode(span)
        if span.data.image is not TALL:
            return embeddings
        if fault == "raises":
            raise MemoryError("raises")
        return embeddings._replace(vectors=embeddings.vectors * mx.nan)

    monkeypatch.setattr(rig.engine.vision, "encode", faulty)
    good = [rig.request(text(1, 9), count=20), rig.request(text(2, 5), WIDE)]
    run(rig.scheduler, good[0], bad := rig.request(text(2, 5), TALL), good[1])
    assert fault in str(bad.error)
    rig.check(*good)
    monkeypatch.undo()
    rig.ask(text(2, 5), TALL)


@pytest.mark.parametrize("family", KINDS)
def test_a_quantized_model_sees(tmp_path, family):
    Rig(write_model(tmp_path, family, bits=8), family).ask(text(1, 5), WIDE, text(2, 3))


@pytest.mark.parametrize("family", KINDS)
def test_an_image_leaves_the_cache_in_half_precision(tmp_path, monkeypatch, family):
    for module in ("model", "vision"):
        monkeypatch.setattr(f"runner.engines.mlx.{module}.on_cpu", lambda: False)
    rig = Rig(write_model(tmp_path, family, dtype=mx.bfloat16), family)
    run(rig.scheduler, request := rig.request(WIDE, text(1, 3)))
    [state] = rig.engine._caches.states.values()
    assert request.error is None
    assert {c.keys.dtype for c in state.layers if hasattr(c, "keys")} == {mx.bfloat16}


@pytest.mark.parametrize("family", KINDS)
def test_weights_in_transformers_layout_give_the_same(tmp_path, folder_of, family):
    renamed = {
        "idefics3": {"language_model.": "text_model."},
        "qwen3_5": {"language_model.model.": "language_model.", "vision_tower.": "visual."},
        "gemma4_large": {"language_model.model.": "language_model."},
    }[family]

    def published(name, weight):
        if any(part in name for part in ("conv1d", "embed.proj.weight", "patch_embedding.weight")):
            weight = mx.moveaxis(weight, -1, 1)
        if family == "qwen3_5" and name.endswith("norm.weight") and "language_model" in name:
            weight -= "linear_attn" not in name
        for old, new in renamed.items():
            name = name.replace(old, new)
        return "lm_head.weight" if "lm_head" in name else f"model.{name}", weight

    rewrite_weights(write_model(tmp_path, family), published)
    rig = Rig(tmp_path, family)
    rig.check = VisionOracle(folder_of(family), family).check
    rig.ask(text(1, 5), WIDE, text(2, 3))


@pytest.mark.parametrize("family", KINDS)
def test_each_weight_is_held_once_and_freed_on_closing(folder_of, family):
    stored = sum(w.nbytes for w in mx.load(str(folder_of(family) / "model.safetensors")).values())
    gc.collect()
    before = mx.get_active_memory()
    engine = load_engine("mlx", folder_of(family), EngineSettings())
    text_bytes = engine.capabilities.weight_bytes
    assert text_bytes + engine.vision.weight_bytes == stored
    assert mx.get_active_memory() - before < stored + text_bytes / 2
    engine.close()
    gc.collect()
    assert mx.get_active_memory() - before < stored / 10


def configure(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def without(part):
    return lambda folder: rewrite_weights(folder, lambda *pair: part not in pair[0] and pair)


DAMAGE = {
    "no processor": (lambda f: (f / "preprocessor_config.json").unlink(), "preprocessor_config"),
    "half a processor": (lambda f: (f / "preprocessor_config.json").write_text("{"), "JSON"),
    "no encoder": (without("vision_tower"), "no weights"),
    "half an encoder": (without("merger"), "Missing"),
    "another encoder": (lambda f: configure(f, vision_config={"model_type": "novel"}), "novel"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_model_that_cannot_see_still_serves_text(tmp_path, caplog, kind):
    damage, words = DAMAGE[kind]
    damage(write_model(tmp_path, "qwen3_5"))
    engine = load_engine("mlx", tmp_path, EngineSettings())
    run(RecordingScheduler(engine), request := request_with(None, [text(1, 9)]))
    assert engine.vision is None
    assert "reads only text" in caplog.messages[-1] and words in caplog.messages[-1]
    random_mlx.Oracle(tmp_path).check(request)


def test_a_text_model_does_not_import_mlx_vlm(tmp_path):
    script = (
        "import pathlib, sys; from runner.engines import interface, load_engine;"
        "engine = load_engine('mlx', pathlib.Path(sys.argv[1]), interface.EngineSettings());"
        "print(engine.vision, 'mlx_vlm' in sys.modules)"
    )
    command = [sys.executable, "-c", script, random_mlx.write_model(tmp_path, "qwen3_5")]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == "None False\n"

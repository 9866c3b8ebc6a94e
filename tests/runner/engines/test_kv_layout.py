"""Exporting and importing sequences, within each engine and between the two."""

import os
import re
from contextlib import ExitStack, closing
from unittest.mock import patch

import mlx.core as mx
import numpy as np
import pytest

from runner.engines import kv_layout, load_engine
from runner.engines.interface import CacheFull, Chunk, EngineSettings, LayoutError, StepPlan
from runner.engines.kv_layout import BFLOAT16, FLOAT16, FLOAT32, Spec
from runner.engines.llamacpp import state_blob
from runner.engines.llamacpp.context import Context
from runner.engines.mlx import model as mlx_model
from tests.support import random_gguf, random_mlx, random_mlx_vision, random_pairs
from tests.support.engines import ROUNDING, checked_request, run, text
from tests.support.models import ENGINES
from tests.support.processes import Process
from tests.support.random_pairs import random_pair
from tests.support.sequences import Sequence, decode, mean_kl, sampled_logprobs

PROMPT, REPLY = text(1, 150), text(2, 12)
# One model for each kind of cache.
KINDS = [
    *(
        f"llamacpp {name}"
        for name in ("llama", "gpt-oss", "gemma4", "mamba", "qwen35", "deepseek2")
    ),
    *(f"mlx {name}" for name in random_mlx.ARCHITECTURES if name != "smollm3"),
]
WINDOWED = ["llamacpp gpt-oss", "mlx gpt_oss"]
PAIRS = [f"{engine} pair {name}" for engine in ENGINES for name in ("smollm3", "qwen3", "gpt-oss")]
DIRECTIONS = [ENGINES, ENGINES[::-1]]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture
def load(folders):
    """`load("ENGINE [pair] ARCHITECTURE", **settings)` gives an engine that ends with the test."""

    def path_of(engine, architecture):
        if engine == "llamacpp":
            return random_gguf.random_gguf(architecture)
        path = folders / architecture
        return path if path.exists() else random_mlx.write_model(path, architecture)

    with ExitStack() as stack:

        def load(model, path=None, **settings):
            engine, *pair, architecture = model.split()
            path = path or (random_pair if pair else path_of)(engine, architecture)
            settings = EngineSettings(**{"threads": 1, "slots": 4} | settings)
            return stack.enter_context(closing(load_engine(engine, path, settings)))

        yield load


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual.argmax(axis=1), expected.argmax(axis=1))
    np.testing.assert_allclose(actual, expected, atol=ROUNDING, rtol=0)


def assert_identical(actual, expected):
    np.testing.assert_equal(actual.blocks, expected.blocks)
    np.testing.assert_equal(actual.checkpoint, expected.checkpoint)


@pytest.mark.parametrize("model", KINDS + PAIRS)
def test_a_restored_sequence_goes_on_as_a_cold_one(load, model):
    cold, engine = Sequence(load(model)).read(PROMPT), load(model)
    saved = cold.save(block=64)
    expected = cold.greedy(7, 12)
    whole = Sequence(engine, 1).restore(saved)
    assert_identical(whole.save(block=64), saved)
    assert_same(whole.greedy(7, 12), expected)
    pieces = Sequence(engine, engine.capabilities.sequences - 1)
    assert_same(pieces.restore(saved.sliced([0, 1, 50, 149, 150])).greedy(7, 12), expected)


@pytest.mark.parametrize("model", KINDS)
def test_blocks_are_appended_to_a_shared_prefix_which_stays_as_it_was(load, model):
    cold, engine = Sequence(load(model)).read(PROMPT), load(model)
    saved, other = cold.save(), Sequence(engine).read(PROMPT[:40])
    checkpoint = None if engine.capabilities.trims_anywhere else engine.checkpoint(0)
    before = other.read(text(3, 60)).save()
    branch = other.fork(1, 40, checkpoint).restore(saved.sliced([40, 128, 150]))
    assert_same(branch.follow(REPLY), cold.follow(REPLY))
    assert_identical(other.save(), before)


@pytest.mark.parametrize("model", KINDS)
def test_a_restored_sequence_can_prefill_batch_and_be_forked(load, model):
    cold, engine = Sequence(load(model)).read(PROMPT), load(model)
    saved = cold.save()
    first = Sequence(engine).restore(saved)
    fork, second = first.fork(1, 150), Sequence(engine, 2).restore(saved)
    short = Sequence(engine, 3).read(text(3, 3))
    rows = np.array([decode([short, first, fork], [token] * 3) for token in REPLY])
    expected = cold.follow(REPLY)
    assert_same(rows[:, 1], expected)
    assert_same(rows[:, 2], expected)
    assert_same(second.read(REPLY[:9]).follow(REPLY[9:]), expected[9:])


@pytest.mark.parametrize("model", KINDS)
def test_sequences_are_exported_while_they_decode_in_one_batch(load, model):
    engine, other = load(model), load(model)
    gone, *running = (Sequence(engine, n).read(text(n, size)) for n, size in enumerate([50, 70, 5]))
    for token in REPLY:
        decode([gone, *running], [token] * 3)
    engine.free(gone.id)  # on llama.cpp, later tokens now take earlier cells
    for token in REPLY:
        decode(running, [token] * 2)
    copies = [Sequence(other, s.id).restore(s.save(block=32)) for s in running]
    for token in REPLY[:3]:
        assert_same(np.array(decode(copies, [token] * 2)), np.array(decode(running, [token] * 2)))


@pytest.mark.parametrize("model", WINDOWED)
def test_a_window_is_restored_at_every_length_around_its_size(load, model):
    engine = load(model)
    window = random_mlx.WINDOW if "mlx" in model else random_gguf.WINDOW
    for length in (1, window - 2, window - 1, window, window + 1, 2 * window):
        cold = Sequence(engine).read(PROMPT[:length])
        saved = cold.save()
        assert len(saved.checkpoint["window.0.keys"]) == min(length, window - 1)
        assert_same(Sequence(engine, 1).restore(saved).follow(REPLY[:4]), cold.follow(REPLY[:4]))
        engine.free(0), engine.free(1)


@pytest.mark.parametrize("model", [*WINDOWED, "llamacpp qwen35", "mlx qwen3_5"])
def test_an_old_checkpoint_is_exported_after_its_sequence_has_gone_on(load, model):
    engine = load(model)
    cold = Sequence(engine).read(PROMPT)
    checkpoint, saved = engine.checkpoint(0), cold.save()
    cold.read(text(3, 1800 if "llamacpp" in model else 60))  # its window's cells are recycled
    np.testing.assert_equal(engine.export_checkpoint(checkpoint, 150), saved.checkpoint)
    np.testing.assert_equal(engine.export_tokens(0, 128, 150), saved.blocks[128, 150])


@pytest.mark.parametrize("architecture", random_pairs.ARCHITECTURES)
def test_sequences_cross_between_engines(load, architecture):
    colds = [Sequence(load(f"{e} pair {architecture}")).read(text(1, 300)) for e in ENGINES]
    saves = [cold.save() for cold in colds]
    for cold, saved in zip(colds, saves[::-1], strict=True):
        restored = Sequence(cold.engine, 1).restore(saved)
        assert mean_kl(cold.follow(REPLY), restored.follow(REPLY)) < 1e-4
    # Keys agree one by one, so RoPE's order and YaRN's frequencies and scale do too.
    for part in (lambda saved: saved.blocks[256, 300], lambda saved: saved.checkpoint or {}):
        ours, theirs = map(part, saves)
        assert ours.keys() == theirs.keys()
        for name, tensor in ours.items():
            assert tensor.shape[1:] == (2, 16)
            assert (tensor.dtype, theirs[name].dtype) == (FLOAT16, FLOAT32)
            np.testing.assert_allclose(tensor, theirs[name], atol=0.05)


@pytest.mark.parametrize("difference", [{"seed": 1}, {"rope_base": 500}])
@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
def test_another_model_of_the_same_shapes_shows_only_in_the_logprobs(
    load, source, target, difference
):
    other = load(f"{source} other", random_pair(source, **difference))
    cold = Sequence(load(f"{target} pair llama")).read(PROMPT)
    restored = Sequence(cold.engine, 1).restore(Sequence(other).read(PROMPT).save())
    assert mean_kl(cold.follow(REPLY), restored.follow(REPLY)) > 0.05


@pytest.mark.parametrize(
    "models",
    [
        ("llamacpp mamba", "mlx mamba"),
        ("llamacpp qwen35", "mlx qwen3_5"),
        ("llamacpp gemma4", "mlx gemma4_text"),
        ("llamacpp deepseek2", "mlx glm4_moe_lite"),
    ],
)
def test_unusual_caches_are_refused_by_the_other_engine_by_name(load, models):
    engines = [load(model) for model in models]
    for source, target in (engines, engines[::-1]):
        with pytest.raises(LayoutError, match=r"is missing|has no tensor"):
            Sequence(target, 1).restore(Sequence(source).read(PROMPT[:20]).save())


def damaged(tensors):
    name = max(tensors, key=lambda name: (tensors[name].dtype.kind == "f", name))
    tensor = tensors[name]
    yield {key: value for key, value in tensors.items() if key != name}
    yield tensors | {"full.99.keys": tensor}
    wrong = [tensor[1:], tensor[..., 1:], tensor[None], np.concatenate([tensor, tensor])]
    wrong += [tensor.astype(kind) for kind in (np.float64, np.int16, np.int32, ">f4")]
    for value in (np.nan, -np.inf):
        wrong.append(tensor.copy())
        wrong[-1].flat[-1] = value
    yield from (tensors | {name: array} for array in wrong)


@pytest.mark.parametrize("model", [*WINDOWED, "llamacpp qwen35", "mlx qwen3_5"])
def test_wrong_names_shapes_types_and_numbers_change_nothing(load, model):
    cold, engine = Sequence(load(model)).read(PROMPT), load(model)
    saved, restored = cold.save(), Sequence(engine)
    engine.import_tokens(0, 0, 128, saved.blocks[0, 128])
    for tensors in damaged(saved.blocks[128, 150]):
        with pytest.raises(LayoutError):
            engine.import_tokens(0, 128, 150, tensors)
    restored.restore(saved.sliced([128, 150]))
    for tensors in damaged(saved.checkpoint):
        with pytest.raises(LayoutError):
            engine.import_checkpoint(0, 150, tensors)
    assert_same(restored.follow(REPLY), cold.follow(REPLY))


@pytest.mark.parametrize("model", WINDOWED)
def test_what_a_sequence_does_not_hold_is_not_exported(load, model):
    engine = Sequence(load(model)).read(PROMPT).engine
    with pytest.raises(LayoutError, match="lacks some of the tokens"):
        engine.export_tokens(0, 128, 151)
    with pytest.raises(LayoutError, match="lacks the window"):
        engine.export_checkpoint(engine.checkpoint(0), 149)


@pytest.mark.parametrize(("engine", "room"), [("llamacpp", 140_000), ("mlx", 450_000)])
def test_a_block_that_does_not_fit_is_imported_once_room_is_made(load, engine, room):
    tight = load(f"{engine} pair llama", cache_bytes=room)
    cold = Sequence(load(f"{engine} pair llama")).read(text(1, 400))
    saved, restored = cold.save(), Sequence(tight)
    Sequence(tight, 1).read(text(2, 200))
    with pytest.raises(CacheFull):
        for cut, tensors in saved.blocks.items():
            tight.import_tokens(0, *cut, tensors)
    assert cut[0] > 0
    tight.free(1)
    restored.restore(saved.sliced([cut[0], 400]))
    assert_same(restored.follow(REPLY), cold.follow(REPLY))


@pytest.mark.parametrize("model", KINDS)
def test_a_half_imported_sequence_can_be_freed_and_its_id_used_again(load, model):
    cold, engine = Sequence(load(model)).read(PROMPT), load(model)
    engine.import_tokens(0, 0, 128, Sequence(engine, 1).read(text(3, 128)).save().blocks[0, 128])
    engine.free(0)
    assert_same(Sequence(engine).read(PROMPT).follow(REPLY[:2]), cold.follow(REPLY[:2]))


@pytest.mark.parametrize("architecture", ["llama", "gpt-oss", "qwen35"])
def test_llamacpps_pool_grows_in_the_middle_of_an_import(load, architecture):
    cold = Sequence(load(f"llamacpp {architecture}")).read(text(1, 1200))
    engine = load(f"llamacpp {architecture}")
    saved, cells = cold.save(), engine._context.cells
    copies = [Sequence(engine, id).restore(saved) for id in range(2)]
    assert engine._context.cells > cells
    expected = cold.follow(REPLY)
    for copy in copies:
        assert_same(copy.follow(REPLY), expected)


@pytest.mark.parametrize("architecture", ["llama", "gpt-oss", "qwen35"])
def test_llamacpp_copies_only_the_block_that_is_asked_for(load, architecture):
    engine = Sequence(load(f"llamacpp {architecture}")).read(text(1, 1500)).engine
    sizes, save = [], engine._context.save
    engine._context.save = lambda *a, **k: sizes.append(len(blob := save(*a, **k))) or blob
    size = sum(tensor.nbytes for tensor in engine.export_tokens(0, 640, 768).values())
    # A window's cells in the range come too, and the recurrent state does not.
    assert size / 2 < sum(sizes) < (1.5 * size if architecture == "gpt-oss" else size + 128 * 16)


def test_mlx_copies_only_the_block_that_is_asked_for(load):
    engine = load("mlx pair llama")
    running = [Sequence(engine, n).read(text(n, size)) for n, size in enumerate([1500, 900])]
    decode(running, [1, 2])

    def allocated(action):
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        action()
        mx.synchronize()
        return mx.get_peak_memory() - before

    saved = running[1].save()
    size = sum(tensor.nbytes for tensor in saved.blocks[0, 128].values())
    assert allocated(lambda: engine.export_tokens(1, 640, 768)) <= 2 * size
    for cut, tensors in saved.blocks.items():
        assert allocated(lambda c=cut, t=tensors: engine.import_tokens(2, *c, t)) <= 2 * size
    assert engine._caches.row_of(1)[1] == 1, "the batch was split"


def test_mlx_exports_beside_a_lookahead_step(load):
    engine, other = load("mlx pair llama"), load("mlx pair llama")
    running = [Sequence(engine, n).read(PROMPT[:size]) for n, size in enumerate([150, 20])]
    tokens = [int(row.argmax()) for row in decode(running, [7, 7])]
    engine.execute(StepPlan([Chunk(s.id, s.length, [0], 1) for s in running], lookahead=True))
    copies = [Sequence(other, s.id).restore(s.save()) for s in running]
    assert_same(np.array(sampled_logprobs(engine, 2)), np.array(decode(copies, tokens)))


@pytest.mark.parametrize(("dtype", "exported"), [(mx.bfloat16, BFLOAT16), (mx.float16, FLOAT16)])
def test_mlx_in_half_precision_is_exact_and_crosses(load, monkeypatch, dtype, exported):
    """As on a Mac."""
    suit_cpu = mlx_model._suit_cpu
    monkeypatch.setattr(mlx_model, "_suit_cpu", lambda net: suit_cpu(net) or net.set_dtype(dtype))
    for model in ("mlx pair qwen3", "mlx gemma4_text", "mlx qwen3_5"):
        cold = Sequence(load(model)).read(PROMPT[:20])
        saved = cold.save()
        assert {tensor.dtype for tensor in saved.blocks[0, 20].values()} == {exported}
        restored = Sequence(cold.engine, 1).restore(saved)
        assert_identical(restored.save(), saved)
        np.testing.assert_array_equal(restored.follow(REPLY[:2]), cold.follow(REPLY[:2]))
    colds = [Sequence(load(f"{engine} pair qwen3")).read(PROMPT[:40]) for engine in ENGINES]
    for cold, saved in zip(colds, [cold.save() for cold in colds[::-1]], strict=True):
        restored = Sequence(cold.engine, 1).restore(saved)
        assert mean_kl(cold.follow(REPLY), restored.follow(REPLY)) < 0.01


def test_floats_are_converted_as_mlx_rounds_them():
    def converted(tensor, dtype):
        return kv_layout.conform({"t": tensor}, {"t": Spec(tensor.shape, dtype)})["t"]

    values = np.random.default_rng(0).standard_normal(10_000).astype(FLOAT32)
    values[:3] = 1 + 2**-8, 1 + 3 * 2**-8, -0.0  # two ties
    rounded = mx.array(values).astype(mx.bfloat16)
    np.testing.assert_array_equal(bits := converted(values, BFLOAT16), rounded.view(mx.uint16))
    np.testing.assert_array_equal(converted(bits, FLOAT32), rounded.astype(mx.float32))
    np.testing.assert_array_equal(converted(bits, FLOAT16), rounded.astype(mx.float16))
    for tensor, dtype in [
        (np.array([7e4], FLOAT32), FLOAT16),
        (np.array([0x7FC0], BFLOAT16), BFLOAT16),
        (np.array([0xFFFF_FFFF], np.uint32).view(FLOAT32), BFLOAT16),
    ]:
        with pytest.raises(LayoutError, match="NaN, or too large"):
            converted(tensor, dtype)


@pytest.mark.parametrize("architecture", ["llama", "gpt-oss"])
def test_llamacpp_without_flash_attention_has_the_same_layout(load, architecture):
    engines = [load(f"llamacpp {architecture}", flash_attention=flash) for flash in (True, False)]
    colds = [Sequence(engine).read(PROMPT) for engine in engines]
    assert colds[1].engine._exporter._format.full.values[0].transposed
    for cold, saved in zip(colds, [cold.save() for cold in colds[::-1]], strict=True):
        assert_same(Sequence(cold.engine, 1).restore(saved).follow(REPLY), cold.follow(REPLY))


@pytest.mark.parametrize("change", ["header", "types", "section", "round trip"])
def test_llamacpp_serves_without_exports_if_its_state_changes_format(
    llamacpp, cold, monkeypatch, caplog, change
):
    save, write = Context.save, state_blob.Matrix.write

    def with_another_section(self, sequence, whole=False):
        return np.append(save(self, sequence, whole), np.ones(8 * whole, np.uint8))

    monkeypatch.setattr(
        *{
            "header": (state_blob, "_HEADER", b"next"),
            "types": (state_blob, "_TYPES", {}),
            "section": (Context, "save", with_another_section),
            "round trip": (state_blob.Matrix, "write", lambda m, rows, n: write(m, -rows, n)),
        }[change]
    )
    run(scheduler := llamacpp("gpt-oss"), request := checked_request(PROMPT, 4))
    assert not scheduler.engine.capabilities.exports
    assert "cached only on the device" in caplog.text
    cold("gpt-oss").check(request)


def test_llamacpps_spare_sequence_costs_no_slot(load):
    most, fewer = (load("llamacpp llama", slots=slots).capabilities for slots in (256, 255))
    assert (most.sequences, most.exports) == (256, False)
    assert (fewer.sequences, fewer.exports) == (255, True)


def test_chunked_attention_is_restored_early_in_a_chunk(load):
    engine = load(
        "llamacpp llama4", random_gguf.random_gguf("llama4", 32, 4), context=8300, slots=1
    )
    cold = Sequence(engine).read(text(1, 8192 + 20))
    saved, expected = cold.save(block=4096), cold.follow(REPLY[:3])
    engine.free(0)
    assert_same(Sequence(engine, 1).restore(saved).follow(REPLY[:3]), expected)


def test_a_model_split_over_llamacpps_shards_exchanges_sequences_with_a_whole_one(load):
    with Process("runner", "shard", "--port", 0, "--threads", 1) as shard, patch.dict(os.environ):
        shard.wait_for_output("On the head")
        settings = EngineSettings(threads=1, shards=(re.search(r"on (\S+),", shard.output)[1],))
        for architecture in ("gpt-oss", "qwen35"):
            path = random_gguf.random_gguf(architecture)
            with closing(load_engine("llamacpp", path, settings)) as split:
                assert "shard" in split.device
                colds = [
                    Sequence(e).read(PROMPT) for e in (split, load(f"llamacpp {architecture}"))
                ]
                for cold, saved in zip(colds, [cold.save() for cold in colds[::-1]], strict=True):
                    restored = Sequence(cold.engine, 1).restore(saved)
                    assert_same(restored.follow(REPLY), cold.follow(REPLY))


def test_longrope_refuses_the_keys_of_a_pool_of_another_size(load):
    short, long = (load("llamacpp phi3", context=size, slots=1) for size in (256, 4096))
    cold = Sequence(short).read(PROMPT)
    saved = cold.save()
    with pytest.raises(LayoutError):
        Sequence(long).restore(saved)
    assert_same(Sequence(short, 1).restore(saved).follow(REPLY), cold.follow(REPLY))


@pytest.fixture
def seeing(load, folders):
    def seeing(model):
        engine, family, *projector = model.split()
        if engine == "llamacpp":
            return load(f"{engine} {family}", projector=random_gguf.random_projector(*projector))
        if not (path := folders / f"{family}-vision").exists():
            random_mlx_vision.write_model(path, family)
        return load(model, path)

    return seeing


def about_images(engine, ending):
    images = [random_mlx_vision.noise(*size) for size in ((40, 72), (64, 32))]
    parts = [text(1, 11), images[0], text(2, 5), images[1], text(3, 9)]
    request = random_mlx_vision.request_with(engine.vision, parts)
    length = request.media[-1].end if ending == "image" else request.prompt_length
    return Sequence(engine).read(request.tokens[:length], request.media), request.media


@pytest.mark.parametrize("ending", ["image", "text"])
@pytest.mark.parametrize(
    "model",
    [
        "llamacpp qwen35 qwen3vl_merger",
        "llamacpp gemma4 gemma4v",
        *(f"mlx {family}" for family in ("idefics3", "qwen3_5", "gemma4_large")),
    ],
)
def test_images_are_restored_from_blocks_that_cut_them(seeing, model, ending):
    (cold, media), engine = about_images(seeing(model), ending), seeing(model)
    saved = cold.save(block=7)
    restored = Sequence(engine).restore(saved)
    assert_identical(restored.save(block=7), saved)
    pieces = saved.sliced([0, media[0].start + 1, media[0].end, saved.length - 1, saved.length])
    expected = cold.follow(REPLY)
    assert_same(restored.follow(REPLY), expected)
    assert_same(Sequence(engine, 1).restore(pieces).follow(REPLY), expected)


def test_impossible_positions_never_reach_llamacpp(seeing):
    cold, media = about_images(seeing("llamacpp qwen35 qwen3vl_merger"), "text")
    saved, last = cold.save(block=4096), media[0].end - 1
    [(cut, tensors)] = saved.blocks.items()
    # A position, a token, an image's tokens and its positions.
    for row, column, value in [
        (0, 0, -1),
        (-1, 0, 4000),
        (3, 3, 999),
        (last, 4, 999),
        (last, 5, 0),
    ]:
        positions = tensors["llamacpp.positions"].copy()
        positions[row, column] = value
        with pytest.raises(LayoutError, match="impossible"):
            cold.engine.import_tokens(1, *cut, tensors | {"llamacpp.positions": positions})
    assert_same(Sequence(cold.engine, 1).restore(saved).follow(REPLY), cold.follow(REPLY))

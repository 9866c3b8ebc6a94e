"""The RAM and disk tiers, on blocks whose tensors tell which tokens they were made from."""

import errno
import os
import shutil
import stat
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.cli.cache import cache
from runner.engines.interface import LayoutError, MediaSpan
from runner.scheduler.prefix_cache import common_length
from runner.scheduler.tiers import blocks
from runner.scheduler.tiers.blocks import Block, block_ranges, decode, encode
from runner.scheduler.tiers.disk import DiskTier, cache_files
from runner.scheduler.tiers.store import CacheStore

WIDTH = 64
BLOCK_BYTES = 128 * WIDTH * 8


def key(tokens, salt="", media=()):
    return SimpleNamespace(tokens=list(tokens), cache_salt=salt, media=media)


def state_of(tokens):
    """As in a model, each token's state depends on all tokens before it."""
    return np.repeat(np.cumsum(np.array(tokens, np.int64) + 1)[:, None], WIDTH, axis=1)


def save(store, text, checkpoints=()):
    prefix, state = store.match(text, 0), state_of(text.tokens)
    ranges = block_ranges(len(text.tokens)) + [(at, at) for at in checkpoints]
    for start, end in store.missing(prefix, ranges):
        rows = state[start:end] if start < end else state[end - 1]
        store.put(prefix, Block(start, end, {"state": rows}))
    store.flush()


def restored(store, text):
    """How many tokens can be read back, after checking each."""
    length, state = 0, state_of(text.tokens)
    for block in store.read(store.match(text, len(text.tokens)), 0):
        expected = state[length : block.end] if block.start < block.end else state[length - 1]
        np.testing.assert_array_equal(block.tensors["state"], expected)
        length = block.end
    return length


@pytest.fixture
def root(tmp_path):
    return tmp_path / "home" / "kv-cache"


@pytest.fixture
def start(root):
    """Each call is a worker's start."""

    def open_store(ram=0, disk=1 << 30, model="one", trims_anywhere=True):
        return CacheStore(ram, DiskTier(root, model, disk) if disk else None, trims_anywhere)

    return open_store


def tiers(store, text):
    return [tier for _, tier in store.read_with_tiers(store.match(text, len(text.tokens)), 0)]


def test_a_text_outlasts_a_restart_in_files_that_only_their_owner_reads(start, root):
    save(store := start(ram=1 << 30), text := key(range(300)))
    assert tiers(store, text) == ["ram"] * 3
    assert (restored(start(), text), tiers(start(), text)) == (300, ["disk"] * 3)
    paths = [root.parent, root, *root.rglob("*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o700, 0o600}


def test_a_growing_conversation_is_stored_once(start, root):
    store = start()
    for length in range(100, 1001, 50):
        save(store, key(range(length)))
    assert len(cache_files(root)) == len(block_ranges(1000))
    assert restored(store, key(range(1100))) == 1000


def test_salts_models_and_images_share_nothing(start):
    picture, other = MediaSpan(200, 280, b"one"), MediaSpan(200, 280, b"other")
    save(store := start(), key(range(400), "a", [picture]))
    assert restored(store, key(range(400), "a", [picture])) == 400
    assert restored(store, key(range(400), "b", [picture])) == 0
    assert restored(start(model="two"), key(range(400), "a", [picture])) == 0
    assert restored(store, key(range(400), "a", [other])) == 200
    assert restored(store, key(range(400), "a")) == 200
    assert store.match(key(range(400), "a", [picture]), 270).length == 200


def test_without_trimming_a_prefix_ends_at_a_checkpoint(start):
    save(start(), key(range(500)), checkpoints=[128, 300, 500])
    store = start(trims_anywhere=False)
    reached = [restored(store, key([*range(n), 0])) for n in (127, 128, 299, 300, 499, 500)]
    assert reached == [0, 128, 128, 300, 300, 500]


@pytest.mark.parametrize("tier", ["ram", "disk"])
def test_a_full_tier_drops_the_tail_of_the_text_used_longest_ago(start, tier):
    store = start(**{"ram": 0, "disk": 0} | {tier: int(10.9 * BLOCK_BYTES)})
    first, second, third = (key(range(n, n + 512)) for n in (1, 2, 3))
    save(store, first)
    save(store, second)
    assert restored(store, first) == 512
    save(store, third)
    assert [restored(store, text) for text in (first, second, third)] == [512, 256, 512]
    save(store, huge := key(range(4, 4000)))
    assert restored(store, huge) == 1280


def test_models_share_the_bound_and_a_smaller_one_holds_at_once(start, root):
    bound = 20 * BLOCK_BYTES
    for model in ("one", "two", "three"):
        save(start(disk=bound, model=model), key(range(1500)))
        assert sum(file.size for file in cache_files(root)) <= bound
    assert 0 < restored(start(disk=bound // 4, model="three"), key(range(1500))) <= 5 * 128
    assert sum(file.size for file in cache_files(root)) <= bound // 4


def flip(path, _):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "cut": lambda path, _: os.truncate(path, path.stat().st_size - 1),
    "emptied": lambda path, _: path.write_bytes(b""),
    "one bit": flip,
    "zeroed": lambda path, _: path.write_bytes(bytes(path.stat().st_size)),
    "another block": lambda path, other: shutil.copy(other, path),
    "other tensors": lambda path, _: safetensors.numpy.save_file({"a": np.zeros(3)}, path),
    "removed": lambda path, _: path.unlink(),
    "a folder": lambda path, _: path.unlink() or path.mkdir(),
}


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_ends_the_prefix_and_is_written_again(start, root, damage, restart):
    save(store := start(), text := key(range(512)))
    *_, third, _, first = cache_files(root)
    DAMAGE[damage](third.path, first.path)
    store = start() if restart else store
    assert restored(store, text) == 256
    save(store, text)
    assert restored(start(), text) == (256 if damage == "a folder" else 512)


def test_files_of_another_model_or_version_are_not_used(start, root, monkeypatch):
    save(start(), text := key(range(256)))
    shutil.copytree(root / "one", root / "two")
    assert restored(start(model="two"), text) == 0
    monkeypatch.setattr(blocks, "VERSION", blocks.VERSION + 1)
    assert restored(start(), text) == 0


def test_a_folder_that_is_removed_in_use_fills_again(start, root):
    save(store := start(), text := key(range(512)))
    shutil.rmtree(root)
    assert restored(store, text) == 0
    save(store, text)
    assert restored(start(), text) == 512


def test_a_full_disk_warns_once_and_leaves_the_ram_tier(start, root, monkeypatch, caplog):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "utime", full)
    save(store := start(ram=1 << 30), text := key(range(512)))
    assert (restored(store, text), list((root / "one").iterdir())) == (512, [])
    assert caplog.text.count("--cache-disk 0") == 1


def test_a_folder_that_cannot_be_used_leaves_the_ram_tier(start, root, caplog):
    root.parent.mkdir()
    root.write_text("not a folder")
    save(store := start(ram=1 << 30), text := key(range(512)))
    assert restored(store, text) == 512
    assert "cannot save prompts" in caplog.text
    result = CliRunner().invoke(cache, ["clear", "--home", str(root.parent)])
    assert (result.exit_code, "check --home" in result.output) == (1, True)


def test_the_last_gigabyte_of_a_disk_is_left_free(start, root, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 30))
    save(start(), key(range(512)))
    assert cache_files(root) == []


@pytest.mark.parametrize(
    "block",
    [
        Block(1, 5, {}),
        Block(0, 129, {}),
        Block(0, 0, {}),
        Block(-128, -1, {}),
        Block(0, 5, {"state": np.zeros(4)}),
    ],
)
def test_a_block_that_contradicts_itself_is_refused(block):
    with pytest.raises(LayoutError):
        decode(encode(block))


@given(st.binary(max_size=200), st.integers(0, 200))
def test_other_bytes_are_refused(noise, cut):
    with pytest.raises(LayoutError):
        decode(encode(Block(0, 64, {"state": np.zeros(64)}))[:cut] + noise)


_TEXTS = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 60, 128])), max_size=6).map(
    lambda runs: [token for token, count in runs for _ in range(count)]
)


@settings(max_examples=150)
@given(st.lists(_TEXTS, min_size=1, max_size=6), _TEXTS)
def test_a_match_is_the_longest_common_prefix_with_any_saved_text(saved, wanted):
    store = CacheStore(1 << 30, None, trims_anywhere=True)
    for tokens in saved:
        save(store, key(tokens))
    longest = max(common_length(key(tokens), key(wanted)) for tokens in saved)
    assert restored(store, key(wanted)) == longest

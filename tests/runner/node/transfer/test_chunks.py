import numpy as np
import pytest

from runner.engines.interface import LayoutError
from runner.node.transfer import chunks
from runner.node.transfer.chunks import ChunkReader, TransferError, write_chunks
from runner.scheduler.tiers.blocks import Block
from tutti_proto.transfer_pb2 import CacheChunk

TOKENS = list(range(300))
BLOCKS = [
    Block(at, at + 128, {"keys": np.random.default_rng(at).random((128, 3000), np.float32)})
    for at in (0, 128)
]


def written():
    return list(write_chunks([None, *BLOCKS], TOKENS, "salt"))


def test_blocks_arrive_whole_in_messages_under_a_mebibyte():
    sent = written()
    assert len(sent) == 8
    assert max(chunk.ByteSize() for chunk in sent) < 1 << 20
    for block, wanted in zip(ChunkReader(sent, TOKENS, "salt"), BLOCKS, strict=True):
        assert block[:2] == wanted[:2]
        np.testing.assert_array_equal(block.tensors["keys"], wanted.tensors["keys"])


def flip(sent):
    sent[5].data = sent[5].data[:-1] + bytes([sent[5].data[-1] ^ 1])
    return sent


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip, "checksum"),
        (lambda sent: sent[:5] + sent[6:], "checksum"),
        (lambda sent: sent[:4] + sent[1:], "checksum"),
        (lambda sent: sent[:4], "cut"),
        (lambda sent: sent[:5] + sent[-1:], "cut"),
        (lambda sent: [*sent[:5], CacheChunk(error="no disk")], "no disk"),
        (lambda sent: [*sent[:5], CacheChunk(ends_block=True)], "not a block"),
    ],
)
def test_damage_ends_the_stream_after_the_last_good_block(damage, message):
    reader = iter(ChunkReader(damage(written()), TOKENS, "salt"))
    assert next(reader).end == 128
    with pytest.raises((TransferError, LayoutError), match=message):
        next(reader)


@pytest.mark.parametrize(("tokens", "salt"), [(TOKENS, "another"), (TOKENS[::-1], "salt")])
def test_a_stream_is_only_for_its_own_prompt_and_salt(tokens, salt):
    with pytest.raises(TransferError, match="checksum"):
        next(iter(ChunkReader(written(), tokens, salt)))


def test_an_endless_block_is_not_kept(monkeypatch):
    monkeypatch.setattr(chunks, "MAX_BLOCK_BYTES", 1 << 20)
    with pytest.raises(TransferError, match="too large"):
        next(iter(ChunkReader(written(), TOKENS, "salt")))

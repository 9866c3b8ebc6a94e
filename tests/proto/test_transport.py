from hypothesis import given
from hypothesis import strategies as st

from tutti_proto import generation_pb2 as pb
from tutti_proto import transport
from tutti_proto.cluster_pb2 import WorkerReport
from tutti_proto.transport import BATCH_BYTES, batches


@given(st.lists(st.sampled_from([0, 1, BATCH_BYTES // 3, BATCH_BYTES + 1]), max_size=8))
def test_batches_keep_every_update_in_order_and_are_bounded(sizes):
    updates = [pb.Update(id=n, content="x" * size) for n, size in enumerate(sizes)]
    grouped = list(batches(updates))
    assert [update for batch in grouped for update in batch] == updates
    assert 0 < len(grouped) <= max(len(updates), 1)
    assert all(len(b) == 1 or WorkerReport(updates=b).ByteSize() < BATCH_BYTES for b in grouped)


def test_an_update_that_no_message_can_hold_fails_its_own_request(monkeypatch):
    monkeypatch.setattr(transport, "MAX_ITEM_BYTES", 1000)
    bystander = pb.Update(id=9, content="Hi")
    for huge in (
        pb.Update(id=1, rendered={"text": "x" * 1000}),
        pb.Update(id=1, embeddings={"vectors": [b"1234"] * 250}),
        pb.Update(id=1, accepted={"prompt": range(1000)}),
        pb.Update(id=1, logprobs=[{"piece": b"a"}] * 300),
        pb.Update(id=1, failure={"message": "x" * 1000}),
    ):
        ((failed, kept),) = batches([huge, bystander])
        assert (failed.id, failed.failure.kind, kept) == (1, pb.FAILURE_KIND_INVALID, bystander)
        assert "Ask for less" in failed.failure.message

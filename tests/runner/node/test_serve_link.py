from types import SimpleNamespace

from runner.node.serve_link import OutputQueue
from tutti_proto import transport
from tutti_proto.cluster_pb2 import Load, WorkerHello
from tutti_proto.generation_pb2 import Update


def test_no_message_is_too_large_and_only_an_oversized_reply_is_dropped(monkeypatch):
    monkeypatch.setattr(transport, "BATCH_BYTES", 1000)
    monkeypatch.setattr(transport, "MAX_ITEM_BYTES", 2000)
    cancelled, output = [], OutputQueue()
    core = SimpleNamespace(load=Load, cancel=lambda *request: cancelled.append(request))
    sizes = [400, 400, 400, 1900, 5000, 400]
    output([Update(id=number, content="x" * size) for number, size in enumerate(sizes)])
    output.close()

    reports = list(output.reports(WorkerHello(), core))
    updates = [update for report in reports for update in report.updates]
    assert max(report.ByteSize() for report in reports) < 2000
    assert [len(update.content) for update in updates] == [400, 400, 400, 1900, 0, 400]
    assert updates[4].HasField("failure")
    assert cancelled == [(output, 4)]

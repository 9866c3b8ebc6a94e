"""Long calls in pieces: they add up exactly, whichever workers write them."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.cluster.generation import GenerationStream, SharedState
from coordinator.cluster.output_queue import FlushScheduler
from coordinator.cluster.reasoning import ReasoningCache
from coordinator.errors import ApiError
from coordinator.events import CallDelta, Finished, Output
from coordinator.metrics import Metrics
from coordinator.security.caller import LOCAL
from coordinator.store import Store
from tests.support.cluster import with_cluster
from tutti_proto import generation_pb2 as pb
from tutti_proto.cluster_pb2 import WorkerHello

CALL = pb.ToolCall(name="write", arguments='{"text": "é語🙂"}')
FIRST_PIECE = pb.CallPiece(name="write", arguments='{"text": "é')


def updates_for(parts, step):
    """What a worker sends. With a `step` of 0 it is an older one, which sends only whole calls."""
    for part in parts:
        if isinstance(part, str):
            yield pb.Update(content=part)
            continue
        for at in range(0, len(part.arguments) - 1, step) if step else ():
            piece = pb.CallPiece(name="" if at else part.name, arguments=part.arguments[at:][:step])
            yield pb.Update(call_piece=piece)
        yield pb.Update(calls=[part])


TEXT = st.text("aé語🙂", min_size=1, max_size=8)
PARTS = st.lists(TEXT | st.builds(pb.ToolCall, name=TEXT, arguments=TEXT), max_size=5)


@given(PARTS, st.lists(st.tuples(st.integers(0, 3), st.integers(0, 20)), max_size=3), st.booleans())
def test_pieces_add_up_across_any_failovers(parts, lost_workers, last_is_older):
    async def relay():
        shared = SharedState(FlushScheduler(), ReasoningCache(Store()), Metrics(), 10)
        stream = GenerationStream(pb.Request(), LOCAL, "", shared)
        for step, count in [*lost_workers, (0 if last_is_older else 2, None)]:
            stream.interrupt()
            stream.worker = WorkerHello()
            for update in [pb.Update(accepted={}), *list(updates_for(parts, step))[:count]]:
                stream.receive(update)
        stream.complete(pb.Update(finish={}))
        return [event async for event in stream]

    deltas, content, calls = [], "", []
    for event in asyncio.run(relay()):
        if isinstance(event, CallDelta):
            deltas.append(event)
        elif isinstance(event, Output):
            assert not (deltas and event.content)
            content += event.content
            calls += event.calls
            if deltas:
                whole = event.calls[0]
                assert {(delta.id, delta.name) for delta in deltas} == {(whole.id, whole.name)}
                assert "".join(delta.arguments for delta in deltas) == whole.arguments
                deltas = []
    assert not deltas
    assert content == "".join(part for part in parts if isinstance(part, str))
    wanted = [part for part in parts if not isinstance(part, str)]
    assert [(c.name, c.arguments) for c in calls] == [(c.name, c.arguments) for c in wanted]
    assert len({call.id for call in calls}) == len(calls)


async def moved_in_a_call(cluster):
    """A stream that has given its first delta, and the worker that has taken it over."""
    first = await cluster.worker("a")
    stream = cluster.coordinator.cluster.submit(pb.Request(model="m", call_pieces=True), LOCAL)
    first.say(await first.accept(), tokens=[1], call_piece=FIRST_PIECE)
    _, delta = await anext(stream), await anext(stream)
    assert (delta.name, delta.arguments) == ("write", FIRST_PIECE.arguments)
    await first.die()
    second = await cluster.worker("b")
    request = await second.accept()
    assert request.call_pieces
    return stream, second, request


@pytest.mark.parametrize(
    ("update", "code"),
    [
        ({"call_piece": {"name": "write", "arguments": '{"other'}}, "failover_mismatch"),
        ({"call_piece": {"name": "read", "arguments": "{"}}, "failover_mismatch"),
        ({"calls": [{"name": "write", "arguments": '{"text'}]}, "failover_mismatch"),
        ({"calls": [{"name": "read", "arguments": CALL.arguments}]}, "failover_mismatch"),
        ({"content": "<tool_call>write"}, "unreadable_call"),
        ({"content": "<tool_call>write", "calls": [CALL]}, "unreadable_call"),
        ({"failure": {"kind": pb.FAILURE_KIND_UNREADABLE_CALL}}, "unreadable_call"),
    ],
)
@with_cluster()
async def test_a_call_that_cannot_be_completed_is_an_error(cluster, update, code):
    stream, worker, request = await moved_in_a_call(cluster)
    spare = await cluster.worker("spare")
    worker.say(request, **update)
    worker.finish(request)
    with pytest.raises(ApiError) as raised:
        async for event in stream:
            assert not isinstance(event, Output | CallDelta | Finished)
    assert (raised.value.status, raised.value.code) == (502, code)
    assert spare.requests.empty()


@pytest.mark.parametrize("update", [{"call_piece": FIRST_PIECE}, {"content": "<tool_call>"}, {}])
@with_cluster()
async def test_a_call_cut_by_the_limit_ends_with_length(cluster, update):
    stream, worker, request = await moved_in_a_call(cluster)
    worker.say(request, **update)
    worker.finish(request, pb.FINISH_REASON_LENGTH)
    _, finished = [event async for event in stream]
    assert (finished.reason, finished.nodes) == (pb.FINISH_REASON_LENGTH, ["a", "b"])

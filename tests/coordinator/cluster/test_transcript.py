"""However a reply is cut and replayed, or piles up unread, the reader gets it once, in order."""

import asyncio
import itertools
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from coordinator.cluster.output_queue import FlushScheduler, OutputQueue
from coordinator.cluster.transcript import Transcript
from coordinator.events import Moved, Output
from tutti_proto.generation_pb2 import ToolCall

# A reply is a list of atoms: one character of reasoning or content, or one call.
ATOMS = st.lists(
    st.tuples(st.sampled_from(["reasoning", "content", "calls"]), st.sampled_from("aé語🙂")),
    max_size=30,
)
_ORDER = {"reasoning": 0, "content": 1, "calls": 2}


def outputs(atoms, cuts):
    """Group the atoms as a worker would: anew at each cut, and when a field goes backwards."""
    grouped = []
    for place, (field, text) in enumerate(atoms):
        if not place or place in cuts or _ORDER[field] < _ORDER[atoms[place - 1][0]]:
            grouped.append(Output(calls=[]))
        piece = [ToolCall(name=text)] if field == "calls" else text
        setattr(grouped[-1], field, getattr(grouped[-1], field) + piece)
    return grouped


def atoms_of(output):
    return [
        *(("reasoning", text) for text in output.reasoning),
        *(("content", text) for text in output.content),
        *(("calls", call.name) for call in output.calls),
    ]


@given(ATOMS, st.integers(0, 30), st.sets(st.integers(0, 30)))
def test_a_replay_gives_exactly_the_rest(atoms, delivered, cuts):
    transcript = Transcript()
    for output in outputs(atoms[:delivered], ()):
        transcript.reasoning += output.reasoning.encode()
        transcript.content += output.content.encode()
        transcript.calls += output.calls
    transcript.rewind()
    replay = outputs(atoms, cuts)
    new = [Output(*transcript.skip_replayed(o.reasoning, o.content, o.calls)) for o in replay]
    assert list(itertools.chain(*map(atoms_of, new))) == atoms[delivered:]
    assert not transcript.replaying


@given(ATOMS, st.sets(st.integers(0, 30)))
def test_joining_unread_output_keeps_its_order(atoms, reads):
    async def relay():
        queue, read = OutputQueue(FlushScheduler()), []
        for place, output in enumerate(outputs(atoms, range(31))):
            queue.put_output(output, 1)
            if place in reads:
                read += atoms_of(await queue.get())
        while not queue.empty:
            read += atoms_of(await queue.get())
        return read

    assert asyncio.run(relay()) == atoms


@given(st.lists(st.tuples(st.sampled_from("ab-"), st.integers(0, 3))))
def test_a_waiting_reader_sees_everything_once_and_in_order(steps):
    """A `-` is an event that is not output."""

    async def read_all(queue):
        events = []
        with suppress(StopAsyncIteration):
            while True:
                events.append(await queue.get())
        return "".join(event.content if isinstance(event, Output) else "-" for event in events)

    async def relay():
        queue = OutputQueue(FlushScheduler())
        reader = asyncio.create_task(read_all(queue))
        for letter, turns in steps:
            if letter == "-":
                queue.put(Moved("node"))
            else:
                queue.put_output(Output(content=letter), 1)
            for _ in range(turns):
                await asyncio.sleep(0)
        queue.close()
        return await reader

    assert asyncio.run(relay()) == "".join(letter for letter, _ in steps)

"""However a reply is cut and replayed, or piles up unread, the reader gets it once, in order."""

import asyncio
import itertools

from hypothesis import given
from hypothesis import strategies as st

from coordinator.cluster.mailbox import Mailbox, Pacer
from coordinator.cluster.transcript import Replay, Transcript
from coordinator.events import Output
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
    replay = Replay(transcript)
    news = [Output(*replay.news(o.reasoning, o.content, o.calls)) for o in outputs(atoms, cuts)]
    assert list(itertools.chain(*map(atoms_of, news))) == atoms[delivered:]
    assert replay.caught_up


@given(ATOMS, st.sets(st.integers(0, 30)))
def test_joining_unread_output_keeps_its_order(atoms, reads):
    async def relay():
        mailbox, read = Mailbox(Pacer()), []
        for place, output in enumerate(outputs(atoms, range(31))):
            mailbox.put_output(output, 1)
            if place in reads:
                read += atoms_of(await mailbox.get())
        while not mailbox.empty:
            read += atoms_of(await mailbox.get())
        return read

    assert asyncio.run(relay()) == atoms

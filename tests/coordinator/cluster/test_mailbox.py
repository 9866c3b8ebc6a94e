import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.cluster.mailbox import Mailbox, Pacer
from coordinator.events import Moved, Output


async def read_all(mailbox, take):
    try:
        while True:
            take(await mailbox.get())
    except StopAsyncIteration:
        pass


@given(st.lists(st.tuples(st.sampled_from("aaab-"), st.integers(0, 3))))
def test_an_outlet_and_the_reader_see_everything_once_and_in_order(steps):
    """The outlet declines text with a `b`, and a `-` is another kind of event."""
    seen = []

    def take(event):
        seen.append(event.content if isinstance(event, Output) else "-")
        return True

    async def relay():
        mailbox = Mailbox(Pacer())
        mailbox.outlet = lambda output: "b" not in output.content and take(output)
        reader = asyncio.create_task(read_all(mailbox, take))
        for letter, turns in steps:
            if letter == "-":
                mailbox.put(Moved("node"))
            else:
                mailbox.put_output(Output(content=letter), 1)
            for _ in range(turns):
                await asyncio.sleep(0)
        mailbox.close()
        await reader

    asyncio.run(relay())
    assert "".join(seen) == "".join(letter for letter, _ in steps)


def test_an_outlet_that_raises_ends_its_own_reply_alone():
    async def relay():
        pacer, read, diverted = Pacer(), [], []
        broken, sound = mailboxes = Mailbox(pacer), Mailbox(pacer)
        broken.outlet = lambda _: 1 / 0
        sound.outlet = lambda output: not diverted.append(output.content)
        readers = [asyncio.create_task(read_all(each, read.append)) for each in mailboxes]
        for text in ("first", "second"):
            for mailbox in mailboxes:
                mailbox.put_output(Output(content=text), 1)
            await asyncio.sleep(0)
        with pytest.raises(ZeroDivisionError):
            await readers[0]
        assert [output.content for output in read] == ["first", "first"]
        assert diverted == ["second"]

    asyncio.run(relay())

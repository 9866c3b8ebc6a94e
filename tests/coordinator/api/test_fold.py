from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from coordinator.api.anthropic.reply import MessageWriter
from coordinator.api.writer import fold, joined
from coordinator.events import Finished, Output, Started, Usage
from tutti_proto.generation_pb2 import FINISH_REASON_STOP, TokenLogprob, ToolCall

TEXTS = st.sampled_from(["", "a", "b" * 600])
OUTPUTS = st.builds(
    Output,
    TEXTS,
    TEXTS,
    st.sampled_from([(), (), [ToolCall(id="id", name="f", arguments="{}")]]),
    st.sampled_from([(), (), [TokenLogprob(piece=b"a")]]),
)


@given(st.lists(OUTPUTS, max_size=8))
def test_joining_changes_neither_the_fold_nor_the_order_of_blocks(outputs):
    events = [Started("node", 1), *outputs, Finished(FINISH_REASON_STOP, Usage(), nodes=["node"])]
    fewer = []
    for event in map(replace, events):
        if not (fewer and joined(fewer[-1], event)):
            fewer.append(event)
    writer = MessageWriter("m", 1, shows_thinking=True, keep_alive=10)
    assert fold(fewer) == fold(events)
    assert writer.whole([fewer]) == writer.whole([events])

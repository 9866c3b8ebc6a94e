"""A whole reply is the folded stream."""

from collections.abc import Sequence

from coordinator.events import Event, Finished, Output


def fold(events: Sequence[Event]) -> tuple[Output, Finished]:
    finished = events[-1]
    assert isinstance(finished, Finished)
    outputs = [event for event in events if isinstance(event, Output)]
    output = Output(
        reasoning="".join(output.reasoning for output in outputs),
        content="".join(output.content for output in outputs),
        calls=[call for output in outputs for call in output.calls],
        logprobs=[logprob for output in outputs for logprob in output.logprobs],
    )
    return output, finished

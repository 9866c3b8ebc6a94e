"""A whole reply is the folded stream."""

from collections.abc import Sequence

from coordinator.events import Event, Finished, Output

_JOINED_CHARACTERS = 1024  # joining copies the text, so it is done in short runs


def joined(last: Event, event: Event) -> bool:
    """Add plain text to the output before it: an event for each token takes 30 times the memory."""
    if not (type(last) is Output and type(event) is Output):
        return False
    if last.calls or event.calls or event.logprobs or (last.content and event.reasoning):
        return False
    if len(last.reasoning) + len(last.content) >= _JOINED_CHARACTERS:
        return False
    last.reasoning += event.reasoning
    last.content += event.content
    return True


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

"""What each family's reasoning, answer and calls look like as llguidance grammars."""

from collections.abc import Mapping

from parsers import Format
from runner.prompts.framing.demand import Demand
from runner.prompts.framing.frame import Frame
from runner.prompts.framing.harmony import HarmonyFrame
from runner.prompts.framing.tagged import TaggedFrame


def frame_for(format: Format, demand: Demand, markers: Mapping[str, int]) -> Frame:
    if "harmony" in (format.reasoning, format.calls):
        return HarmonyFrame(demand, markers)
    return TaggedFrame(format, demand, markers)


def able_to_call(format: Format) -> Format:
    """For a forced call, a model with no call format of its own is given the commonest."""
    return format if format.calls else Format(format.reasoning, "hermes")

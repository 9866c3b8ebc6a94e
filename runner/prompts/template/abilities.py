"""What a template can show. Requests are reshaped to fit, so that no text is lost."""

from dataclasses import dataclass
from enum import Enum, auto

# Reasoning may have no field, and be a part of the content or lead it between its markers.
IN_PARTS, INLINE = "in parts", "inline"


class Preamble(Enum):
    """Where a template puts the text of a turn that also has calls."""

    BEFORE_CALLS = auto()
    AFTER_RESULTS = auto()
    ELSEWHERE = auto()  # or nowhere


class Schemas(Enum):
    """The richest form of parameters that a template shows in full."""

    ANY = auto()
    NESTED = auto()  # no references or unions
    FLAT = auto()


@dataclass(frozen=True)
class Abilities:
    """The defaults change nothing in a request."""

    string_content: bool = True  # or only lists of text parts
    bare_answers: bool = True  # or an assistant must have `reasoning_content`, if only empty

    system: bool = True
    system_in_loop: bool = True  # also when a user does not speak last
    system_alone: bool = True
    late_system: bool = True
    any_order: bool = True  # or user and assistant must alternate
    assistant_first: bool = True
    without_user: bool = True
    empty_answers: bool = True

    tools: bool = True
    no_tools: tuple[()] | None = None  # what `tools` is when there are none
    bare_tools: bool = True  # without descriptions, types or parameters
    schemas: Schemas = Schemas.ANY
    call_example: str = ""  # for a template that shows calls but not tools

    calls: bool = True
    object_arguments: bool = True  # or JSON text
    any_ids: bool = True  # or only those of 9 letters and digits
    parallel_calls: bool = True
    empty_content: str | None = ""  # of a turn with calls and no text
    preamble: Preamble = Preamble.BEFORE_CALLS
    reasoning_field: str = "reasoning_content"  # or IN_PARTS, or INLINE; empty if never shown
    reasoning_past_reminders: bool = True  # or a late system message ends the tool loop
    results: bool = True
    stray_results: bool = True  # those whose call is missing

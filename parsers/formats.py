"""A model's format: a way to write reasoning and a way to write calls, each by its name."""

from dataclasses import dataclass

from parsers.blocks import Tools
from parsers.events import Opening
from parsers.families import CALL_FORMATS, REASONING_FORMATS
from parsers.harmony import HarmonyMachine
from parsers.machine import Machine
from parsers.syntax import CallFormat, ReasoningFormat, Syntax
from parsers.tagged import TaggedMachine


@dataclass(frozen=True)
class Format:
    """How a model writes reasoning and calls. With neither, its text passes untouched."""

    reasoning: str | None = None
    calls: str | None = None

    def __post_init__(self) -> None:
        for kind, name, known in (
            ("reasoning", self.reasoning, REASONING_FORMATS),
            ("call", self.calls, CALL_FORMATS),
        ):
            if name is not None and name not in known:
                raise ValueError(f"unknown {kind} format {name!r}; use one of {', '.join(known)}")

    @property
    def stop_markers(self) -> tuple[str, ...]:
        """The markers that end a turn, besides the model's own end-of-sequence token."""
        return tuple(dict.fromkeys(stop for part in self.parts for stop in part.stops))

    @property
    def markers(self) -> frozenset[str]:
        """The markers that are text unless written as their token."""
        return frozenset(marker for part in self.parts for marker in part.markers)

    @property
    def spelled(self) -> frozenset[str]:
        """The markers that count however they are written."""
        return frozenset(marker for part in self.parts for marker in part.spelled)

    @property
    def control(self) -> frozenset[str]:
        """The markers that are never shown."""
        return frozenset(marker for part in self.parts if part.control for marker in part.markers)

    def machine(self, tools: Tools, opening: Opening, *, deltas: bool = False) -> Machine:
        if self._is_harmony:
            return HarmonyMachine(opening, deltas=deltas)
        return TaggedMachine(self._reasoning, self._calls, tools, opening, deltas=deltas)

    @property
    def _is_harmony(self) -> bool:
        """Harmony frames the whole turn, so it mixes with no other format."""
        return "harmony" in (self.reasoning, self.calls)

    @property
    def _reasoning(self) -> ReasoningFormat | None:
        return REASONING_FORMATS[self.reasoning] if self.reasoning else None

    @property
    def _calls(self) -> CallFormat | None:
        return CALL_FORMATS[self.calls] if self.calls else None

    @property
    def parts(self) -> list[Syntax]:
        """The declarations that it is made of."""
        if self._is_harmony:
            return [REASONING_FORMATS["harmony"]]
        return [part for part in (self._reasoning, self._calls) if part]

"""The formats by name. `detect` takes the first whose signs a template has."""

from collections.abc import Mapping
from dataclasses import dataclass

from parsers.blocks import Tools
from parsers.events import Opening
from parsers.families import deepseek, gemma, glm, harmony, hermes, llama3, mistral, qwen_xml, think
from parsers.machine import Machine
from parsers.syntax import CallFormat, ReasoningFormat, Syntax
from parsers.tagged import TaggedMachine

REASONING_FORMATS: Mapping[str, ReasoningFormat] = {
    "harmony": harmony.REASONING,
    "gemma": gemma.REASONING,
    "mistral": mistral.REASONING,
    "think": think.REASONING,
}

CALL_FORMATS: Mapping[str, CallFormat] = {
    "harmony": harmony.CALLS,
    "gemma": gemma.CALLS,
    "qwen-xml": qwen_xml.CALLS,
    "glm": glm.CALLS,
    "hermes": hermes.CALLS,
    "deepseek-r1": deepseek.R1_CALLS,
    "deepseek-v3": deepseek.V3_CALLS,
    "mistral-small": mistral.SMALL_CALLS,
    "mistral": mistral.CALLS,
    "mistral-nemo": mistral.NEMO_CALLS,
    "llama3": llama3.CALLS,
}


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
        return tuple(dict.fromkeys(stop for part in self._parts for stop in part.stops))

    @property
    def markers(self) -> frozenset[str]:
        """The markers that are text unless written as their token."""
        return frozenset(marker for part in self._parts for marker in part.markers)

    @property
    def spelled(self) -> frozenset[str]:
        """The markers that count however they are written."""
        return frozenset(marker for part in self._parts for marker in part.spelled)

    @property
    def control(self) -> frozenset[str]:
        """The markers that are never shown."""
        return frozenset(marker for part in self._parts if part.control for marker in part.markers)

    def machine(self, tools: Tools, opening: Opening) -> Machine:
        if self._is_harmony:
            return harmony.HarmonyMachine(opening)
        return TaggedMachine(self._reasoning, self._calls if tools else None, tools, opening)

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
    def _parts(self) -> list[Syntax]:
        if self._is_harmony:
            return [harmony.REASONING]
        return [part for part in (self._reasoning, self._calls) if part]

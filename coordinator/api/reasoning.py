"""One reasoning control for every spelling of it."""

from typing import Any, Literal, get_args

import msgspec
from msgspec import Struct

from coordinator.api.errors import invalid
from coordinator.api.sampling import Count
from coordinator.api.wire import json_text
from tutti_proto.cluster_pb2 import ModelInfo
from tutti_proto.generation_pb2 import Chat

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ThinkingOptions(Struct):
    """Anthropic's spelling, which several Chat Completions services have taken up."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None

    @property
    def on(self) -> bool:
        return self.type != "disabled"


def set_reasoning(
    chat: Chat,
    model: ModelInfo,
    effort: str | None = None,
    thinking: bool | None = None,
    template_kwargs: dict[str, Any] | None = None,
) -> None:
    """The dialect's own fields win over the same control in `template_kwargs`."""
    kwargs = dict(template_kwargs or {})
    level = _pop(kwargs, "reasoning_effort", Effort, f"one of {', '.join(get_args(Effort))}")
    for name in ("enable_thinking", "thinking"):
        switch = _pop(kwargs, name, bool, "true or false")
        thinking = switch if thinking is None else thinking

    # Given both, each model follows the control that it has: the switch, or else the level.
    always_reasons = model.reasons and not model.toggleable
    if thinking is not False or always_reasons:
        chat.effort = effort or level or ""
    if thinking is not None:
        chat.thinking = thinking
    if kwargs:
        chat.template_kwargs = json_text(kwargs)


def _pop(kwargs: dict[str, Any], name: str, kind: Any, expected: str) -> Any:
    text = json_text(kwargs.pop(name, None))
    try:
        return msgspec.json.decode(text, type=kind | None)
    except msgspec.ValidationError:
        problem = f"expected {expected}, got {text:.80}."
        raise invalid(f"chat_template_kwargs.{name}", problem) from None

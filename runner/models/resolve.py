"""Resolves a profile: generic defaults < the model's own files < its family < its card."""

from collections.abc import Iterator
from typing import Any

import msgspec

import parsers
from runner.models.card import OFF, Card
from runner.models.facts import Facts, read_facts
from runner.models.families import FAMILIES
from runner.models.files import ModelFiles
from runner.models.hints import TemplateHints
from runner.models.profile import Profile

Values = dict[str, Any]  # by Profile's field names; None says nothing
Layer = tuple[str, Values]  # where the values come from, and the values


def resolve_profile(files: ModelFiles) -> Profile:
    return profile_of(read_facts(files.path), files.card)


def profile_of(facts: Facts, card: Card | None = None) -> Profile:
    values: Values = {"sampling": {}, "stop_markers": ()}
    origins: dict[str, str] = {}
    for origin, layer in _layers(facts, card or Card()):
        for name, value in layer.items():
            if name == "sampling":
                values[name] |= value
                origins |= {f"sampling.{key}": origin for key in value}
            elif name == "stop_markers":
                if added := tuple(stop for stop in value or () if stop not in values[name]):
                    values[name] += added
                    origins[name] = ", ".join(filter(None, [origins.get(name), origin]))
            elif value is not None:
                values[name], origins[name] = value, origin
    for name in ("reasoning_format", "call_format"):
        if values.get(name) == OFF:
            values[name] = None
    return Profile(**_coherent(values), origins=origins)


def _layers(facts: Facts, card: Card) -> Iterator[Layer]:
    found = parsers.detect(facts.markers, facts.template)
    declared = _declared(card)
    reasoning, calls = (
        None if name == OFF else name
        for name in (
            declared["reasoning_format"] or found.reasoning,
            declared["call_format"] or found.calls,
        )
    )
    output = parsers.Format(reasoning, calls)
    hints = TemplateHints(facts.template, facts.template_tokens)

    # A marker that the parser needs does not end the turn, whatever the metadata calls it.
    parsed = output.markers - set(output.stop_markers)
    yield "model files", _stated(facts) | {"stop_markers": sorted(facts.stops - parsed)}

    in_template = parsers.detect((), facts.template)
    yield "vocabulary", {"reasoning_format": found.reasoning, "call_format": found.calls}
    yield "template", {"reasoning_format": in_template.reasoning, "call_format": in_template.calls}
    if turn_end := hints.turn_end(facts.control - parsed):
        yield "template", {"stop_markers": [turn_end]}
    if reasoning:
        thinking = ("toggleable", "efforts", "default_effort")
        yield "template", {name: getattr(hints, name) for name in thinking}

    family = f"{calls or reasoning} family"
    yield family, {"stop_markers": [s for s in output.stop_markers if s in facts.markers]}
    for name, defaults in FAMILIES.items():
        if name in (reasoning, calls):
            yield f"{name} family", _declared(defaults)

    # A GGUF and its original may differ in the tokens that they have.
    stops = [stop for stop in card.stop_markers or () if stop in facts.markers]
    yield f"card {card.name}", declared | {"stop_markers": stops}


def _stated(facts: Facts) -> Values:
    return {
        "context": facts.context or None,
        "sampling": facts.sampling,
        "template": facts.template or None,
        "template_tokens": facts.template_tokens,
        "embedding_size": facts.embedding_size or None,
    }


def _declared(card: Card) -> Values:
    parser = card.runtime.parser
    calls_too = parser == OFF or parser in parsers.CALL_FORMATS
    return {
        "context": card.context,
        "sampling": msgspec.to_builtins(card.sampling),
        "reasoning_format": card.reasoning.format or parser,
        "toggleable": card.reasoning.toggleable,
        "efforts": card.reasoning.ordered_efforts,
        "default_effort": card.reasoning.default_effort,
        "thinking_budget": card.reasoning.budget,
        "call_format": card.tooling.format or (parser if calls_too else None),
        "builtin_tools": card.tooling.builtin_tools,
        "renderer": card.runtime.renderer,
    }


def _coherent(values: Values) -> Values:
    """Layers are written apart, so one may speak of what another took away."""
    if not values.get("call_format"):
        values.pop("builtin_tools", None)
    if not values.get("reasoning_format"):
        for name in ("toggleable", "efforts", "default_effort", "thinking_budget"):
            values.pop(name, None)
    elif values["default_effort"] == OFF and not values["toggleable"]:
        values["default_effort"] = "medium"
    return values

"""Resolves a profile: generic defaults < the model's own files < its family < its card."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import msgspec

import parsers
from runner.engines.interface import EngineSettings
from runner.models.card import OFF, Card
from runner.models.families import FAMILIES
from runner.models.files import ModelFiles
from runner.models.metadata import ModelKind, ModelMetadata
from runner.models.profile import Profile
from runner.models.sizes import size_in_bytes
from runner.models.template.chat_template import ChatTemplate
from runner.models.template.named import NAMED_TEMPLATES
from runner.models.template.probe import TemplateProbe, usual_effort

# Makers stop on these too, and a GGUF has no room to say so.
_END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "<eos>")
_SWITCH: dict[object, bool] = {True: True, "on": True, False: False, "off": False}

Values = dict[str, Any]  # by Profile's field names; None leaves a value unset
Layer = tuple[str, Values]  # where the values come from, and the values


def resolve_profile(files: ModelFiles) -> Profile:
    return profile_of(files.metadata, files.card)


def within_card(settings: EngineSettings, files: ModelFiles) -> EngineSettings:
    """Fill in from the model's card what the node's flags leave open."""
    card = files.card or Card()
    engine = card.engine
    stated: Values = {
        "context": None if 0 < files.metadata.context <= (card.context or 0) else card.context,
        "slots": engine.slots,
        "batch_size": engine.batch_size,
        "threads": engine.threads,
        "cache_bytes": size_in_bytes(engine.cache_memory) if engine.cache_memory else None,
        "gpu_layers": engine.gpu_layers,
        "cpu_moe": -1 if engine.cpu_moe == "all" else engine.cpu_moe,
        "flash_attention": _SWITCH.get(engine.flash_attention),
        "pooling": card.pooling,
    }
    unset = {name: value for name, value in stated.items() if getattr(settings, name) is None}
    return replace(settings, **unset, speculate=settings.speculate and engine.speculate)


def profile_of(metadata: ModelMetadata, card: Card | None = None) -> Profile:
    if card and card.template:  # before the layers, since formats are found in the template
        metadata = replace(metadata, template=card.template, tool_template="")
    if named := NAMED_TEMPLATES.get(metadata.template.strip().lower()):
        metadata = replace(metadata, template=named)
    values: Values = {"sampling": {}, "stop_markers": ()}
    origins: dict[str, str] = {}
    for origin, layer in _layers(metadata, card or Card()):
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
    values = _consistent(values)
    kept = {name: origin for name, origin in origins.items() if name.split(".")[0] in values}
    return Profile(**values, origins=kept)


def _layers(metadata: ModelMetadata, card: Card) -> Iterator[Layer]:
    templates = metadata.template + metadata.tool_template
    found = parsers.detect(metadata.markers, templates)
    declared = _declared(card)
    reasoning, calls = (
        None if name == OFF else name
        for name in (
            declared["reasoning_format"] or found.reasoning,
            declared["call_format"] or found.calls,
        )
    )
    output = parsers.Format(reasoning, calls)
    style = parsers.REASONING_FORMATS.get(reasoning or "")
    probe = TemplateProbe(ChatTemplate(metadata.template, metadata.template_tokens, style))

    # A marker that the parser needs does not end the turn, whatever the metadata calls it.
    parsed = output.markers - set(output.stop_markers)
    yield "model files", _stated(metadata) | {"stop_markers": sorted(metadata.stops - parsed)}

    in_template = parsers.detect((), templates)
    yield "vocabulary", {"reasoning_format": found.reasoning, "call_format": found.calls}
    yield "template", {"reasoning_format": in_template.reasoning, "call_format": in_template.calls}
    if turn_end := probe.turn_end(metadata.control - parsed, metadata.stops):
        yield "template", {"stop_markers": [turn_end]}
    if reasoning:
        thinking = ("toggleable", "efforts", "default_effort")
        yield "template", {name: getattr(probe, name) for name in thinking}

    if reasoning or calls:
        stops = [*output.stop_markers, *(end for end in _END_OF_TEXT if end in metadata.control)]
        yield f"{calls or reasoning} family", {"stop_markers": _present(stops, metadata)}
    for name, defaults in FAMILIES.items():
        if name in (reasoning, calls):
            yield f"{name} family", _declared(defaults)

    if card.context and 0 < metadata.context < card.context:
        del declared["context"]
    declared["stop_markers"] = _present(card.stop_markers or (), metadata)
    yield f"card {card.name}", declared


def _present(markers: Iterable[str], metadata: ModelMetadata) -> list[str]:
    return [marker for marker in markers if marker in metadata.markers]


def _stated(metadata: ModelMetadata) -> Values:
    return {
        "context": metadata.context or None,
        "sampling": metadata.sampling,
        "template": metadata.template or None,
        "tool_template": metadata.tool_template or None,
        "template_tokens": metadata.template_tokens or None,
        "embedding_size": metadata.embedding_size or None,
        "reranks": metadata.kind is ModelKind.RERANKING or None,
        "rerank_template": metadata.rerank_template or None,
    }


def _declared(card: Card) -> Values:
    parser = card.runtime.parser
    calls_too = parser == OFF or parser in parsers.CALL_FORMATS
    return {
        "context": card.context,
        "sampling": msgspec.to_builtins(card.sampling),
        "system": card.system,
        "stop": card.stop,
        "max_tokens": card.max_tokens,
        "reasoning_format": card.reasoning.format or parser,
        "toggleable": card.reasoning.toggleable,
        "efforts": card.reasoning.ordered_efforts,
        "default_effort": card.reasoning.default_effort,
        "thinking_budget": card.reasoning.budget,
        "call_format": card.tooling.format or (parser if calls_too else None),
        "builtin_tools": card.tooling.builtin_tools,
        "renderer": card.runtime.renderer or ("template" if card.template else None),
        "template": card.template,
    }


def _consistent(values: Values) -> Values:
    """Drop the settings of a format that a later layer switched off."""
    if not values.get("call_format"):
        values.pop("builtin_tools", None)
    if not values.get("reasoning_format"):
        for name in ("toggleable", "efforts", "default_effort", "thinking_budget"):
            values.pop(name, None)
    elif values["default_effort"] != OFF or not values["toggleable"]:
        wanted = values["default_effort"]
        values["default_effort"] = usual_effort(values["efforts"], wanted)
    return values

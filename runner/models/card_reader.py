"""Reads a card, and says exactly what is wrong with a bad one."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import asdict, fields, replace

import parsers
from runner.engines.interface import MTP
from runner.errors import RunnerError
from runner.models.card import (
    BUILTIN_TOOLS,
    CARD_VERSION,
    EFFORTS,
    OFF,
    POOLINGS,
    RENDERERS,
    Card,
    Draft,
    Weights,
)
from runner.models.sizes import size_in_bytes
from runner.models.source import check_name, parse_source
from runner.models.template.named import NAMED_TEMPLATES
from tutti_proto.toml_files import BadFile, nearest, read_text, read_toml, unknown_key

BUILT_IN = Path(__file__).with_name("cards")

Sources = TypeVar("Sources", Weights, Draft)


def read_card(path: Path) -> Card:
    try:
        table = {"name": path.stem, **read_toml(path, "card", CARD_VERSION)}
        if isinstance(table.get("draft"), str):
            table["draft"] = dict.fromkeys(asdict(Draft()), table["draft"])
        _check_keys(table)
        card = msgspec.convert(table, Card)
        if card.extends:
            card = msgspec.convert(_merged(_inherited(card), table), Card)
        check_name(card.name)
        _check_choices(card)
        _check_sizes(card)
        return replace(
            card,
            template=_template(card, path.parent),
            weights=_with_absolute_paths(card.weights, path.parent),
            draft=_with_absolute_paths(card.draft, path.parent),
        )
    except msgspec.ValidationError as error:
        raise RunnerError(f"{path}: {_explain(error)}") from error
    except (RunnerError, BadFile) as error:
        raise RunnerError(f"{path}: {error}") from error


def _inherited(card: Card) -> dict[str, Any]:
    """The values of the card that it extends, less those that its own make untrue."""
    paths = {path.stem: path for path in BUILT_IN.glob("*.toml")}
    base = nearest(wanted := str(card.extends).strip(), paths)
    if base.casefold() != wanted.casefold():
        raise RunnerError(
            f"bad value for `extends`: {wanted!r} is no built-in card; the nearest is {base!r}"
        )
    table = read_toml(paths[base], "card", CARD_VERSION)
    if card.name.casefold() != base.casefold():
        table.pop("rank", None)  # or a bare `runner` would serve it in the place of its base
    if card.weights.mlx or card.weights.llamacpp:
        table.pop("memory_gb", None)
    if card.template or card.template_file:
        table.get("runtime", {}).pop("renderer", None)
    return table


def _merged(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    tables = {key: base[key] | own[key] for key in own if isinstance(base.get(key), dict)}
    return base | own | tables


def _valid_keys() -> Iterator[str]:
    for field in fields(Card):
        yield field.name
        if isinstance(field.default, msgspec.Struct):
            yield from (f"{field.name}.{inner.name}" for inner in fields(field.default))


def _check_keys(table: Mapping[str, Any], section: str = "") -> None:
    valid = list(_valid_keys())
    for name, value in table.items():
        key = section + name
        if key not in valid or "." in name:
            raise unknown_key(key, valid)
        if isinstance(value, dict) and any(other.startswith(f"{key}.") for other in valid):
            _check_keys(value, f"{key}.")


def _explain(error: msgspec.ValidationError) -> str:
    reason, _, key = str(error).partition(" - at `$.")
    reason = reason.replace(" | null", "").replace("`object`", "`table`")
    return f"bad value for `{key}: {reason[0].lower()}{reason[1:]}"


def _check_choices(card: Card) -> None:
    families = [*parsers.REASONING_FORMATS, OFF]
    reasoning = card.reasoning
    for key, value, choices in [
        ("reasoning.format", reasoning.format, families),
        ("reasoning.default_effort", reasoning.default_effort, EFFORTS),
        *(("reasoning.efforts", effort, EFFORTS) for effort in reasoning.efforts or ()),
        ("tooling.format", card.tooling.format, [*parsers.CALL_FORMATS, OFF]),
        *(("tooling.builtin_tools", t, BUILTIN_TOOLS) for t in card.tooling.builtin_tools or ()),
        ("pooling", card.pooling, POOLINGS),
        ("runtime.parser", card.runtime.parser, families),
        ("runtime.renderer", card.runtime.renderer, RENDERERS),
    ]:
        if value is not None and value not in choices:
            raise RunnerError(
                f"bad value for `{key}`: {value!r} is not one of {', '.join(choices)}; "
                f"the nearest is {nearest(value, choices)!r}"
            )
    if reasoning.efforts and reasoning.default_effort not in (None, "none", *reasoning.efforts):
        raise RunnerError("`reasoning.default_effort` must be one of `reasoning.efforts`, or none")


def _check_sizes(card: Card) -> None:
    try:
        if card.engine.cache_memory is not None:
            size_in_bytes(card.engine.cache_memory)
    except ValueError as error:
        raise RunnerError(f"bad value for `engine.cache_memory`: {error}") from error


def _template(card: Card, folder: Path) -> str | None:
    """The Jinja source of the card's template, if it has one."""
    key, text = "template", card.template
    if card.template_file:
        if text:
            raise RunnerError("give `template` or `template_file`, but not both")
        key, path = "template_file", folder / os.path.expanduser(card.template_file)
        try:
            text = read_text(path)
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
            raise RunnerError(f"bad value for `{key}`: cannot read {path}: {reason}") from error
    if text is None:
        return None
    if named := NAMED_TEMPLATES.get(text.strip().lower()):
        return named
    if "{" not in text:
        raise RunnerError(
            f"bad value for `{key}`: {text!r:.80} is neither Jinja nor one of "
            f"{', '.join(NAMED_TEMPLATES)}; a file's path goes in `template_file`"
        )
    _check_syntax(key, text)
    return text


def _check_syntax(key: str, template: str) -> None:
    # A slow import, which few cards need.
    from jinja2 import Environment, TemplateSyntaxError, ext

    from runner.models.template.jinja import Generation

    try:
        Environment(extensions=[Generation, ext.loopcontrols]).parse(template)
    except RecursionError as error:
        raise RunnerError(f"bad value for `{key}`: it is nested too deeply") from error
    except TemplateSyntaxError as error:
        hint = "; Ollama's Go templates must be rewritten" if "{{ ." in template else ""
        reason = f"not valid Jinja at line {error.lineno}: {error.message}{hint}"
        raise RunnerError(f"bad value for `{key}`: {reason}") from error


def _with_absolute_paths(sources: Sources, folder: Path) -> Sources:
    """A card's relative paths start at the card, wherever the runner is started."""
    changed = {}
    for key, text in asdict(sources).items():
        takes_words = key == "projector" or isinstance(sources, Draft)
        if text and takes_words and text.lower() in (OFF, MTP):
            changed[key] = text.lower()
        elif text:
            changed[key] = str(parse_source(text, folder))
    return replace(sources, **changed)

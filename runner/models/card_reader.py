"""Reads a card, and says exactly what is wrong with a bad one."""

import tomllib
from collections.abc import Collection, Iterator, Mapping
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import fields, replace

import parsers
from runner.errors import RunnerError
from runner.models.card import (
    BUILTIN_TOOLS,
    CARD_VERSION,
    EFFORTS,
    OFF,
    POOLINGS,
    RENDERERS,
    Card,
    Weights,
)
from runner.models.folder import read_text
from runner.models.source import check_name, parse_source


def read_card(path: Path) -> Card:
    try:
        table = tomllib.loads(read_text(path))
        if (version := table.get("version", CARD_VERSION)) != CARD_VERSION and type(version) is int:
            raise RunnerError(
                f"`version` is {version}, and this Tutti reads cards of version {CARD_VERSION}"
            )
        _check_keys(table)
        card = msgspec.convert({"name": path.stem, **table}, Card)
        check_name(card.name)
        _check_choices(card)
        return replace(card, weights=_with_absolute_paths(card.weights, path.parent))
    except OSError as error:
        raise RunnerError(f"{path}: cannot read this card: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise RunnerError(f"{path}: this card is not UTF-8 text; save it as UTF-8") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise RunnerError(f"{path}: not valid TOML: {error}") from error
    except msgspec.ValidationError as error:
        raise RunnerError(f"{path}: {_explain(error)}") from error
    except RunnerError as error:
        raise RunnerError(f"{path}: {error}") from error


def nearest(word: str, choices: Collection[str]) -> str:
    return max(choices, key=lambda c: SequenceMatcher(None, word.casefold(), c.casefold()).ratio())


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
            # A right key under a wrong heading is as common as a typo.
            misplaced = [other for other in valid if other.rpartition(".")[2] == name]
            meant = nearest(key, misplaced or valid)
            raise RunnerError(f"unknown key `{key}`; the nearest valid key is `{meant}`")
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


def _with_absolute_paths(weights: Weights, folder: Path) -> Weights:
    """A card's relative paths start at the card, wherever the runner is started."""
    sources = {key: text for key, text in msgspec.structs.asdict(weights).items() if text}
    if weights.projector == OFF:
        del sources["projector"]
    return replace(
        weights, **{key: str(parse_source(text, folder)) for key, text in sources.items()}
    )

"""Turns parsed JSON into a request type, or into an error that names the field and the cure."""

import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from coordinator.api.errors import invalid, unsupported
from coordinator.errors import ApiError

T = TypeVar("T")

# A request type's `unsupported_options` class variable: the options that we refuse, by dotted
# path, each with its neutral values, which pass. Null and empty values always pass.
UnsupportedOptions = Mapping[str, Container[object]]

_STEP = re.compile(r"\.(\w+)|\[(\d+)\]")
_MISSING = re.compile(r"Object missing required field `(.+)`")
_JSON_NAMES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
_MAX_WHOLE_FLOATS = 16


@dataclass(frozen=True)
class AtMost:
    """Neutral values: the numbers up to `limit`."""

    limit: float

    def __contains__(self, value: object) -> bool:
        return isinstance(value, int | float) and value <= self.limit


def validate(value: Any, kind: type[T]) -> T:
    if not isinstance(value, dict):
        raise ApiError(400, "The request body must be a JSON object.")
    if prepare := getattr(kind, "prepare", None):  # a request type may respell the body in place
        prepare(value)
    _refuse_unsupported(value, getattr(kind, "unsupported_options", {}))
    repairs = 0
    while True:
        try:  # not `convert`, which cannot fill a Raw field
            return msgspec.json.decode(msgspec.json.encode(value), type=kind)
        except msgspec.ValidationError as error:
            problem, at, path = str(error).rpartition(" - at `$")
            problem, path = (problem, path.rstrip("`")) if at else (path, "")
        repairs += 1
        steps = [name or int(index) for name, index in _STEP.findall(path)]
        repairable = repairs <= _MAX_WHOLE_FLOATS and "`int" in problem and "[...]" not in path
        if not (repairable and _make_integer(value, steps)):
            raise _field_error(problem, path, steps, kind)


def _refuse_unsupported(body: dict[str, Any], unsupported_options: UnsupportedOptions) -> None:
    for path, neutral in unsupported_options.items():
        name, _, inner = path.partition(".")
        value = body.get(name)
        if inner:
            value = value.get(inner) if isinstance(value, dict) else None
        if value not in (None, "", []) and value not in neutral:
            raise unsupported(path, "this option")


def _make_integer(value: Any, steps: list[str | int]) -> bool:
    """JSON has one kind of number, and some clients write 256 as 256.0."""
    for step in steps[:-1]:
        value = value[step]
    number = value[steps[-1]]
    if not (isinstance(number, float) and number.is_integer()):
        return False
    value[steps[-1]] = int(number)
    return True


def _field_error(problem: str, path: str, steps: list[str | int], kind: type) -> ApiError:
    if missing := _MISSING.fullmatch(problem):
        return invalid(f"{path}.{missing[1]}".lstrip("."), "this field is required.")
    field = path.lstrip(".").replace("[...]", "")
    if problem.startswith(("Invalid enum value", "Invalid value")):
        given = problem.partition("value ")[2]
        valid = dict.fromkeys(_choices(inspect.type_info(kind), steps))
        return invalid(field, f"{given:.80} is not one of {', '.join(map(str, valid))}.")
    problem = re.sub(r"\w+", lambda word: _JSON_NAMES.get(word[0], word[0]), problem)
    problem = problem.replace("`", "").replace(" | ", " or ")
    return invalid(field, f"{problem[0].lower()}{problem[1:200]}.")


def _choices(kind: inspect.Type, steps: list[str | int]) -> Iterator[object]:
    """The literal values that `kind` allows at the end of `steps`."""
    match kind:
        case inspect.Metadata():
            yield from _choices(kind.type, steps)
        case inspect.UnionType():
            for member in kind.types:
                yield from _choices(member, steps)
        case inspect.LiteralType() if not steps:
            yield from kind.values
        case inspect.ListType() if steps:
            yield from _choices(kind.item_type, steps[1:])
        case inspect.StructType() if steps:
            if steps == [kind.tag_field]:
                yield kind.tag
            for field in kind.fields:
                if field.encode_name == steps[0]:
                    yield from _choices(field.type, steps[1:])

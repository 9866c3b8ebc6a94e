"""Schemas as pydantic and zod emit them. `zod.json` is the output of zod 4, and of
zod-to-json-schema for zod 3. Most strings and lists are bounded, so that a tiny model finishes."""

import json
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, IntEnum
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

Short = Annotated[str, Field(max_length=24)]
Percent = Annotated[int, Field(ge=0, le=100)]


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Colour(Enum):
    RED = "red"
    GREEN = "green"
    MAUVE = 'mauve "pâle" 紫'


class Priority(IntEnum):
    LOW = 1
    HIGH = 10


class Person(Closed):
    name: Short
    age: Percent
    nickname: Short | None = None


class Unbounded(BaseModel):
    city: str
    population: int


class Team(Closed):
    lead: Person
    members: Annotated[list[Person], Field(min_length=1, max_length=2)]


class Ticket(Closed):
    colour: Colour
    priority: Priority
    state: Literal["open", "closed", 3, None]


class Cat(Closed):
    kind: Literal["cat"]
    lives: Annotated[int, Field(gt=0, lt=10)]


class Dog(Closed):
    kind: Literal["dog"]
    trained: bool


class Owner(Closed):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]


class Chain(Closed):
    value: Percent
    next: "Chain | None"


class Meeting(Closed):
    day: date
    starts: datetime
    alarm: time
    length: timedelta


class Host(Closed):
    id: UUID
    address: IPv4Address
    folder: Annotated[Path, Field(json_schema_extra={"maxLength": 24})]


class Price(Closed):
    amount: Annotated[Decimal, Field(max_digits=6, decimal_places=2)]
    currency: Annotated[str, Field(pattern=r"^[A-Z]{3}$")]


class Measures(Closed):
    ratio: Annotated[float, Field(gt=0, lt=1)]
    below: Annotated[int, Field(ge=-40, le=-3)]
    step: Annotated[int, Field(multiple_of=5, ge=0, le=500)]


class Aliased(Closed):
    first: Annotated[Short, Field(alias="first name")]
    kind: Annotated[bool, Field(alias="type")]
    size: Annotated[Percent, Field(alias="größe")]
    unique: Annotated[bool, Field(alias="uniqueItems")]


class Settings(Closed):
    retries: Percent = 3
    verbose: bool = False
    colour: Colour = Colour.RED


class Step(Closed):
    explanation: Short
    result: Percent


class Solution(Closed):
    steps: Annotated[list[Step], Field(max_length=3)]
    answer: Percent


_TYPES: dict[str, Any] = {
    **{model.__name__.lower(): model for model in (Person, Unbounded, Team, Ticket, Owner, Chain)},
    **{model.__name__.lower(): model for model in (Meeting, Host, Price, Measures, Aliased)},
    **{model.__name__.lower(): model for model in (Settings, Solution)},
    "list": Annotated[list[Short], Field(min_length=2, max_length=4)],
    "matrix": tuple[tuple[Percent, Percent], tuple[Percent, Percent]],
    "tuple": tuple[Short, bool, None],
    "dictionary": Annotated[dict[str, Percent], Field(max_length=2)],
    "enum-keys": dict[Colour, bool],
    "pattern-keys": Annotated[
        dict[Annotated[str, Field(pattern="^[a-c]{2}$")], bool], Field(max_length=2)
    ],
    "union": Percent | Short | Cat,
    "enum": Colour,
    "boolean": bool,
    "integer": Percent,
}

SCHEMAS: dict[str, dict[str, Any]] = {
    **{f"pydantic-{name}": TypeAdapter(kind).json_schema() for name, kind in _TYPES.items()},
    **json.loads(Path(__file__).with_name("zod.json").read_text()),
}

"""Tools and the choice among them, as a Responses request spells them."""

from typing import Literal

from msgspec import Struct

from coordinator.api.tools import Schema, ToolName


class InputFormat(Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class SearchFilters(Struct, omit_defaults=True):
    allowed_domains: list[str] | None = None
    blocked_domains: list[str] | None = None


class ToolSpec(Struct, omit_defaults=True):
    """The fields of every kind of tool, since an unknown kind must be refused by its name."""

    type: str
    name: ToolName | None = None
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    tools: "list[ToolSpec] | None" = None
    execution: Literal["server", "client"] | None = None
    external_web_access: bool | None = None
    filters: SearchFilters | None = None


class ToolChoice(Struct, omit_defaults=True):
    """One tool, or with the type `allowed_tools`, several."""

    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: "list[ToolChoice] | None" = None

"""What the tools find, and what they give back."""

from typing import Literal

from msgspec import Struct, json

from tutti_proto.ipc import JobError

Action = Literal["search", "open", "read", "find", ""]  # empty for a call that was not run


class BrowseError(JobError):
    """The message goes to the model, so it says what to try instead."""


class PageRef(Struct, frozen=True):
    url: str
    title: str
    snippet: str = ""


class Page(Struct, frozen=True):
    url: str  # after redirects
    status: int
    content_type: str
    title: str
    text: str | None  # None if it is not text. Link N reads `【N†words】`
    links: list[str]
    truncated: bool


class Visit(Struct, frozen=True, omit_defaults=True):
    """What one of gpt-oss's cursors stands for: enough to show it again, on any coordinator."""

    kind: Literal["page", "source", "search", "find"]
    url: str = ""
    title: str = ""
    query: str = ""  # of a search or a find
    hits: tuple[PageRef, ...] = ()


class CallResult(Struct, frozen=True, kw_only=True):
    text: str  # the tool message's content
    action: Action
    target: str = ""  # the query, URL or pattern
    failed: bool = False
    sources: tuple[PageRef, ...] = ()
    visit: Visit | None = None  # the next cursor, to pass with the conversation's later calls


def json_text(value: object) -> str:
    return json.encode(value).decode()

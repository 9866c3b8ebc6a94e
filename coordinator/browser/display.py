"""Pages laid out as gpt-oss saw them in training: numbered lines, with numbered links."""

import re
from dataclasses import dataclass
from itertools import accumulate

from coordinator.browser.links import LINK, host_of, inert, link, without_links
from coordinator.browser.results import BrowseError, Page, Source

_WIDTH = 80
_INDENT = 4
# What a line never splits: a link, or a word with its space.
_WORD = re.compile(rf"【\d+†[^】]*】 ?|[^ 【]{{1,{_WIDTH}}} ?|.")
_VIEW_CHARACTERS = 4000
_MAX_VIEW_CHARACTERS = 12_000
_MAX_MATCHES = 50
_MATCH_LINES = 4


@dataclass(frozen=True)
class Target:
    url: str
    line: int = 0


@dataclass(frozen=True)
class Display:
    heading: str
    lines: list[str]
    targets: list[Target]  # by link id

    def view(self, cursor: int, start: int, count: int) -> str:
        last = len(self.lines) - 1
        if start > last:
            raise BrowseError(f"`loc` is {start}, past the page's last line, {last}.")
        wanted = self.lines[start : start + count] if count > 0 else self.lines[start:]
        room = _MAX_VIEW_CHARACTERS if count > 0 else _VIEW_CHARACTERS
        shown = []
        for number, line in enumerate(wanted, start):
            shown.append(f"L{number}: {line}")
            if (room := room - len(shown[-1])) <= 0:
                break
        place = f"**viewing lines [{start} - {start + len(shown) - 1}] of {last}**"
        return "\n".join([f"[{cursor}] {self.heading}", place, "", *shown])


def page_display(page: Page, text: str) -> Display:
    home = host_of(page.url)

    def with_host(found: re.Match[str]) -> str:
        host = host_of(page.links[int(found[1])])
        return link(int(found[1]), found[2], "" if host == home else host)

    ending = "\n\n(The page goes on, but is too large to read further.)" if page.truncated else ""
    lines = _wrap(f"\nURL: {page.url}\n{LINK.sub(with_host, text)}{ending}")
    return Display(f"{page.title or home} ({page.url})", lines, [Target(u) for u in page.links])


def search_display(query: str, hits: tuple[Source, ...]) -> Display:
    entries = [
        f"  * {link(number, hit.title, host_of(hit.url))} {inert(hit.snippet)}"
        for number, hit in enumerate(hits)
    ]
    text = "\n".join(["", "# Search Results", "", *(entries or ["Nothing. Try other words."])])
    return Display(query, _wrap(text), [Target(hit.url) for hit in hits])


def find_display(page: Display, url: str, pattern: str) -> Display:
    """Case is ignored, and a match may run over the end of a line."""
    lines = [without_links(line) for line in page.lines]
    folded = [re.sub(r"\s+", " ", line.casefold()).lstrip() for line in lines]
    starts = list(accumulate(map(len, folded), initial=0))
    text, wanted = "".join(folded), " ".join(pattern.casefold().split())
    entries: list[str] = []
    targets: list[Target] = []
    number = 0
    while len(targets) < _MAX_MATCHES and (at := text.find(wanted, starts[number])) >= 0:
        while starts[number + 1] <= at:
            number += 1
        label = link(len(targets), f"match at L{number}")
        entries.append("\n".join([f"# {label}", *lines[number : number + _MATCH_LINES]]))
        targets.append(Target(url, max(number - _MATCH_LINES, 0)))
        number = min(number + _MATCH_LINES, len(lines))
    body = "\n\n".join(entries) or f"No `find` results for pattern: `{pattern}`"
    heading = f"Find results for text: `{pattern}` in `{page.heading}`"
    return Display(heading, body.split("\n"), targets)


def _wrap(text: str) -> list[str]:
    lines = []
    for paragraph in text.split("\n"):
        line = ""
        for word in _WORD.findall(paragraph) if len(paragraph) > _WIDTH else [paragraph]:
            if len(line) > _INDENT and len(line) + len(word) > _WIDTH:
                lines.append(line)
                line = ""
            line += word
        lines.append(line)
    return lines

"""Turns a download into a title, readable text and links."""

import re
from urllib.parse import urljoin

import trafilatura
from lxml import etree, html
from trafilatura.settings import Extractor
from w3lib.encoding import html_to_unicode

from coordinator.browser.fetch import Download
from coordinator.browser.links import escape_links, link
from coordinator.browser.results import Page

MAX_CHARACTERS = 200_000
_MAX_LINKS = 1000
_MAX_URL = 1000
_MAX_TITLE = 200
_HTML = ("text/html", "application/xhtml+xml")
_LOOKS_LIKE_HTML = re.compile(rb"<(?:!doctype html|html|head|body|title|p)[\s>]", re.IGNORECASE)
_NOT_TEXT = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f⸦⸽⸧\ufffe\uffff]")
# Links pass through trafilatura between rare signs. Its own Markdown would escape the text.
_ANCHOR = re.compile("⸦([0-9]{1,9})⸽([^⸦⸧]*)⸧?")
_MAX_LABEL = 200
_SHORT_PAGE = 1000
_INVISIBLE = ("script", "style", "template", "svg")


def extract(download: Download, as_source: bool = False) -> Page:
    title, text = "", None
    links: list[str] = []
    if (body := download.body) is not None:
        kind = download.content_type
        is_html = kind in _HTML or (not kind and bool(_LOOKS_LIKE_HTML.search(body[:1024])))
        _, decoded = html_to_unicode(f"charset={download.charset}", body)
        if kind or "\0" not in decoded[:1024]:
            text = escape_links(_NOT_TEXT.sub("", decoded).replace("\r\n", "\n"))
        if text is not None and is_html and not as_source:
            title, text, links = _read_html(text, download.url)
    truncated = download.truncated or len(text or "") > MAX_CHARACTERS
    text = text and text[:MAX_CHARACTERS]
    return Page(download.url, download.status, download.content_type, title, text, links, truncated)


def _read_html(source: str, url: str) -> tuple[str, str, list[str]]:
    parser = html.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True)
    try:
        tree = html.document_fromstring(source.encode(), parser)
    except etree.ParserError:  # there is no element in it
        return "", "", []
    etree.strip_elements(tree, *_INVISIBLE, with_tail=False)
    title = str(tree.xpath("string(//title)")).strip() or str(tree.xpath("string(//h1)"))
    targets = _mark_links(tree, url)
    links: dict[str, int] = {}

    def renumber(found: re.Match[str]) -> str:
        number, words = int(found[1]), found[2]
        if number >= len(targets) or len(links) >= _MAX_LINKS or not words.strip():
            return words
        label = words.strip().partition("\n")[0][:_MAX_LABEL]
        return words.replace(label, link(links.setdefault(targets[number], len(links)), label), 1)

    text = _NOT_TEXT.sub("", _ANCHOR.sub(renumber, escape_links(_main_text(tree))))
    return escape_links(" ".join(title.split())[:_MAX_TITLE]), text, list(links)


def _main_text(tree: html.HtmlElement) -> str:
    pieces = (str(piece) for body in tree.iter("body") for piece in body.itertext())
    everything = " ".join(" ".join(pieces).split())
    options = Extractor(output_format="txt", formatting=False)
    if len(everything) < _SHORT_PAGE:
        options.min_extracted_size = 1  # or a short article is passed over for the whole page
    return trafilatura.extract(tree, options=options) or everything


def _mark_links(tree: html.HtmlElement, url: str) -> list[str]:
    base = _absolute(url, str(tree.xpath("string(//base/@href)"))) or url
    targets: list[str] = []
    for anchor in list(tree.iter("a")):
        href = anchor.get("href", "").strip()
        if href[:1] not in ("", "#") and (target := _absolute(base, href)):
            # A link that is a whole card holds blocks, whose words must not run together.
            gap = " " if next(anchor.iter("div", "p", "h2", "h3"), None) is not None else ""
            words = _NOT_TEXT.sub("", gap.join(map(str, anchor.itertext())))
            del anchor[:]
            anchor.text = f"⸦{len(targets)}⸽{words}⸧" if words.strip() else words
            targets.append(target)
    return targets


def _absolute(base: str, href: str) -> str | None:
    try:
        url = urljoin(base, href)
    except ValueError:
        return None
    return url if url.startswith(("http://", "https://")) and len(url) <= _MAX_URL else None

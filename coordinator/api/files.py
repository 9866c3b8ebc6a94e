"""Gets an attachment's bytes from base64, a data URL or the web, and tells what they are."""

import asyncio
import base64
import re
from dataclasses import dataclass
from typing import Literal
from urllib.parse import unquote_to_bytes

from coordinator.api import limits
from coordinator.api.content import Attachment
from coordinator.browser.browser import browser_for
from coordinator.settings import Settings

Kind = Literal["image", "PDF", "file"]

_DATA_URL = re.compile(r"\s{0,20}data:([^,]{0,200}?)(; ?base64)?,", re.IGNORECASE)
_SCHEME = re.compile(r"\s{0,20}([a-z][a-z0-9+.-]{0,20}):", re.IGNORECASE)
_CHARSET = re.compile(r'; ?charset="?([\w.:-]+)', re.IGNORECASE)
_IMAGE = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP", re.DOTALL)
_PDF = re.compile(rb"(\xef\xbb\xbf)?\s{0,1000}%PDF-")
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
_MAX_ESCAPES = 500_000  # unquoting makes an object of each
_AS_BASE64 = "Send the file itself, as base64."


class Unusable(Exception):
    """Its message is the cause, then a full stop and the cure."""


@dataclass
class File:
    data: bytes
    kind: Kind
    charset: str


def declared_kind(attachment: Attachment) -> Kind:
    """Clients also send a PDF as an `image_url`, and an image as a file."""
    media_type = _media_type(attachment).lower()
    if "pdf" in media_type:
        return "PDF"
    if attachment.is_image or (media_type.startswith("image/") and "svg" not in media_type):
        return "image"
    return "file" if media_type else "PDF"


class FileReader:
    """One request's. It keeps downloads, which a response's later rounds need again."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._downloads: dict[str, tuple[str, bytes]] = {}

    async def read(self, attachment: Attachment) -> File:
        """Raises Unusable, or JobError for a download."""
        source, media_type = attachment.source, _media_type(attachment)
        if source is None:
            raise Unusable(f"it has no data, and Tutti stores no files. {_AS_BASE64}")
        scheme = found[1].lower() if (found := _SCHEME.match(source)) else ""
        if scheme in ("http", "https"):
            media_type, data = await self._download(source.strip())
        elif not scheme or _DATA_URL.match(source):
            data = await asyncio.to_thread(_decoded, source)
        else:
            raise Unusable(f"it is not base64, a data URL or an http(s) URL. {_AS_BASE64}")
        if not data:
            raise Unusable("it is empty")
        charset = found[1] if (found := _CHARSET.search(media_type)) else "utf-8"
        return File(data, _kind(data, attachment, media_type), charset)

    async def _download(self, url: str) -> tuple[str, bytes]:
        if not self._settings.fetch_urls:
            cure = "Send it as base64, or start the coordinator with --fetch-urls."
            raise Unusable(f"this server does not fetch URLs. {cure}")
        if url not in self._downloads:
            used = sum(len(data) for _, data in self._downloads.values())
            most = min(limits.MAX_TOTAL_ATTACHMENT_BYTES - used, limits.MAX_DOWNLOAD_BYTES)
            self._downloads[url] = await browser_for(self._settings).download(url, most)
        return self._downloads[url]


def _media_type(attachment: Attachment) -> str:
    found = _DATA_URL.match(attachment.source or "")
    return found[1] if found else attachment.media_type[:200]


def _kind(data: bytes, attachment: Attachment, media_type: str) -> Kind:
    """The content wins, as clients label files by their names, or all alike."""
    if _IMAGE.match(data):
        return "image"
    if _PDF.match(data) or "pdf" in media_type.lower():
        return "PDF"
    return "image" if declared_kind(attachment) == "image" else "file"


def _decoded(source: str) -> bytes:
    if source.count("%") > _MAX_ESCAPES:
        raise Unusable(f"it has over {_MAX_ESCAPES:,} percent escapes. {_AS_BASE64}")
    if head := _DATA_URL.match(source):
        source = source[head.end() :]
        if not head[2]:
            return unquote_to_bytes(source)
        if head := _DATA_URL.match(source):  # a client put its prefix before a whole data URL
            source = source[head.end() :]
    # Encoders differ in their alphabet, line breaks and padding, and some escape it for a URL.
    letters = unquote_to_bytes(source).translate(_STANDARD_ALPHABET, b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)
    except ValueError:
        raise Unusable(f"it is not valid base64. {_AS_BASE64}") from None

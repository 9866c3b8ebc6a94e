"""Decodes a page as a web browser would."""

import codecs
import re

import charset_normalizer
import webencodings

_DECLARED = re.compile(
    rb"""<(?:meta\s[^>]*?charset|\?xml\s[^>]*?encoding)\s*=\s*["']?\s*([\w:.-]+)""", re.IGNORECASE
)
_COMMENT = re.compile(rb"<!--.*?-->", re.DOTALL)
_HEAD_BYTES = 8192
_BOMS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
# On the web these names mean supersets of Python's codecs.
_SUPERSETS = {"shift_jis": "cp932", "gbk": "gb18030", "euc-kr": "cp949", "big5": "big5hkscs"}


def decode(body: bytes, header_charset: str | None, is_markup: bool) -> str:
    """A byte order mark wins, then the header, then the page's own word, and last a guess."""
    codec = (
        next((name for mark, name in _BOMS.items() if body.startswith(mark)), None)
        or _codec(header_charset or "")
        or (_declared(body) if is_markup else None)
        or _guess(body)
    )
    return body.decode(codec, "replace")


def _codec(label: str) -> str | None:
    encoding = webencodings.lookup(label)
    if encoding is None or encoding.name in ("replacement", "x-user-defined"):
        return None
    return _SUPERSETS.get(encoding.name, encoding.codec_info.name)


def _declared(body: bytes) -> str | None:
    found = _DECLARED.search(_COMMENT.sub(b"", body[:_HEAD_BYTES]))
    codec = _codec(found[1].decode()) if found else None
    # The declaration was just read as ASCII, so the page cannot be in UTF-16.
    return "utf-8" if codec and codec.startswith("utf-16") else codec


def _guess(body: bytes) -> str:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(body)  # the cap may have cut a character
    except UnicodeDecodeError:
        best = charset_normalizer.from_bytes(body, preemptive_behaviour=False).best()
        return best.encoding if best else "cp1252"
    return "utf-8"

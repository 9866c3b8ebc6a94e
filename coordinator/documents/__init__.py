"""Reads PDFs and text files in child processes, so that a bad file costs only its own request."""

import asyncio
import hashlib

from cachetools import RRCache
from msgspec import Struct

from tutti_proto.ipc import Crashed, JobError
from tutti_proto.ipc.pool import Pool

_POOL = Pool("coordinator.documents.reader", size=2, cpu_seconds=60, memory=2**31, quiet=True)
_CACHE_BYTES, _PAGE_BYTES = 128 * 2**20, 256


class Page(Struct):
    text: str
    scanned: bool = False
    image: bytes = b""  # a JPEG of a scanned page, if it was asked for


def _size(result: list[Page] | str) -> int:
    pages = [Page(result)] if isinstance(result, str) else result
    return sum(_PAGE_BYTES + len(page.text) + len(page.image) for page in pages)


# Each turn sends all earlier files again. Eviction is random, because with LRU a history that is
# just too large would miss every time.
_results: RRCache[tuple[object, ...], list[Page] | str] = RRCache(_CACHE_BYTES, getsizeof=_size)


async def read_pdf(data: bytes, max_scans: int, salt: str) -> list[Page]:
    """With a `max_scans` of 0, scanned pages are only marked. Raises JobError."""
    return await _read("read_pdf", data, max_scans, salt)


async def read_text(data: bytes, charset: str, salt: str) -> str:
    """Raises JobError."""
    return (await _read("read_text", data, charset, salt))[0].text


async def _read(function: str, data: bytes, option: object, salt: str) -> list[Page]:
    key = (function, (await asyncio.to_thread(hashlib.sha256, data)).digest(), option, salt)
    if (result := _results.get(key)) is None:
        try:
            result = await _POOL.call_async(function, data, option, gives=list[Page])
        except Crashed:  # which may not be the file's fault, so it is not cached
            raise JobError("it crashed the reader") from None
        except JobError as error:
            result = str(error)
        if _size(result) <= _CACHE_BYTES:
            _results[key] = result
    if isinstance(result, str):
        raise JobError(result)
    return result

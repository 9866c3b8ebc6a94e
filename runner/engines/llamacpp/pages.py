"""Advice to Linux on the pages that hold the weights and the KV cache."""

import ctypes
import mmap
from pathlib import Path

_HUGE_PAGE_MODES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25


def has_huge_pages() -> bool:
    try:
        return "[never]" not in _HUGE_PAGE_MODES.read_text()
    except OSError:
        return False


def make_huge(address: int, size: int) -> None:
    """Each step reads all of the weights, and with small pages it misses the TLB every 4 KiB."""
    _advise(address, size, _MADV_HUGEPAGE)
    _advise(address, size, _MADV_COLLAPSE)  # before Linux 6.1 this fails, and the kernel gets to it


def release(address: int, size: int) -> None:
    """llama.cpp zeroes the whole pool, which makes it resident. Linux can zero it on first use."""
    _advise(address, size, mmap.MADV_DONTNEED)


def _advise(address: int, size: int, advice: int) -> None:
    skipped = -address % mmap.PAGESIZE
    if (size := (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(size), advice)

"""Sizes as people write them, in flags and in cards."""

import re

_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) *([KMGT])(?:i?B)?", re.IGNORECASE)


def size_in_bytes(text: str) -> int:
    if not (match := _SIZE.fullmatch(text.strip())) or not float(match[1]):
        raise ValueError("write a size with its unit, such as 512M or 12G")
    return int(float(match[1]) * 1024 ** (1 + "KMGT".index(match[2].upper())))

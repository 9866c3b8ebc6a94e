"""Tokens' positions. With M-RoPE, an image takes fewer positions than cells."""

from collections.abc import Sequence
from typing import NamedTuple


class PlacedImage(NamedTuple):
    start: int  # indexes into its sequence's tokens
    end: int
    next_position: int  # of the token after it


def position(images: Sequence[PlacedImage], index: int) -> int:
    """Within an image, this is only an upper bound."""
    for image in reversed(images):
        if image.end <= index:
            return image.next_position + index - image.end
    return index

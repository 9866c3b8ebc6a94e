"""Decodes an image file into upright RGB pixels. This runs in a child process."""

import io
import math
from contextlib import suppress

from PIL import Image, ImageOps, UnidentifiedImageError

from tutti_proto.ipc import JobError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_PIXELS = 250_000_000  # phones make up to 200 million
# A larger image is scaled down: no model takes more.
SCALED_PIXELS, SCALED_SIDE = 2048 * 2048, 16_384
LOW_DETAIL_SIDE = 512


def decode(data: bytes, low_detail: bool = False) -> tuple[int, int, bytes]:
    """The width, height and pixels. Raises JobError, whose message starts with "it"."""
    Image.MAX_IMAGE_PIXELS = None  # Pillow's own limit is below ours
    try:
        image = _load(data, LOW_DETAIL_SIDE if low_detail else SCALED_SIDE)
    except JobError:
        raise
    except UnidentifiedImageError:
        raise JobError("it is damaged, or not a PNG, JPEG, WebP or GIF file") from None
    except Exception as error:  # Pillow's decoders raise many types
        raise JobError(f"it is damaged ({error!s:.100})") from None
    return image.width, image.height, image.tobytes()


def _load(data: bytes, side: int) -> Image.Image:
    """An animation gives its first frame."""
    image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
    width, height = image.size
    if width * height > MAX_PIXELS:
        raise JobError(f"it has {width} by {height} pixels > {MAX_PIXELS:,} maximum")
    image.draft(None, _scaled(image.size, side))  # a JPEG can be decoded at a smaller size
    image.load()
    with suppress(Exception):  # damaged metadata must not cost the picture
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):
        image = image.point(lambda value: value / 257)  # `convert` would clip 16 bits to 8
    mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    image = image.resize(_scaled(image.size, side), Image.Resampling.LANCZOS, reducing_gap=2)
    # Dropping the alpha channel would turn dark text on a clear ground all black.
    opaque = Image.new("RGB", image.size, "white")
    opaque.paste(image, mask=image if mode == "RGBA" else None)
    return opaque


def _scaled(size: tuple[int, int], side: int) -> tuple[int, int]:
    width, height = size
    scale = min(1, math.sqrt(SCALED_PIXELS / (width * height)), side / max(size))
    return max(1, round(width * scale)), max(1, round(height * scale))

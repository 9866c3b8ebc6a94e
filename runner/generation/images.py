"""Turns a request's image files into prompt tokens, or into notes if they cannot be used."""

import hashlib
import threading

import numpy as np
from cachetools import RRCache, cached

from runner.engines.interface import Image, MediaSpan, Vision
from runner.errors import InvalidRequest
from tutti_proto import generation_pb2 as pb
from tutti_proto.ipc import Crashed, JobError
from tutti_proto.ipc.pool import Pool

_POOL = Pool("runner.generation.image_decoder", size=2, cpu_seconds=20, memory=2**31, quiet=True)
_CACHE_BYTES, _ENTRY_BYTES = 256 * 2**20, 4096
_CURE = "Replace or remove it."


class ImageProcessor:
    """The `ImageLoader` of one request."""

    def __init__(self, vision: Vision | None, salt: str) -> None:
        self.warnings: dict[str, None] = {}  # an ordered set
        self._vision, self._salt = vision, salt

    def __call__(self, file: pb.Image) -> tuple[list[int], list[MediaSpan]] | str:
        try:
            if not self._vision:
                raise InvalidRequest("this model reads only text. Remove it, or ask another model.")
            image = _decode(file.data, file.low_detail, self._salt)
            if not isinstance(image, str):
                return self._vision.tokenize(image)
            problem = image
        except Crashed:
            problem = "it crashed the decoder"
        except InvalidRequest as error:
            problem = str(error).removeprefix("Could not process image: ")
        cause, _, cure = problem.partition(". ")
        kind = "PDF" if file.from_pdf else "image"
        if file.required:
            # Claude Code matches this wording, drops the attachment and goes on.
            message = f"Could not process {kind}: {cause}. {cure or _CURE}"
            raise InvalidRequest(message, "messages")
        note = f"{'A PDF page' if file.from_pdf else 'An image'} was left out: {cause}."
        self.warnings[note] = None
        return f"[{note}]"


def _key(data: bytes, low_detail: bool, salt: str) -> tuple[bytes, bool, str]:
    return hashlib.sha256(data).digest(), low_detail, salt


def _size(image: Image | str) -> int:
    return _ENTRY_BYTES + (0 if isinstance(image, str) else image.pixels.nbytes)


# Each turn sends all earlier images again. Eviction is random, because with LRU a history that is
# just too large would miss every time.
@cached(RRCache(_CACHE_BYTES, getsizeof=_size), key=_key, condition=threading.Condition())
def _decode(data: bytes, low_detail: bool, salt: str) -> Image | str:
    """The image, or why there is none. A crash may not be the file's fault, so it is not cached."""
    try:
        width, height, pixels = _POOL.call("decode", data, low_detail, gives=tuple[int, int, bytes])
    except Crashed:
        raise
    except JobError as error:
        return str(error)
    digest = hashlib.sha256(f"{width} {height} {low_detail} ".encode())
    digest.update(pixels)
    array = np.frombuffer(pixels, np.uint8).reshape(height, width, 3)
    return Image(array, digest.digest(), low_detail)

"""A model's image input: an image's tokens in a prompt, and the embeddings of its tiles."""

import hashlib
import json
import logging
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import mlx.core as mx
import PIL.Image
from cachetools import LRUCache
from mlx.utils import tree_flatten

from runner.engines.interface import Image, MediaSpan
from runner.engines.mlx.device import on_cpu
from runner.engines.mlx.model import ImageEmbeddings, MlxModel, one_line
from runner.engines.tokenizer import Tokenizer
from runner.errors import InvalidRequest

if TYPE_CHECKING:
    from runner.engines.mlx.encoders import Encoder

log = logging.getLogger(__name__)

_FAMILIES = {  # by `model_type`
    "idefics3": "idefics3",
    "smolvlm": "idefics3",
    "qwen3_5": "qwen3_5",
    "qwen3_5_moe": "qwen3_5",
    "gemma4": "gemma4",
}
_IMAGES_IN_PROGRESS = 4  # prompts take turns, a tile at a time


class _Tile(NamedTuple):
    image: Image
    number: int


def load_vision(path: Path, model: MlxModel, tokenizer: Tokenizer) -> "MlxVision | None":
    """None if the model reads only text. So does one whose files for images are of no use."""
    if not model.config.get("vision_config"):
        return None
    try:
        if (kind := model.config["model_type"]) not in _FAMILIES:
            raise ValueError(f"images are not supported for {kind}")
        settings = _processor_settings(path)
        from runner.engines.mlx.encoders import load_encoder  # mlx-vlm is slow to import

        return MlxVision(load_encoder(_FAMILIES[kind], path, settings, model, tokenizer))
    except Exception as error:  # mlx-vlm raises whatever a bad file happens to cause
        log.warning(
            "%s reads only text on MLX (%s). For images, download all of it again, "
            "or use --engine llamacpp.",
            path,
            one_line(error),
        )
        return None


def _processor_settings(path: Path) -> dict[str, Any]:
    """transformers 5 nests them in the processor's file. Before, they had one of their own."""
    combined = path / "processor_config.json"
    nested = combined.exists() and json.loads(combined.read_bytes()).get("image_processor")
    return dict(nested or json.loads((path / "preprocessor_config.json").read_bytes()))


class MlxVision:
    def __init__(self, encoder: "Encoder") -> None:
        if any(module is None for module in encoder.modules):
            raise ValueError("its vision encoder has no weights")
        if encoder.image_token not in encoder.layout(512, 512, low_detail=True):
            raise ValueError("its tokenizer has no token for images")
        for module in encoder.modules if on_cpu() else ():
            module.set_dtype(mx.float32)  # half precision is emulated
        parameters = [module.parameters() for module in encoder.modules]
        weights = list(dict(tree_flatten(parameters)).values())
        mx.eval(weights)
        self.weight_bytes = sum(weight.nbytes for weight in weights)
        self._encoder, self.mrope = encoder, encoder.mrope
        self._tiles: LRUCache[bytes, Any] = LRUCache(_IMAGES_IN_PROGRESS)

    def tokenize(self, image: Image) -> tuple[list[int], list[MediaSpan]]:
        """No pixel is read, since each turn of a chat brings all of its images again."""
        height, width, _ = image.pixels.shape
        try:
            tokens = self._encoder.layout(height, width, image.low_detail)
        except ValueError as error:
            raise InvalidRequest(
                f"Could not process image: the model cannot take {width} by {height} pixels "
                f"({error}). Send it in another size.",
                "messages",
            ) from error
        spans: list[MediaSpan] = []
        end = 0
        for token, run in groupby(tokens):
            start, end = end, end + len(list(run))
            if token == self._encoder.image_token:
                digest = hashlib.sha256(b"%b %d" % (image.digest, len(spans))).digest()
                spans.append(MediaSpan(start, end, digest, _Tile(image, len(spans))))
        return tokens, spans

    def encode(self, span: MediaSpan) -> ImageEmbeddings:
        """On the engine's thread only."""
        image, number = span.data
        tiles = self._tiles.pop(image.digest, None) or self._encoder.preprocess(
            PIL.Image.fromarray(image.pixels), image.low_detail
        )
        if number + 1 < len(tiles):
            self._tiles[image.digest] = tiles
        embeddings = self._encoder.encode(tiles[number])
        if (count := len(embeddings.vectors)) != span.end - span.start:
            raise ValueError(f"the image's encoder gave {count} of {span.end - span.start} tokens")
        return embeddings

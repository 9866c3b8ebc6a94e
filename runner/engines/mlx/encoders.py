"""Each family's image processor and vision encoder, from mlx-vlm."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import mlx.core as mx
import PIL.Image
from mlx_vlm.models.gemma4 import processing_gemma4
from mlx_vlm.models.idefics3.processing_idefics3 import get_image_prompt_string
from mlx_vlm.models.qwen3_vl.processing_qwen3_vl import Qwen3VLImageProcessor
from mlx_vlm.utils import load_model
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from runner.engines.mlx.model import ImageEmbeddings, MlxModel
from runner.engines.tokenizer import Span, Tokenizer

_QWEN_MAX_TOKENS = 4096  # as on llama.cpp; the model's own limit is four times as many
_QWEN_LOW_DETAIL_PIXELS = 512 * 512
_GEMMA_LOW_DETAIL_TOKENS = 70  # the least that it was trained on


class Encoder(Protocol):
    modules: Sequence[Any]  # all that have weights
    image_token: int
    mrope: bool  # an image takes fewer positions than tokens

    def layout(self, height: int, width: int, low_detail: bool) -> list[int]:
        """An image's tokens. Each run of `image_token` is a tile. Raises ValueError."""

    def preprocess(self, image: PIL.Image.Image, low_detail: bool) -> Sequence[Any]:
        """What `encode` takes, for each tile."""

    def encode(self, tile: Any) -> ImageEmbeddings: ...


def load_encoder(
    family: str, path: Path, settings: dict[str, Any], model: MlxModel, tokenizer: Tokenizer
) -> Encoder:
    """Weights are read when first used, so those of mlx-vlm's own text model never are."""
    whole = load_model(path, lazy=True, trust_remote_code=False)
    if family == "idefics3":
        return _Idefics3(whole, settings, tokenizer)
    return _Qwen35(whole, settings, model) if family == "qwen3_5" else _Gemma4(whole, settings)


class _Idefics3:
    """Square tiles in rows and columns, and then the whole image as one more."""

    mrope = False

    def __init__(self, whole: Any, settings: dict[str, Any], tokenizer: Tokenizer) -> None:
        self.modules: Sequence[Any] = whole.vision_model, whole.connector
        self.image_token: int = whole.config.image_token_id
        self._processor, self._tokenizer = Idefics3ImageProcessorPil(**settings), tokenizer
        vision = whole.config.vision_config
        self._tile_tokens = (
            vision.image_size // vision.patch_size // whole.config.scale_factor
        ) ** 2

    def layout(self, height: int, width: int, low_detail: bool) -> list[int]:
        options = self._options(low_detail)
        _, rows, columns = self._processor.get_number_of_image_patches(height, width, options)
        markers = "<fake_token_around_image>", "<image>", "<global-img>"
        text = get_image_prompt_string(rows, columns, self._tile_tokens, *markers)
        return self._tokenizer.encode([Span(text)])

    def preprocess(self, image: PIL.Image.Image, low_detail: bool) -> Sequence[Any]:
        batch = self._processor([image], do_pad=False, **self._options(low_detail))
        return list(batch["pixel_values"][0])

    def encode(self, tile: Any) -> ImageEmbeddings:
        tower, connector = self.modules
        pixels = mx.array(tile, tower.post_layernorm.weight.dtype).transpose(1, 2, 0)[None]
        patches, *_ = tower(pixels, output_hidden_states=True)
        return ImageEmbeddings(connector(patches)[0])

    def _options(self, low_detail: bool) -> dict[str, bool]:
        return {"do_image_splitting": False} if low_detail else {}


class _Qwen35:
    """One grid of tokens, whose positions are their rows and columns."""

    mrope = True

    def __init__(self, whole: Any, settings: dict[str, Any], model: MlxModel) -> None:
        config = whole.config
        self.modules: Sequence[Any] = [whole.vision_tower]
        self.image_token: int = config.image_token_id
        self._begin, self._end = config.vision_start_token_id, config.vision_end_token_id
        self._processor = processor = Qwen3VLImageProcessor(**settings)
        token_pixels = (processor.patch_size * processor.merge_size) ** 2
        processor.max_pixels = min(processor.max_pixels, _QWEN_MAX_TOKENS * token_pixels)
        model.use_mrope(config.text_config.rope_parameters["mrope_section"])

    def layout(self, height: int, width: int, low_detail: bool) -> list[int]:
        count = self._processor.num_image_tokens(height, width, **self._options(low_detail))
        return [self._begin, *[self.image_token] * count, self._end]

    def preprocess(self, image: PIL.Image.Image, low_detail: bool) -> Sequence[Any]:
        return [self._processor([image], **self._options(low_detail))]

    def encode(self, tile: Any) -> ImageEmbeddings:
        [tower], grid = self.modules, tile["image_grid_thw"]
        pixels = mx.array(tile["pixel_values"], tower.patch_embed.proj.weight.dtype)
        vectors, _ = tower(pixels, mx.array(grid))
        index, columns = mx.arange(len(vectors)), int(grid[0, 2]) // self._processor.merge_size
        return ImageEmbeddings(vectors, mx.stack([index * 0, index // columns, index % columns]))

    def _options(self, low_detail: bool) -> dict[str, int]:
        most = min(_QWEN_LOW_DETAIL_PIXELS, self._processor.max_pixels)
        return {"max_pixels": most} if low_detail else {}


class _Gemma4:
    """One grid of tokens. In the larger models they all attend to each other."""

    mrope = False

    def __init__(self, whole: Any, settings: dict[str, Any]) -> None:
        config = whole.config
        self.modules: Sequence[Any] = whole.vision_tower, whole.embed_vision
        self.image_token: int = config.image_token_id
        self._begin, self._end = config.boi_token_id, config.eoi_token_id
        self._processor = processing_gemma4.Gemma4ImageProcessor(**settings)
        self._scale = config.text_config.hidden_size**0.5
        self._bidirectional = config.text_config.use_bidirectional_attention == "vision"

    def layout(self, height: int, width: int, low_detail: bool) -> list[int]:
        patch, pooled = self._processor.patch_size, self._processor.pooling_kernel_size
        height, width = processing_gemma4.get_aspect_ratio_preserving_size(
            height, width, patch, self._max_tokens(low_detail) * pooled**2, pooled
        )
        count = height * width // (patch * pooled) ** 2
        return [self._begin, *[self.image_token] * count, self._end]

    def preprocess(self, image: PIL.Image.Image, low_detail: bool) -> Sequence[Any]:
        batch, _ = self._processor([image], max_soft_tokens=self._max_tokens(low_detail))
        return [batch["pixel_values"]]

    def encode(self, tile: Any) -> ImageEmbeddings:
        tower, projector = self.modules
        vectors = projector(tower(mx.array(tile)))[0]
        # mlx-lm scales all embeddings, as only those of text should be.
        return ImageEmbeddings(vectors / self._scale, bidirectional=self._bidirectional)

    def _max_tokens(self, low_detail: bool) -> int:
        most: int = self._processor.max_soft_tokens
        return min(most, _GEMMA_LOW_DETAIL_TOKENS) if low_detail else most

"""Images through libmtmd: their tokens in a prompt, and their embeddings in a sequence."""

import ctypes
import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from cachetools import LRUCache
from llama_cpp import mtmd_cpp as mtmd

from runner.engines.interface import Chunk, Image, MediaSpan
from runner.engines.llamacpp import native
from runner.engines.llamacpp.context import Context
from runner.engines.llamacpp.positions import PlacedImage
from runner.errors import InvalidRequest

_OVERVIEW = "<global-img>"  # Idefics3 tiles even a small image, and puts all of it after this
_IMAGES_IN_PROGRESS = 4  # prompts take turns, a tile at a time
_HUGE_SIDE = 8192  # pixels: more than any encoder takes


class _Chunks:
    """An image as libmtmd lays it out: chunks of text, and tiles."""

    def __init__(self, context: int, image: Image, counting: bool) -> None:
        """If only `counting` tokens, no pixel is resized, and nothing can be encoded."""
        height, width, _ = image.pixels.shape
        bytes_ = ctypes.POINTER(ctypes.c_uint8)
        data = None if counting else np.ascontiguousarray(image.pixels).ctypes.data_as(bytes_)
        self._chunks = mtmd.mtmd_input_chunks_init()
        bitmap, marker = mtmd.mtmd_bitmap_init(width, height, data), mtmd.mtmd_default_marker()
        text = mtmd.mtmd_input_text(marker, len(marker), False, True)
        status = mtmd.mtmd_tokenize(context, self._chunks, text, (ctypes.c_void_p * 1)(bitmap), 1)
        mtmd.mtmd_bitmap_free(bitmap)
        if status:
            raise InvalidRequest(
                f"Could not process image: the model cannot take {width} by {height} pixels "
                f"({native.last_failure()}). Send it in another size.",
                "messages",
            )

    def __iter__(self) -> Iterator[int]:
        count = mtmd.mtmd_input_chunks_size(self._chunks)
        return (mtmd.mtmd_input_chunks_get(self._chunks, index) for index in range(count))

    def __del__(self) -> None:
        mtmd.mtmd_input_chunks_free(self._chunks)


class LlamaVision:
    def __init__(
        self,
        projector: Path,
        model: int,
        markers: Mapping[str, int],
        batch_size: int,
        threads: int,
        on_gpu: bool,
    ) -> None:
        """Raises LoadError."""
        mtmd.mtmd_helper_log_set(native.log_callback, None)
        params = mtmd.mtmd_context_params_default()
        params.n_threads, params.print_timings = threads, False
        params.use_gpu = params.warmup = on_gpu  # a card's lack of memory should show at load
        self._context = _open(projector, model, params)
        self._non_causal = mtmd.mtmd_decode_use_non_causal(self._context, None)
        # Such an image must fit one batch, or llama.cpp aborts.
        if self._non_causal and self._tokens_of_square(_HUGE_SIDE) > batch_size:
            if self._tokens_of_square(1) > batch_size:
                params.image_min_tokens = 1
            params.image_max_tokens = batch_size
            mtmd.mtmd_free(self._context)
            self._context = _open(projector, model, params)
        self._batch_size = batch_size
        self._overview = markers.get(_OVERVIEW)
        self._preprocessed: LRUCache[bytes, _Chunks] = LRUCache(_IMAGES_IN_PROGRESS)
        self._encoded = b""

    def _tokens_of_square(self, side: int) -> int:
        """In its largest tile."""
        image = Image(np.broadcast_to(np.uint8(0), (side, side, 3)), b"")
        chunks = _Chunks(self._context, image, counting=True)
        return max(map(mtmd.mtmd_input_chunk_get_n_tokens, chunks))  # type: ignore[no-any-return]

    def tokenize(self, image: Image) -> tuple[list[int], list[MediaSpan]]:
        tokens: list[int] = []
        spans: list[MediaSpan] = []
        chunks = _Chunks(self._context, image, counting=True)
        for index, chunk in enumerate(chunks):
            count = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
            if _is_text(chunk):
                text = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.c_size_t())[:count]
                if image.low_detail and self._overview in text:
                    tokens, spans, text = [], [], text[text.index(self._overview) - 1 :]
                tokens += text
                continue
            if self._non_causal and count > self._batch_size:
                raise InvalidRequest(
                    f"Could not process image: its {count} tokens must fit in one batch. "
                    "Raise the node's --batch-size.",
                    "messages",
                )
            digest = hashlib.sha256(b"%b %d" % (image.digest, index)).digest()
            spans.append(MediaSpan(len(tokens), len(tokens) + count, digest, (image, index)))
            tokens += [0] * count
        return tokens, spans

    def evaluate(self, context: Context, chunk: Chunk, span: MediaSpan) -> bool:
        """Encode a span into its sequence. False means that the KV cache is full, and unchanged."""
        image, index = span.data
        if image.digest not in self._preprocessed:
            self._preprocessed[image.digest] = _Chunks(self._context, image, counting=False)
        chunks = self._preprocessed[image.digest]  # which own the tile
        tile, *rest = list(chunks)[index:]
        if self._encoded != span.digest:  # the same span comes again once room has been made
            self._encoded = b""
            if mtmd.mtmd_encode_chunk(self._context, tile):
                raise RuntimeError(f"the image's encoder failed: {native.last_failure()}")
            self._encoded = span.digest

        # A large image takes several batches, and the cache may fill between them.
        undoable = len(chunk.tokens) <= self._batch_size or context.trims_anywhere
        before = None if undoable or not chunk.start else context.save(chunk.sequence)
        start, end = context.position(chunk.sequence, chunk.start), ctypes.c_int32()
        status = mtmd.mtmd_helper_decode_image_chunk(
            *(self._context, context.pointer, tile, mtmd.mtmd_get_output_embd(self._context)),
            *(start, chunk.sequence, self._batch_size, end),
            *(mtmd.mtmd_helper_post_decode_callback(), None),
        )
        if status == 0:
            context.add_image(chunk.sequence, PlacedImage(span.start, span.end, end.value))
            if all(map(_is_text, rest)):
                del self._preprocessed[image.digest]
            return True
        reason = native.last_failure()
        if status != native.KV_FULL or not (
            before is None or context.restore(chunk.sequence, before)
        ):
            raise RuntimeError(f"llama.cpp failed on an image: {reason}")
        context.truncate(chunk.sequence, chunk.start)
        return False

    def close(self) -> None:
        mtmd.mtmd_free(self._context)


def _is_text(chunk: int) -> bool:
    return bool(mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT)


def _open(projector: Path, model: int, params: Any) -> int:
    context: int | None = mtmd.mtmd_init_from_file(os.fsencode(projector), model, params)
    if not context:
        raise native.LoadError(native.last_failure())
    if not mtmd.mtmd_support_vision(context):
        mtmd.mtmd_free(context)
        raise native.LoadError("it has no vision encoder")
    return context

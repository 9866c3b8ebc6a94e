"""Moving sequences between llama.cpp's KV cache and the layout of `kv_layout`.

llama.cpp reads and writes only whole sequences. So a range of cells is lent to a spare sequence
to be read, and is written into the spare one and then handed on. Neither copies a cell.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.engines import kv_layout
from runner.engines.interface import LayoutError, Tensors
from runner.engines.kv_layout import INT32, Attention, Part, Spec
from runner.engines.llamacpp.context import Context, State
from runner.engines.llamacpp.positions import PlacedImage, position
from runner.engines.llamacpp.state_blob import (
    EXTRA_WORDS,
    AttentionSection,
    BlobFormat,
    Cells,
    Matrix,
)

log = logging.getLogger(__name__)

# The architectures whose keys are known to be MLX's, and whether their GGUFs interleave RoPE's
# pairs. llama.cpp cannot tell that: some models have them interleaved in Hugging Face too.
_INTERLEAVED = {"llama": True, "smollm3": True} | dict.fromkeys(
    ("qwen2", "qwen3", "qwen3moe", "gpt-oss"), False
)
_PRIVATE = "llamacpp."
# For each token: its cell's labels, and then, if it ends an image, that one's tokens and positions.
_POSITIONS = f"{_PRIVATE}positions"
_LABELS = 1 + EXTRA_WORDS


class Heads(NamedTuple):
    """How a model's rows of keys and values become tensors."""

    prefix: str = _PRIVATE
    number: int = 1
    interleaved: bool = False

    @classmethod
    def of(cls, architecture: str, number: int, long_rope_cells: int | None = None) -> "Heads":
        if long_rope_cells:  # the pool's size chooses LongRoPE's frequencies
            return cls(f"{_PRIVATE}{long_rope_cells}.")
        if architecture in _INTERLEAVED:
            return cls("", number, _INTERLEAVED[architecture])
        return cls()


class _Layers:
    """The tensors of one section's cells."""

    def __init__(self, section: AttentionSection, attention: Attention, heads: Heads) -> None:
        def named(part: Part, matrices: list[Matrix]) -> dict[str, Matrix]:
            return {
                heads.prefix + kv_layout.name(attention, layer, part): matrix
                for layer, matrix in enumerate(matrices)
            }

        keys = named("keys", section.keys)
        self._matrices = keys | named("values", section.values)
        self._heads, self._interleaved = heads.number, set(keys if heads.interleaved else ())

    def specs(self, count: int) -> dict[str, Spec]:
        return {
            name: Spec((count, self._heads, matrix.width // self._heads), matrix.dtype)
            for name, matrix in self._matrices.items()
        }

    def tensors(self, cells: Cells, order: NDArray[np.intp]) -> Tensors:
        tensors = {}
        for name, rows in zip(self._matrices, cells.matrices, strict=True):
            tensor = np.ascontiguousarray(rows[order]).reshape(len(order), self._heads, -1)
            if name in self._interleaved:
                tensor = np.concatenate([tensor[..., 0::2], tensor[..., 1::2]], axis=-1)
            tensors[name] = tensor
        return tensors

    def cells(self, labels: NDArray[Any], tensors: Tensors) -> Cells:
        matrices = []
        for name in self._matrices:
            tensor = tensors[name]
            if name in self._interleaved:
                tensor = np.stack(np.split(tensor, 2, axis=-1), axis=-1)
            matrices.append(tensor.reshape(len(labels), -1))
        return Cells(labels, matrices)


class Exporter:
    def __init__(self, context: Context, spare: int, heads: Heads) -> None:
        """Learns the format from sequence 0, which holds a few tokens. Raises LayoutError."""
        self._context, self._spare = context, spare
        blobs = context.save(0, whole=True), context.save(0), context.save(spare)
        self._format = BlobFormat(*blobs, has_window=context.window > 0)
        full, window, recurrent = self._format.full, self._format.window, self._format.recurrent
        if window and window.extra_words:
            raise LayoutError("its sliding window has positions of several dimensions")
        self._labelled = bool(full and full.extra_words)
        self._full = _Layers(full, "full", heads) if full else None
        self._window = _Layers(window, "window", heads) if window else None
        self._state = {
            f"{_PRIVATE}state.{index}": Spec((1, matrix.width), matrix.dtype)
            for index, matrix in enumerate(recurrent.matrices if recurrent else ())
        }

    def export_tokens(self, sequence: int, start: int, end: int) -> Tensors:
        if not self._full:
            return {}
        context = self._context
        # Cells are chosen by position, which with M-RoPE is the same for all of an image.
        images = context.images(sequence) if self._labelled else ()
        first = next((image.start for image in images if image.start < start < image.end), start)
        last = next((image.end for image in images if image.start < end < image.end), end)
        with self._spare_sequence() as spare:
            context.share_cells(sequence, spare, position(images, first), position(images, last))
            if self._state:  # that has shared the recurrent state too, which may be far larger
                self.drop_state(spare)
            cells = self._format.read_tokens(context.save(spare, whole=True))
        if len(cells.labels) != last - first:
            raise LayoutError(f"llama.cpp lacks some of the tokens from {start} to {end}")
        order = _in_order(cells)[start - first : end - first]
        tensors = self._full.tensors(cells, order)
        if self._labelled:
            sizes = np.zeros((end - start, 2), INT32)
            for image in images:
                if start < image.end <= end:
                    extent = image.next_position - position(images, image.start)
                    sizes[image.end - 1 - start] = image.end - image.start, extent
            tensors[_POSITIONS] = np.hstack([cells.labels[order], sizes])
        return tensors

    def import_tokens(self, sequence: int, start: int, end: int, tensors: Tensors) -> bool:
        """False means that the KV cache is full, and nothing has changed."""
        specs = self._full.specs(end - start) if self._full else {}
        if self._labelled:
            specs[_POSITIONS] = Spec((end - start, _LABELS + 2), INT32)
        tensors = kv_layout.conform(tensors, specs)
        if not self._full:
            return True
        labels, images = np.arange(start, end)[:, None], list[PlacedImage]()
        if self._labelled:
            labels = tensors[_POSITIONS][:, :_LABELS]
            images = self._checked_images(sequence, start, tensors[_POSITIONS])
        blob = self._format.write_tokens(self._full.cells(labels, tensors))
        with self._spare_sequence() as spare:
            if not self._context.restore(spare, blob, whole=True):
                return False
            self._context.share_cells(spare, sequence, 0, -1)
        for image in images:
            self._context.add_image(sequence, image)
        return True

    def export_checkpoint(self, checkpoint: State, length: int) -> Tensors:
        cells, state = self._format.read_checkpoint(checkpoint)
        tensors = {name: rows.copy() for name, rows in zip(self._state, state, strict=True)}
        if self._window and cells:
            order, window = _in_order(cells), self._context.window
            oldest, newest = cells.labels[order[[0, -1]], 0]
            wanted = np.arange(length - kv_layout.window_tokens(window, length), length)
            # Chunked attention keeps only the present chunk, and masks what stands in for the rest.
            if newest != length - 1 or (oldest > wanted[0] and oldest % window):
                raise LayoutError(f"the checkpoint lacks the window before token {length}")
            tensors |= self._window.tensors(cells, order[np.maximum(wanted - oldest, 0)])
        return tensors

    def import_checkpoint(self, sequence: int, length: int, tensors: Tensors) -> bool:
        """False means that there was no room for the window."""
        count = kv_layout.window_tokens(self._context.window, length)
        specs = self._window.specs(count) if self._window else {}
        tensors = kv_layout.conform(tensors, specs | self._state)
        labels = np.arange(length - count, length)[:, None]
        blob = self._format.write_checkpoint(
            self._window.cells(labels, tensors) if self._window else None,
            self._context.position(sequence, length) - 1,
            [tensors[name] for name in self._state],
        )
        return self._context.restore(sequence, blob)

    def drop_state(self, sequence: int) -> None:
        """Take away a sequence's recurrent state, after which its cells can be trimmed."""
        self._context.restore(sequence, self._format.empty)

    def state_at(self, sequence: int, length: int) -> State:
        """The checkpoint that a sequence would give if it were trimmed to this length."""
        with self._spare_sequence() as spare:
            self._context.share(sequence, spare, length)
            return self._context.save(spare)

    def adopt(self, checkpoint: State, source: "Exporter", position: int) -> State:
        """Another context's checkpoint, whose last token is at `position`, in this one's format."""
        window, state = source._format.read_checkpoint(checkpoint)
        return self._format.write_checkpoint(window, position, state)

    def _checked_images(self, sequence: int, start: int, rows: NDArray[Any]) -> list[PlacedImage]:
        """The images that end among these tokens."""
        images = list(self._context.images(sequence))
        known, previous = len(images), 0
        for end, (place, _, _, token, count, extent) in enumerate(rows.tolist(), start + 1):
            if count:
                if not 0 < extent <= count <= end - (images[-1].end if images else 0):
                    raise LayoutError(f"{_POSITIONS} has an impossible image before token {end}")
                images.append(PlacedImage(end - count, end, position(images, end - count) + extent))
            if not (previous <= place < position(images, end)) or not (
                -1 <= token < self._context.vocabulary
            ):
                raise LayoutError(f"{_POSITIONS} has an impossible cell before token {end}")
            previous = place
        return images[known:]

    @contextmanager
    def _spare_sequence(self) -> Iterator[int]:
        try:
            yield self._spare
        finally:
            self._context.truncate(self._spare, 0)


def proven_exporter(context: Context, length: int, spare: int, heads: Heads) -> Exporter | None:
    """None, unless the `length` tokens in sequence 0 come back from the layout bit for bit."""
    try:
        exporter = Exporter(context, spare, heads)
        before = context.save(0, whole=True)
        tokens = exporter.export_tokens(0, 0, length)
        checkpoint = exporter.export_checkpoint(context.save(0), length)
        context.truncate(0, 0)
        exporter.import_tokens(0, 0, length, tokens)
        exporter.import_checkpoint(0, length, checkpoint)
        if not np.array_equal(before, context.save(0, whole=True)):
            raise LayoutError("llama.cpp's state changed in a round trip")
    except LayoutError as error:
        log.warning("this model's prompts are cached only on the device: %s", error)
        return None
    return exporter


def _in_order(cells: Cells) -> NDArray[np.intp]:
    """By position; within an image, by row and then by column."""
    labels = cells.labels.T
    return np.lexsort((*labels[1:3], labels[0]))

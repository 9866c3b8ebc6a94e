"""Models that pool a whole input: into an embedding, or into a reranker's score."""

from pathlib import Path

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from runner.engines.interface import Chunk
from runner.engines.llamacpp.context import Context
from runner.engines.llamacpp.model import metadata


class Pooler:
    def __init__(self, path: Path, model: int, context: Context) -> None:
        self._context = context
        self._ranks = (
            llama_cpp.llama_pooling_type(context.pointer) == llama_cpp.LLAMA_POOLING_TYPE_RANK
        )
        self._size = 1 if self._ranks else llama_cpp.llama_model_n_embd_out(model)
        self._separator = llama_cpp.llama_vocab_sep(llama_cpp.llama_model_get_vocab(model))
        is_bert = metadata(model, "general.architecture") == "bert"
        typed = is_bert and int(metadata(model, "tokenizer.ggml.token_type_count") or 1) > 1
        self._types = _TokenTypes(path) if self._ranks and typed else None

    def pool(self, tokens: list[int]) -> NDArray[np.float32]:
        if self._types and self._separator in tokens:
            rows = self._types.embed(tokens, tokens.index(self._separator) + 1)
            self._context.evaluate_embeddings(rows)
        else:
            self._context.evaluate([Chunk(0, 0, tokens, len(tokens))])
        pooled = llama_cpp.llama_get_embeddings_seq(self._context.pointer, 0)
        vector = np.array(pooled[: self._size], np.float32)
        self._context.truncate(0, 0)
        return vector if self._ranks else vector / np.float32(np.linalg.norm(vector) or 1)


class _TokenTypes:
    """llama.cpp adds the first type's vector to every token, but a document has the second."""

    def __init__(self, path: Path) -> None:
        import gguf

        tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        self._words, self._dequantize = tensors["token_embd.weight"], gguf.dequantize
        types = tensors["token_types.weight"]
        first, second = gguf.dequantize(types.data, types.tensor_type)[:2]
        self._change = second - first

    def embed(self, tokens: list[int], document: int) -> NDArray[np.float32]:
        """The document begins at that index."""
        words = self._words
        rows = np.array(self._dequantize(words.data[tokens], words.tensor_type), np.float32)
        rows[document:] += self._change
        return rows

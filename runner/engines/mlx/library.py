"""The parts of mlx-lm that we use, imported without its tokenizer and download code.

Importing mlx-lm imports transformers and the hub's client, which takes seconds. Nothing that we
call uses either, so empty modules stand in for them during the import.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

__all__ = [
    "ArraysCache",
    "BatchGenerator",
    "CacheList",
    "KVCache",
    "PromptProcessingBatch",
    "RotatingKVCache",
    "load_config",
    "load_model",
    "make_prompt_cache",
]

_UNUSED = {
    "transformers": ["PreTrainedTokenizer"],
    "huggingface_hub": ["snapshot_download"],
    "mlx_lm.tokenizer_utils": ["TokenizerWrapper", "load"],
}


@contextmanager
def _stand_ins() -> Iterator[None]:
    absent = [name for name in _UNUSED if name not in sys.modules]
    for name in absent:
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(dict.fromkeys(_UNUSED[name], object))
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]


with _stand_ins():
    from mlx_lm.generate import BatchGenerator, PromptProcessingBatch
    from mlx_lm.models.cache import (
        ArraysCache,
        CacheList,
        KVCache,
        RotatingKVCache,
        make_prompt_cache,
    )
    from mlx_lm.utils import load_config, load_model

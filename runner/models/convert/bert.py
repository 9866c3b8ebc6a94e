"""BERT encoders as sentence-transformers packages them, with their pooling or their classifier."""

import re
from collections.abc import Iterator

import gguf
from gguf import PoolingType

from runner.models.convert import Unconvertible
from runner.models.convert.vocabulary import write_wordpiece
from runner.models.convert.writer import Weight, renamed, write_shape
from runner.models.filenames import POOLING
from runner.models.folder import Json, ModelFolder
from runner.models.metadata import ModelKind, folder_kind

_MODULES = ("Transformer", "Pooling", "Normalize")
_POOLINGS = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}


def write_metadata(folder: ModelFolder, writer: gguf.GGUFWriter) -> None:
    config = folder.config
    if not config.get("hidden_act", "gelu").startswith("gelu"):
        raise Unconvertible(f"its activation is {config['hidden_act']}")
    if config.get("position_embedding_type", "absolute") != "absolute":
        raise Unconvertible(f"its positions are {config['position_embedding_type']}")
    write_shape(config, writer)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_layer_norm_eps(config.get("layer_norm_eps", 1e-12))
    writer.add_token_type_count(config.get("type_vocab_size", 2))
    writer.add_causal_attention(False)
    if folder_kind(folder) is ModelKind.RERANKING:
        if (labels := len(config.get("id2label") or "01")) != 1:
            raise Unconvertible(f"it has {labels} labels, and a reranker gives one score")
        writer.add_pooling_type(PoolingType.RANK)
    elif settings := folder.settings(POOLING):  # or else a card states it
        writer.add_pooling_type(_pooling(folder, settings))
    write_wordpiece(folder, writer)


def weights(folder: ModelFolder) -> Iterator[Weight]:
    tensors = {_current_name(name): tensor for name, tensor in folder.tensors.items()}
    if folder_kind(folder) is ModelKind.RERANKING:
        # The score is the classifier's reading of the pooler, which llama.cpp calls `cls`.
        for part in ("weight", "bias"):
            tensors[f"classifier.dense.{part}"] = tensors.pop(f"pooler.dense.{part}")
            tensors[f"classifier.out_proj.{part}"] = tensors.pop(f"classifier.{part}")
    unused = ("pooler.", "cls.", "embeddings.position_ids")
    used = {name: tensor for name, tensor in tensors.items() if not name.startswith(unused)}
    yield from renamed(used, "bert", folder.config["num_hidden_layers"])


def _current_name(name: str) -> str:
    """The first BERTs kept TensorFlow's names for their norms."""
    return name.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias")


def _pooling(folder: ModelFolder, settings: Json) -> PoolingType:
    for module in folder.read("modules.json", list[Json]):
        if (layer := module["type"].rpartition(".")[2]) not in _MODULES:
            raise Unconvertible(f"it adds a {layer} layer to the encoder")
    # Older releases have a flag for each mode, newer ones name the mode.
    flags = (re.fullmatch(r"pooling_mode_(.+?)(_tokens?)?", key) for key in settings)
    names = (flag[1] for flag in flags if flag and settings[flag[0]])
    mode = str(settings.get("pooling_mode") or " and ".join(names))
    if mode not in _POOLINGS:
        raise Unconvertible(f"it pools by {mode}")
    return _POOLINGS[mode]

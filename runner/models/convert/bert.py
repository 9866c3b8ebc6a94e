"""BERT encoders as sentence-transformers packages them, with their pooling."""

from collections.abc import Iterator

import gguf

from runner.models.convert import Unconvertible
from runner.models.convert.tensors import Weight, renamed
from runner.models.convert.vocabulary import write_wordpiece
from runner.models.folder import Folder, Settings
from runner.models.layout import POOLING

NAME = "bert"
_POOLINGS = {
    "mean": gguf.PoolingType.MEAN,
    "cls": gguf.PoolingType.CLS,
    "lasttoken": gguf.PoolingType.LAST,
}


def describe(folder: Folder, writer: gguf.GGUFWriter) -> None:
    config = folder.config
    if not config.get("hidden_act", "gelu").startswith("gelu"):
        raise Unconvertible(f"its activation is {config['hidden_act']}")
    if config.get("position_embedding_type", "absolute") != "absolute":
        raise Unconvertible(f"its positions are {config['position_embedding_type']}")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config.get("layer_norm_eps", 1e-12))
    writer.add_token_type_count(config.get("type_vocab_size", 2))
    writer.add_causal_attention(False)
    writer.add_pooling_type(_pooling(folder))
    write_wordpiece(folder, writer)


def weights(folder: Folder) -> Iterator[Weight]:
    tensors = {name.removeprefix("bert."): tensor for name, tensor in folder.tensors.items()}
    unused = ("pooler.", "cls.", "embeddings.position_ids")
    used = {name: tensor for name, tensor in tensors.items() if not name.startswith(unused)}
    yield from renamed(used, gguf.MODEL_ARCH.BERT, folder.config["num_hidden_layers"])


def _pooling(folder: Folder) -> gguf.PoolingType:
    if not (settings := folder.settings(POOLING)):
        raise Unconvertible(f"it has no {POOLING} to say how its embeddings are pooled")
    for module in folder.read("modules.json", list[Settings]):
        if (layer := module["type"].rpartition(".")[2]) not in (
            "Transformer",
            "Pooling",
            "Normalize",
        ):
            raise Unconvertible(f"it adds a {layer} layer to the encoder")
    # Older releases have a flag for each mode, newer ones name the mode.
    flags = [key for key, on in settings.items() if key.startswith("pooling_mode_") and on]
    names = (
        f.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
        for f in flags
    )
    mode = str(settings.get("pooling_mode") or " and ".join(names))
    if mode not in _POOLINGS:
        raise Unconvertible(f"it pools by {mode}")
    return _POOLINGS[mode]

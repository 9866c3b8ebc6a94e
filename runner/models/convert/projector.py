"""The vision encoder of Idefics3 and SmolVLM, as the `mmproj` GGUF that libmtmd loads."""

from collections.abc import Iterator

import gguf

from runner.errors import RunnerError
from runner.models.convert import VISION_PREFIXES, Unconvertible
from runner.models.convert.writer import Weight, renamed
from runner.models.filenames import PROCESSOR
from runner.models.folder import Json, ModelFolder

# transformers' defaults, which a config.json may leave out.
_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "patch_size": 32,
    "image_size": 224,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu_pytorch_tanh",
}


def write_metadata(folder: ModelFolder, writer: gguf.GGUFWriter) -> None:
    vision = _vision_config(folder)
    own, combined = map(folder.settings, PROCESSOR)
    # transformers 5 nests the settings in the processor's file.
    if not (processor := combined.get("image_processor") or own):
        raise RunnerError(f"{folder.path} has no {PROCESSOR[0]}: download it again")
    if not vision["hidden_act"].startswith("gelu"):
        raise Unconvertible(f"its vision encoder's activation is {vision['hidden_act']}")
    writer.add_type(gguf.GGUFType.MMPROJ)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_use_gelu(True)
    writer.add_vision_projection_dim(folder.config["hidden_size"])
    writer.add_vision_projector_scale_factor(folder.config.get("scale_factor", 2))
    writer.add_vision_image_size(vision["image_size"])
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
    writer.add_vision_image_mean([float(value) for value in processor["image_mean"]])
    writer.add_vision_image_std([float(value) for value in processor["image_std"]])
    writer.add_vision_preproc_image_size(processor["size"]["longest_edge"])


def weights(folder: ModelFolder) -> Iterator[Weight]:
    tensors = {n: t for n, t in folder.tensors.items() if n.startswith(VISION_PREFIXES)}
    yield from renamed(tensors, "clip", _vision_config(folder)["num_hidden_layers"])


def _vision_config(folder: ModelFolder) -> Json:
    config: Json = _DEFAULTS | folder.config["vision_config"]
    return config

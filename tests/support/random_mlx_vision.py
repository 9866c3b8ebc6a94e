"""Tiny MLX models that see, with random weights, and what mlx-vlm's own forward pass says."""

import hashlib
import json
from dataclasses import replace

import mlx.core as mx
import numpy as np
import PIL.Image
import tokenizers
from mlx import nn
from mlx.utils import tree_flatten
from mlx_vlm.models.gemma4 import Gemma4ImageProcessor
from mlx_vlm.models.qwen3_vl.processing_qwen3_vl import Qwen3VLImageProcessor
from mlx_vlm.utils import get_model_and_args, load_model, update_module_configs
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from runner.engines.interface import Image, SamplingParams
from tests.support.engines import RARE, checked_request
from tests.support.random_mlx import ARCHITECTURES, COMMON, VOCABULARY, WINDOW, Oracle

BEGIN, IMAGE, END = RARE, RARE + 1, RARE + 2
_MARKERS = ["<fake_token_around_image>", "<image>", "<global-img>"]
# mlx-vlm would take a sampled IMAGE for part of an image.
_SAMPLING = SamplingParams(temperature=0, logit_bias={IMAGE: -100})

_TOWER = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 4}
_LAYERS = {"num_hidden_layers": 1, "num_attention_heads": 2}
_IDEFICS = {
    "model_type": "idefics3",
    "text_config": {"model_type": "llama", "head_dim": 8, "rope_theta": 1000},
    "vision_config": _TOWER | _LAYERS | {"model_type": "idefics3", "image_size": 16},
    "scale_factor": 2,
}
_QWEN_TEXT = ARCHITECTURES["qwen3_5"] | {
    "model_type": "qwen3_5_text",
    "linear_conv_kernel_dim": 4,
    "head_dim": 32,
    # Fast frequencies, so that a wrong position on any axis shows.
    "rope_parameters": {
        "rope_type": "default",
        "mrope_section": [4, 2, 2],
        "rope_theta": 20,
        "partial_rotary_factor": 0.5,
    },
}
_QWEN = {
    "model_type": "qwen3_5",
    "vision_start_token_id": BEGIN,
    "vision_end_token_id": END,
    "text_config": _QWEN_TEXT,
    "vision_config": _TOWER
    | {"model_type": "qwen3_5", "depth": 1, "num_heads": 2, "out_hidden_size": 32},
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
_GEMMA_TEXT = ARCHITECTURES["gemma4_text"] | {
    "model_type": "gemma4_text",
    "tie_word_embeddings": True,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
        "sliding_attention": {"rope_type": "default"},
    },
}
_GEMMA = {
    "model_type": "gemma4",
    "boi_token_id": BEGIN,
    "eoi_token_id": END,
    "text_config": _GEMMA_TEXT,
    "vision_config": _TOWER | _LAYERS | {"num_key_value_heads": 2, "head_dim": 16},
}
_IDEFICS_PROCESSOR = (
    Idefics3ImageProcessorPil,
    {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
)
_QWEN_PROCESSOR = (
    Qwen3VLImageProcessor,
    {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 64 * 24}},
)
_GEMMA_PROCESSOR = Gemma4ImageProcessor, {"patch_size": 4, "max_soft_tokens": 2 * WINDOW}
_MODELS = {
    "idefics3": (_IDEFICS, *_IDEFICS_PROCESSOR),
    "smolvlm": (_IDEFICS | {"model_type": "smolvlm"}, *_IDEFICS_PROCESSOR),
    "qwen3_5": (_QWEN, *_QWEN_PROCESSOR),
    "qwen3_5_moe": (
        _QWEN | {"model_type": "qwen3_5_moe", "text_config": _QWEN_TEXT | _EXPERTS},
        *_QWEN_PROCESSOR,
    ),
    # As E4B: per-layer inputs, borrowed caches, and images that are read in order.
    "gemma4": (_GEMMA, *_GEMMA_PROCESSOR),
    # As 26B-A4B: an image's tokens attend to each other.
    "gemma4_large": (
        _GEMMA
        | {
            "text_config": _GEMMA_TEXT
            | {
                "use_bidirectional_attention": "vision",
                "hidden_size_per_layer_input": 0,
                "num_kv_shared_layers": 0,
            }
        },
        *_GEMMA_PROCESSOR,
    ),
}
FAMILIES = tuple(_MODELS)


def write_model(folder, family, *, dtype=mx.float32, bits=None):
    """As mlx-vlm's converter leaves a model."""
    config, _, processor = _MODELS[family]
    config = config | {"image_token_id": IMAGE, "vocab_size": VOCABULARY}
    config["text_config"] = COMMON | config["text_config"]
    config = json.loads(json.dumps(config))  # mlx-vlm changes it
    module, _ = get_model_and_args(config)
    arguments = module.ModelConfig.from_dict(config)
    mx.random.seed(0)
    network = module.Model(update_module_configs(arguments, module, config, ["text", "vision"]))
    weights = tree_flatten(network.parameters())
    network.load_weights(
        [(name, mx.random.normal(w.shape) * 0.25 if w.ndim > 1 else w) for name, w in weights]
    )
    network.set_dtype(dtype)
    if bits:
        config["quantization"] = {"group_size": 32, "bits": bits}
        nn.quantize(network, 32, bits, class_predicate=_can_quantize)
    folder.mkdir(parents=True, exist_ok=True)
    network.save_weights(str(folder / "model.safetensors"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    letters = {chr(ord("!") + token): token for token in range(RARE)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    tokenizer.add_special_tokens(_MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def _can_quantize(name, layer):
    tower = name.startswith(("vision_tower", "vision_model"))  # the converter leaves it as it is
    return not tower and hasattr(layer, "to_quantized") and layer.weight.shape[-1] % 32 == 0


def noise(height, width, seed=0, low_detail=False):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    digest = hashlib.sha256(repr((height, width, seed, low_detail)).encode()).digest()
    return Image(pixels, digest, low_detail)


def request_with(vision, parts, count=WINDOW + 2, **options):
    """`parts` are images and lists of tokens."""
    prompt, media = [], []
    for part in parts:
        tokens, spans = vision.tokenize(part) if isinstance(part, Image) else (part, [])
        media += [replace(s, start=s.start + len(prompt), end=s.end + len(prompt)) for s in spans]
        prompt += tokens
    request = checked_request(prompt, count, _SAMPLING, media=media, **options)
    request.images = [part for part in parts if isinstance(part, Image)]
    return request


class VisionOracle(Oracle):
    """Logits from one pass of mlx-vlm's whole model over a whole sequence, with no cache."""

    def __init__(self, folder, family):
        self._network, self._family, self._images = load_model(folder), family, []
        _, processor, settings = _MODELS[family]
        self._processor = processor(**settings)
        if family == "gemma4_large":
            model = self._network.language_model.model
            model.layers = [_MaskedAsInTransformers(layer) for layer in model.layers]

    def check(self, *requests):
        for request in requests:
            self._images = [PIL.Image.fromarray(image.pixels) for image in request.images]
            super().check(request)

    def logits(self, tokens):
        ids, inputs = mx.array([tokens]), {"pixel_values": None}
        if self._images and self._family.startswith("gemma4"):
            pixels = [self._processor([image])[0]["pixel_values"] for image in self._images]
            inputs = {"pixel_values": pixels, "mm_token_type_ids": (ids == IMAGE).astype(mx.int32)}
        elif self._images:
            inputs = {name: mx.array(a) for name, a in self._processor(self._images).items()}
        return np.array(self._network(ids, **inputs).logits[0].astype(mx.float32))


class _MaskedAsInTransformers(nn.Module):
    """mlx-vlm lets an image see all of itself in every layer. transformers and llama.cpp do so
    only in sliding layers, and no further back than the window.
    """

    def __init__(self, layer):
        super().__init__()
        self.layer, self.layer_type = layer, layer.layer_type

    def __call__(self, hidden, mask, *arguments, **options):
        if isinstance(mask, mx.array):
            index = mx.arange(hidden.shape[1])
            back = index[:, None] - index[None]
            mask = mask & (back < WINDOW if self.layer_type == "sliding_attention" else back >= 0)
        return self.layer(hidden, mask, *arguments, **options)

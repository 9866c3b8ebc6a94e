"""The Llama inside Idefics3 and SmolVLM, for which mlx-lm has no class."""

import re
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.models import llama
from mlx_lm.utils import load_model

MODEL_TYPES = ("idefics3", "smolvlm")
# A `text_config` may leave out what equals Llama's defaults.
_DEFAULTS = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "rms_norm_eps": 1e-6,
}
# As transformers names the weights, and as mlx-vlm's converter does.
_TEXT_WEIGHT = re.compile(r"(?:model\.text_model\.|language_model\.|(?=lm_head))(.*)")


class _TextModel(llama.Model):  # type: ignore[misc]
    def sanitize(self, weights: dict[str, mx.array]) -> Any:
        kept = {m[1]: array for name, array in weights.items() if (m := _TEXT_WEIGHT.match(name))}
        return super().sanitize(
            {n if n.startswith("lm_head") else f"model.{n}": array for n, array in kept.items()}
        )


def load_text_model(path: Path, config: dict[str, Any]) -> Any:
    text = _DEFAULTS | config["text_config"]
    text |= text.get("rope_parameters") or {}  # where transformers 5 puts `rope_theta`
    text["tie_word_embeddings"] = config.get("tie_word_embeddings", False)
    network, _ = load_model(
        path,
        lazy=True,
        model_config=text,
        get_model_classes=lambda config: (_TextModel, llama.ModelArgs),
        trust_remote_code=False,
    )
    return network

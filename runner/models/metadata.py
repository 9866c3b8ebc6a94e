"""What a model's own files say of it, read without an engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

from runner.errors import RunnerError
from runner.models import filenames
from runner.models.folder import TOKEN_ROLES, ModelFolder
from runner.models.headers import read_gguf_header

# GGUF has room for three stop tokens. Our conversions keep the whole list under this key.
STOP_IDS_KEY = "tutti.stop_token_ids"
TOOL_TEMPLATE_KEY = "tokenizer.chat_template.tool_use"
_RERANK_TEMPLATE_KEY = "tokenizer.chat_template.rerank"
SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}
_GGUF_ROLES = {"unk": "unknown", "sep": "seperator", "pad": "padding"}  # sic
TOKEN_KEYS = {
    f"{role}_token": f"tokenizer.ggml.{_GGUF_ROLES.get(role, role)}_token_id"
    for role in TOKEN_ROLES
}
_VISION_TYPES = ("idefics3", "smolvlm", "qwen3_5", "qwen3_5_moe", "gemma4")
_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4


class ModelKind(Enum):
    GENERATION = "generation"
    EMBEDDING = "embedding"
    RERANKING = "reranking"


@dataclass(frozen=True)
class ModelMetadata:
    kind: ModelKind = ModelKind.GENERATION
    architecture: str = ""
    context: int = 0  # if unstated
    markers: frozenset[str] = frozenset()  # every added token
    control: frozenset[str] = frozenset()  # those that are never text
    stops: frozenset[str] = frozenset()
    template: str = ""
    tool_template: str = ""  # for requests with tools, if the model has one apart
    rerank_template: str = ""  # with {query} and {document}, if the pair is not simply joined
    template_tokens: Mapping[str, str] = field(default_factory=dict)
    sampling: Mapping[str, float] = field(default_factory=dict)
    embedding_size: int = 0
    vision: bool = False  # a folder with an encoder that MLX runs; a GGUF needs a projector
    lacks_pooling: bool = False  # it cannot generate, and does not say how to embed
    quantization: str = ""


def weight_files(path: Path) -> list[Path]:
    if path.is_dir():
        return ModelFolder(path).weight_files
    return [path.with_name(name) for name in filenames.shards(path.name)]


def read_metadata(path: Path, pooling: str | None = None) -> ModelMetadata:
    """`pooling` is a card's.

    Raises RunnerError if a file is missing, corrupt or cut short.
    """
    try:
        if path.is_dir():
            return _folder_metadata(ModelFolder(path), pooling not in (None, "rank"))
        return _gguf_metadata(path, pooling)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise RunnerError(
            f"{path} has settings that make no sense ({error!r}): download it again"
        ) from error


def folder_kind(folder: ModelFolder) -> ModelKind:
    """Needs no weights."""
    if folder.settings(filenames.POOLING):
        return ModelKind.EMBEDDING
    if any("SequenceClassification" in name for name in folder.config.get("architectures") or ()):
        return ModelKind.RERANKING
    return (
        ModelKind.EMBEDDING if folder.config.get("model_type") == "bert" else ModelKind.GENERATION
    )


def _folder_metadata(folder: ModelFolder, pooled: bool) -> ModelMetadata:
    config, added = folder.config, folder.added_tokens
    quantized = config.get("quantization") or config.get("quantization_config") or {}
    dtypes = [tensor.dtype for tensor in folder.tensors.values()]
    precision = quantized.get("quant_method") or max(dtypes, key=dtypes.count, default="")
    kind = ModelKind.EMBEDDING if pooled else folder_kind(folder)
    embeds = kind is ModelKind.EMBEDDING
    return ModelMetadata(
        kind=kind,
        architecture=str(config.get("model_type", "")),
        context=int(config.get("max_position_embeddings") or config.get("n_positions") or 0),
        markers=frozenset(token.content for token in added),
        control=frozenset(token.content for token in added if token.special),
        stops=frozenset(token.content for token in added if token.id in folder.stop_ids),
        template=folder.template,
        tool_template=folder.tool_template,
        vision=_has_vision(folder),
        template_tokens=folder.special_tokens,
        sampling=sampling_defaults(folder.settings("generation_config.json")),
        embedding_size=int(config["hidden_size"]) if embeds else 0,
        lacks_pooling=embeds and not (pooled or folder.settings(filenames.POOLING)),
        quantization=f"{quantized['bits']}-bit" if "bits" in quantized else str(precision).upper(),
    )


def _has_vision(folder: ModelFolder) -> bool:
    return (
        folder.config.get("model_type") in _VISION_TYPES
        and any((folder.path / name).exists() for name in filenames.PROCESSOR)
        and any("vision" in name or "visual" in name for name in folder.tensors)
    )


def _gguf_metadata(path: Path, stated: str | None) -> ModelMetadata:
    from gguf import LlamaFileType, PoolingType

    metadata, *_ = (read_gguf_header(part) for part in weight_files(path))
    if not (tokens := metadata.get("tokenizer.ggml.tokens")):
        raise RunnerError(
            f"{path} has no vocabulary, so it is not a whole model: name the main GGUF"
        )
    types = metadata.get("tokenizer.ggml.token_type", ())
    added = {tokens[i]: k for i, k in enumerate(types) if k in (_UNKNOWN, _CONTROL, _USER_DEFINED)}
    stop_ids = [
        metadata.get(f"tokenizer.ggml.{role}_token_id", -1) for role in ("eos", "eot", "eom")
    ]
    valid = range(len(tokens))
    architecture = str(metadata.get("general.architecture", ""))
    pooling = metadata.get(f"{architecture}.pooling_type", 0)
    reranks = stated == "rank" if stated else pooling == PoolingType.RANK
    pooled = bool(stated) or pooling > 0
    causal = metadata.get(f"{architecture}.attention.causal", True)
    embeds = not reranks and (pooled or not causal)
    kind = ModelKind.EMBEDDING if embeds else ModelKind.GENERATION
    tool_template = str(metadata.get(TOOL_TEMPLATE_KEY, ""))
    file_types = {t.value: t.name.partition("_")[2] for t in LlamaFileType}
    return ModelMetadata(
        kind=ModelKind.RERANKING if reranks else kind,
        architecture=architecture,
        context=int(metadata.get(f"{architecture}.context_length", 0)),
        markers=frozenset(added),
        control=frozenset(text for text, kind in added.items() if kind != _USER_DEFINED),
        stops=frozenset(tokens[i] for i in metadata.get(STOP_IDS_KEY, stop_ids) if i in valid),
        template=str(metadata.get("tokenizer.chat_template", tool_template)),
        tool_template=tool_template,
        rerank_template=str(metadata.get(_RERANK_TEMPLATE_KEY, "")),
        template_tokens={
            name: tokens[metadata[key]]
            for name, key in TOKEN_KEYS.items()
            if metadata.get(key, -1) in valid
        },
        sampling=sampling_defaults(
            {name: metadata.get(key) for name, key in SAMPLING_KEYS.items()}
        ),
        embedding_size=int(metadata[f"{architecture}.embedding_length"]) if embeds else 0,
        lacks_pooling=embeds and not pooled,
        quantization=file_types.get(metadata.get("general.file_type", -1), ""),
    )


def sampling_defaults(settings: Mapping[str, Any]) -> dict[str, float]:
    # Rounding undoes a GGUF's 32-bit floats, so that both engines sample alike.
    values = {name: settings.get(name) for name in SAMPLING_KEYS}
    return {n: round(v, 6) for n, v in values.items() if isinstance(v, int | float) and v >= 0}

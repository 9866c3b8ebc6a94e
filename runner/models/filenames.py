"""Which of a repo's or a folder's files make up a model."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from runner.engines.tiktoken import FILE_NAME as TIKTOKEN
from runner.errors import RunnerError

SHARD = re.compile(r"-(\d{5})-of-(\d{5})\.(gguf|safetensors)$")
POOLING = "1_Pooling/config.json"
INDEX = "model.safetensors.index.json"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
PROCESSOR = ("preprocessor_config.json", "processor_config.json")
OPTIONAL = (TOOL_TEMPLATE, *PROCESSOR)  # an earlier release left these out of its downloads
_SETTINGS = (
    "config.json",
    "tokenizer.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "modules.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    INDEX,
    POOLING,
    *OPTIONAL,
)
# Published beside a model, but no model: vision projectors, draft heads, calibration data.
_HEAD = re.compile(r"(^|/)(mtp|eagle\d?)[-_/]", re.IGNORECASE)
_AUXILIARY = re.compile(rf"mmproj|{_HEAD.pattern}|(^|/)(dflash[-_/]|imatrix)", re.IGNORECASE)
_SAFETENSORS = re.compile(r"model[^/]*\.safetensors")
_MMPROJ = re.compile(r"mmproj([-_.](?!gguf$))?", re.IGNORECASE)
_PREFERRED = ("Q4_K_M", "MXFP4", "Q4_K_XL", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16")
_QUANT = re.compile(r"(?<![a-z0-9])([it]?q\d\w*|b?f(16|32)|mxfp4\w*)", re.IGNORECASE)


def list_folder(folder: Path) -> list[str]:
    """Files up to one folder deep, which is as deep as a model goes."""
    found = (path for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.is_file())
    return sorted(p.relative_to(folder).as_posix() for p in found if not p.name.startswith("."))


def is_gguf(name: str | Path) -> bool:
    return str(name).lower().endswith(".gguf")


def is_weights(name: str) -> bool:
    return is_gguf(name) or name.endswith(".safetensors")


def shards(name: str) -> list[str]:
    """Every part of the file that `name` is one part of."""
    if not (match := SHARD.search(name)):
        return [name]
    stem, parts = name[: match.start()], range(1, int(match[2]) + 1)
    return [f"{stem}-{part:05}-of-{match[2]}.{match[3]}" for part in parts] or [name]


def gguf_files(names: Collection[str], quant: str) -> list[str]:
    """The parts of the GGUF with this quantization, or with a usual one; none if there is none."""
    return _choose(model_ggufs(names), quant)


def head_files(names: Collection[str], quant: str) -> list[str]:
    """Likewise, of the MTP and EAGLE heads."""
    return _choose([name for name in names if is_gguf(name) and _HEAD.search(name)], quant)


def _choose(files: list[str], quant: str) -> list[str]:
    models = sorted(files, key=lambda name: (len(name), name))
    for wanted in [quant] if quant else _PREFERRED:
        if chosen := _with_word(models, wanted):
            return shards(chosen)
    return shards(models[0]) if models and not quant else []


def projectors(names: Collection[str], model: str = "", strict: bool = False) -> list[str]:
    """The mmproj GGUFs that are named after the `model` file; or else all, unless `strict`."""
    found = [name for name in names if is_gguf(name) and _MMPROJ.search(name)]
    wanted = _model_name(model).casefold()
    own = [name for name in found if _model_name(_MMPROJ.sub("", name)).casefold() == wanted]
    return own if (model and own) or strict else found


def projector_file(names: Collection[str], quant: str = "") -> str | None:
    """The mmproj GGUF with this quantization, or else with the most usual one."""
    found = sorted(projectors(names))
    for wanted in [quant] if quant else ("F16", "BF16", "Q8_0"):
        if chosen := _with_word(found, wanted):
            return chosen
    return found[0] if found and not quant else None


def quantizations(names: Collection[str]) -> list[str]:
    stems = (PurePosixPath(name).stem for name in model_ggufs(names))
    return sorted({match[0].upper() if (match := _QUANT.search(s)) else s for s in stems})


def gguf_models(names: Collection[str]) -> list[str]:
    """The different models among these GGUFs, whatever their quantizations."""
    return sorted({_model_name(name) for name in model_ggufs(names)})


def safetensors_files(names: Collection[str], indexed: Collection[str] = ()) -> list[str]:
    """`indexed` are the files that the index names. Any others are left over from another save."""
    # An index none of whose files are here was itself left over, as by some quantizers.
    if any(name in names for name in indexed):
        return sorted(indexed)
    # Other copies, such as `consolidated.safetensors` or those in subfolders, are not needed.
    parts = [name for name in names if _SAFETENSORS.fullmatch(name)]
    if "model.safetensors" in parts:
        return ["model.safetensors"]
    numbers = [int(match[1]) for name in parts if (match := SHARD.search(name))]
    if numbers and min(numbers) > 0:  # a few makers count from 0, and then the total says little
        return sorted({shard for name in parts for shard in shards(name)})
    return sorted(parts)


def settings_files(names: Collection[str], where: object) -> list[str]:
    """All of a safetensors model but its weights."""
    if not any(name.endswith(".safetensors") for name in names if "/" not in name):
        cure = (
            "use --engine llamacpp" if model_ggufs(names) else "name a repo or folder that has them"
        )
        raise RunnerError(f"{where} has no safetensors weights: {cure}")
    tokenizer = (
        TIKTOKEN if TIKTOKEN in names and "tokenizer.json" not in names else "tokenizer.json"
    )
    if missing := [name for name in ("config.json", tokenizer) if name not in names]:
        raise RunnerError(f"{where} has no {missing[0]}: name a repo or folder with a whole model")
    return [name for name in dict.fromkeys([*_SETTINGS, tokenizer]) if name in names]


def safetensors_model(names: Collection[str]) -> list[str]:
    """Whatever is here of a safetensors model, whole or not."""
    return [
        name for name in names if name in (*_SETTINGS, TIKTOKEN) or _SAFETENSORS.fullmatch(name)
    ]


def stem(file: str | Path) -> str:
    """A file's or a folder's name, without `.gguf` and a part's number."""
    name = SHARD.sub(".gguf", Path(file).name)
    return name[: -len(".gguf")] if is_gguf(name) else name


def _model_name(file: str) -> str:
    return re.sub(r"([-_.](UD|i1))?[-_.]?$", "", _QUANT.split(stem(file))[0])


def _with_word(names: list[str], word: str) -> str | None:
    pattern = re.compile(rf"(?<![a-z0-9]){re.escape(word)}(?![a-z0-9_])", re.IGNORECASE)
    return next(filter(pattern.search, names), None)


def model_ggufs(names: Collection[str]) -> list[str]:
    return [name for name in names if is_gguf(name) and not _AUXILIARY.search(name)]

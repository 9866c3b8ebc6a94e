"""A model in Hugging Face's layout: JSON settings beside safetensors weights."""

import json
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from runner.engines import tiktoken
from runner.errors import RunnerError
from runner.models import filenames
from runner.models.headers import Tensor, read_safetensors_header
from tutti_proto.toml_files import read_text

Shape = TypeVar("Shape")
Json = dict[str, Any]
TOKEN_ROLES = ("bos", "eos", "unk", "sep", "pad", "mask")


class AddedToken(msgspec.Struct):
    id: int
    content: str
    special: bool = False


class _Index(msgspec.Struct):
    weight_map: dict[str, str] = {}


@dataclass(frozen=True)
class ModelFolder:
    path: Path

    def read(self, name: str, shape: type[Shape]) -> Shape:
        """A JSON file, or the empty value of its shape if there is none."""
        path = self.path / name
        try:
            return msgspec.convert(json.loads(path.read_bytes()), shape)
        except FileNotFoundError:
            return shape()
        except OSError as error:
            raise RunnerError(f"cannot read {path}: {error.strerror}") from error
        except (ValueError, RecursionError) as error:
            raise RunnerError(f"{path} is corrupt ({error}): download it again") from error

    def settings(self, name: str) -> Json:
        return self.read(name, Json)

    @cached_property
    def config(self) -> Json:
        """With a multimodal model's text settings lifted to the top."""
        config = self.settings("config.json")
        return {**(config.get("text_config") or {}), **config}

    @property
    def is_quantized(self) -> bool:
        return bool(self.config.get("quantization") or self.config.get("quantization_config"))

    @cached_property
    def tokenizer(self) -> Json:
        """In the form of tokenizer.json."""
        ranks = self.path / tiktoken.FILE_NAME
        if (self.path / "tokenizer.json").exists() or not ranks.exists():
            return self.settings("tokenizer.json")
        try:
            return tiktoken.read_tiktoken(ranks, self.settings("tokenizer_config.json"))
        except (OSError, ValueError) as error:
            raise RunnerError(f"{ranks} is corrupt ({error}): download it again") from error

    @cached_property
    def added_tokens(self) -> list[AddedToken]:
        return msgspec.convert(self.tokenizer.get("added_tokens", []), list[AddedToken])

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """The text of bos_token, eos_token and so on."""
        tokens = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            settings = self.settings(name)
            for key in (f"{role}_token" for role in TOKEN_ROLES):
                if value := settings.get(key):
                    tokens[key] = value["content"] if isinstance(value, dict) else value
        return tokens

    @cached_property
    def stop_ids(self) -> list[int]:
        ids: list[Any] = [
            t.id for t in self.added_tokens if t.content == self.special_tokens.get("eos_token")
        ]
        for settings in (self.settings("generation_config.json"), self.config):
            declared = settings.get("eos_token_id")
            ids += declared if isinstance(declared, list) else [declared]
        return [token for token in dict.fromkeys(ids) if isinstance(token, int)]

    @cached_property
    def template(self) -> str:
        return self._template("chat_template.jinja", "default") or self.tool_template

    @cached_property
    def tool_template(self) -> str:
        return self._template(filenames.TOOL_TEMPLATE, "tool_use")

    def _template(self, file: str, name: str) -> str:
        if (self.path / file).is_file():
            return read_text(self.path / file)
        found = self.settings("tokenizer_config.json").get("chat_template")
        found = found or self.settings("chat_template.json").get("chat_template") or ""
        if isinstance(found, list):
            found = {entry["name"]: entry["template"] for entry in found}
        return str((found if isinstance(found, dict) else {"default": found}).get(name, ""))

    @cached_property
    def weight_map(self) -> dict[str, str]:
        """Each tensor's file, as the index states it."""
        files = self.read(filenames.INDEX, _Index).weight_map
        if not all(re.fullmatch(r"[^/]+\.safetensors", name) for name in files.values()):
            raise RunnerError(f"{self.path / filenames.INDEX} is corrupt: download it again")
        return files

    def weight_names(self, names: Collection[str]) -> list[str]:
        """Which of the names, of this folder or of its repo, hold the weights."""
        found = filenames.safetensors_files(names, set(self.weight_map.values()))
        if not found:
            raise RunnerError(f"{self.path} has no safetensors weights named model*.safetensors")
        return found

    @cached_property
    def weight_files(self) -> list[Path]:
        return [self.path / name for name in self.weight_names(filenames.list_folder(self.path))]

    @property
    def files(self) -> list[Path]:
        settings = filenames.settings_files(filenames.list_folder(self.path), self.path)
        return [self.path / name for name in settings] + self.weight_files

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for path in self.weight_files:
            for name, tensor in read_safetensors_header(path).items():
                if name in tensors and name not in self.weight_map:
                    raise RunnerError(
                        f"{tensors[name].path} and {path.name} both hold {name}, and no index "
                        "says which is meant: remove the files that are left over"
                    )
                if name not in tensors or self.weight_map[name] == path.name:
                    tensors[name] = tensor
        return tensors

    @property
    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())

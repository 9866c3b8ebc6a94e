"""A model in Hugging Face's layout: JSON settings beside safetensors weights."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import webencodings

from runner.errors import RunnerError
from runner.models import filenames
from runner.models.headers import Tensor, read_safetensors_header

Shape = TypeVar("Shape")
Json = dict[str, Any]
TOKEN_ROLES = ("bos", "eos", "unk", "sep", "pad", "mask")


class AddedToken(msgspec.Struct):
    id: int
    content: str
    special: bool = False


def read_text(path: Path) -> str:
    """UTF-8, or what a BOM states, with any line ends."""
    return re.sub(r"\r+\n?", "\n", webencodings.decode(path.read_bytes(), "utf-8", "strict")[0])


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

    @cached_property
    def tokenizer(self) -> Json:
        return self.settings("tokenizer.json")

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
        if (file := self.path / "chat_template.jinja").is_file():
            return read_text(file)
        found = self.settings("tokenizer_config.json").get("chat_template")
        found = found or self.settings("chat_template.json").get("chat_template") or ""
        if isinstance(found, list):
            return str({entry["name"]: entry["template"] for entry in found}.get("default", ""))
        return str(found)

    @cached_property
    def weight_files(self) -> list[Path]:
        names = filenames.safetensors_files(filenames.list_folder(self.path))
        return [self.path / name for name in names]

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        headers = map(read_safetensors_header, self.weight_files)
        return {name: tensor for header in headers for name, tensor in header.items()}

"""A model in Hugging Face's layout: JSON settings beside safetensors weights."""

import codecs
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from runner.errors import RunnerError
from runner.models import layout
from runner.models.damage import check_length, unreadable

Shape = TypeVar("Shape")
Settings = dict[str, Any]
TOKEN_ROLES = ("bos", "eos", "unk", "sep", "pad", "mask")
_MAX_HEADER = 100_000_000  # safetensors' own limit


class AddedToken(msgspec.Struct):
    id: int
    content: str
    special: bool = False


class _AddedTokens(msgspec.Struct):
    added_tokens: list[AddedToken] = []


class _Entry(msgspec.Struct):
    dtype: str = ""
    shape: tuple[int, ...] = ()
    data_offsets: tuple[int, int] = (0, 0)


class Tensor(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int


@dataclass(frozen=True)
class Folder:
    path: Path

    def read(self, name: str, shape: type[Shape]) -> Shape:
        """A JSON file, or the empty value of its shape if there is none."""
        try:
            data = (self.path / name).read_bytes()
            return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=shape)
        except FileNotFoundError:
            return shape()
        except OSError as error:
            raise RunnerError(f"cannot read {self.path / name}: {error.strerror}") from error
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise RunnerError(
                f"{self.path / name} is corrupt ({error}): download it again"
            ) from error

    def settings(self, name: str) -> Settings:
        # Python writes Infinity and NaN into these small files, and only its own parser reads them.
        try:
            found = json.loads((self.path / name).read_bytes())
        except (OSError, ValueError):
            found = None
        return found if isinstance(found, dict) else self.read(name, Settings)

    @cached_property
    def config(self) -> Settings:
        """With a multimodal model's text settings lifted to the top."""
        config = self.settings("config.json")
        return {**(config.get("text_config") or {}), **config}

    @cached_property
    def added_tokens(self) -> list[AddedToken]:
        return self.read("tokenizer.json", _AddedTokens).added_tokens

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
            return file.read_text("utf-8-sig")
        found = self.settings("tokenizer_config.json").get("chat_template")
        found = found or self.settings("chat_template.json").get("chat_template") or ""
        if isinstance(found, list):
            return str({entry["name"]: entry["template"] for entry in found}.get("default", ""))
        return str(found)

    @cached_property
    def weight_files(self) -> list[Path]:
        return [self.path / n for n in layout.safetensors_files(layout.list_folder(self.path))]

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {name: t for path in self.weight_files for name, t in _read_tensors(path).items()}


def _read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = file.read(length) if length <= _MAX_HEADER else b""
        entries = msgspec.json.decode(header, type=dict[str, _Entry | None])
    except OSError as error:
        raise RunnerError(f"cannot read {path}: {error.strerror}") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise unreadable(path) from error
    tensors = {name: entry for name, entry in entries.items() if entry and name != "__metadata__"}
    needed = 8 + length + max((entry.data_offsets[1] for entry in tensors.values()), default=0)
    check_length(path, needed)
    return {
        name: Tensor(path, entry.dtype, entry.shape, 8 + length + entry.data_offsets[0])
        for name, entry in tensors.items()
    }

"""Reading the TOML that people write, with the same errors for cards and for settings."""

import re
import tomllib
from collections.abc import Collection
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import webencodings


class BadFile(ValueError):
    """The message is one line, and leaves the file's path to the caller."""


def read_text(path: Path) -> str:
    """UTF-8, or what a BOM states, with any line ends."""
    return re.sub(r"\r+\n?", "\n", webencodings.decode(path.read_bytes(), "utf-8", "strict")[0])


def read_toml(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Without its `version` key. `kind` is what errors call the file."""
    try:
        table = tomllib.loads(text := read_text(path))
    except OSError as error:
        raise BadFile(f"cannot read this {kind}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise BadFile(f"this {kind} is not UTF-8 text; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise BadFile(f"not valid TOML: {error}{_paste_hint(text, str(error))}") from error
    except (ValueError, RecursionError) as error:
        raise BadFile(f"not valid TOML: {error}") from error
    if type(stated := table.pop("version", version)) is not int:
        raise BadFile(f"bad value for `version`: expected an `int`, such as {version}")
    if stated != version:
        raise BadFile(f"`version` is {stated}, and this Tutti reads {kind}s of version {version}")
    return table


def _paste_hint(text: str, error: str) -> str:
    """Text from a web page or a word processor can look right and not be."""
    lines = text.split("\n")
    at = re.search(r"at line (\d+)", error)
    if re.search("[\xa0\u2018\u2019\u201c\u201d]", lines[int(at[1]) - 1] if at else lines[-1]):
        return "; retype that line's curly quotes or no-break spaces"
    return ""


def nearest(word: str, choices: Collection[str]) -> str:
    return max(choices, key=lambda c: SequenceMatcher(None, word.casefold(), c.casefold()).ratio())


def unknown_key(key: str, valid: Collection[str]) -> BadFile:
    # A right key under a wrong heading is as common as a typo.
    misplaced = [other for other in valid if other.rpartition(".")[2] == key.rpartition(".")[2]]
    meant = nearest(key, misplaced or valid)
    return BadFile(f"unknown key `{key}`; the nearest valid key is `{meant}`")

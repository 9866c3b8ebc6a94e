"""Recognises a model's format from its vocabulary and chat template."""

import re
from collections.abc import Collection, Mapping

from parsers.families import CALL_FORMATS, REASONING_FORMATS
from parsers.formats import Format
from parsers.syntax import Syntax


def detect(markers: Collection[str], template: str) -> Format:
    """`markers` are the model's added tokens. A format that is not plainly there is not claimed.

    Tokens alone decide only for a few families: many models that never think inherit `<think>`,
    and three call formats share `<tool_call>`.
    """
    return Format(
        _first(REASONING_FORMATS, markers, template), _first(CALL_FORMATS, markers, template)
    )


def _first(formats: Mapping[str, Syntax], markers: Collection[str], template: str) -> str | None:
    for name, syntax in formats.items():
        if all(re.search(sign, template) for sign in syntax.signs):
            return name
    for name, syntax in formats.items():
        if syntax.tokens and all(token in markers for token in syntax.tokens):
            return name
    return None

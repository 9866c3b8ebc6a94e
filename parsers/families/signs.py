"""Patterns by which `detect` knows a chat template."""

from re import escape


def all_of(*texts: str) -> tuple[str, ...]:
    return tuple(map(escape, texts))


def hunyuan_tag(tag: str) -> tuple[str, ...]:
    """Its template joins each tag from two parts."""
    return rf"<{tag}(\{{\}}|:opensource)>", ":opensource"

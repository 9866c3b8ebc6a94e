"""Translates values that are nearly JSON, as they arrive: Gemma's, Python's, and JSON with slips.

What it has written is never taken back, so it can be streamed. It keeps the layout of what is JSON
already. A slip is repaired only if it has one reading; otherwise reading fails.
"""

from parsers.literals.reader import LiteralReader

__all__ = ["LiteralReader"]

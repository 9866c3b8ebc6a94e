"""Strings that a call format writes unescaped, where llguidance's JSON grammar cannot serve."""

import re

from llguidance import regex_to_lark

from runner.prompts.grammar.lark import ANY_TEXT, Lark, Schema, literal

PATTERNS = "x-patterns"  # all that a shape's parts gave as `pattern`

_MONTH_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_DATE = f"[0-9]{{4}}-{_MONTH_DAY}"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_GROUPS = f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,2}})?"
_SPAN = "T([0-9]+H([0-9]+M)?([0-9]+S)?|[0-9]+M([0-9]+S)?|[0-9]+S)"

# The formats that llguidance enforces in JSON, each in its usual forms.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P([0-9]+W|([0-9]+Y)?([0-9]+M)?[0-9]+D({_SPAN})?|[0-9]+[YM]|{_SPAN})",
    "email": rf"[A-Za-z0-9_'+-]+(\.[A-Za-z0-9_'+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}|{_GROUPS}::{_GROUPS}",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:([A-Za-z0-9._~:/?#@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})+",
}
_all = " & ".join


def raw_string(lark: Lark, shape: Schema, closer: str, padding: str = "") -> str:
    """A string, its padding, and the marker that closes it."""
    parts = [ANY_TEXT]
    if "minLength" in shape or "maxLength" in shape:
        parts = [f"/(?s:.{{{shape.get('minLength', 0)},{shape.get('maxLength', '')}}})/"]
    parts += map(matching, shape.get(PATTERNS, []))
    if "format" in shape:
        parts.append(f"/{regex_to_lark(FORMATS[shape['format']])}/")
    if (lead := lark.split(closer)[0]) != closer:  # no string holds a token
        text = lark.terminal(f"({_all(parts)}) {literal(padding + lead)}")
        return f"{text} {lark.mark(closer.removeprefix(lead))}"
    # One terminal, as the lexer is greedy and would take a spelled closer for more text.
    parts.append(f"~{matching(re.escape(closer))}")
    return lark.terminal(f"({_all(parts)}) {literal(padding + closer)}")


def matching(pattern: str) -> str:
    """A terminal for the texts in which a schema's `pattern` is found."""
    before = "" if pattern.startswith("^") else "(?s:.*)"
    anchored = re.search(r"(?<!\\)(\\\\)*\$$", pattern)
    core = pattern[not before : -1 if anchored else None].replace("$|^", "|")
    return f"/{before}(?:{regex_to_lark(core, 'dw')}){'' if anchored else '(?s:.*)'}/"

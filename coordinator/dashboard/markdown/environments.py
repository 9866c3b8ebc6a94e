"""Rewrites LaTeX's environments of several lines as those that latex2mathml knows."""

import re

_ALIGNED = ("aligned", "align", "alignat", "alignedat", "flalign", "eqnarray", "split")
_GATHERED = ("gather", "gathered", "multline", "multlined")
# What stands for each one's `\begin` and `\end`. After `{}`, a `[` is not read as an option.
_REWRITES = {
    **dict.fromkeys(_ALIGNED, (r"\begin{align*}{}", r"\end{align*}")),
    **dict.fromkeys(_GATHERED, (r"\displaystyle\begin{matrix}{}", r"\end{matrix}")),
    **dict.fromkeys(("equation", "displaymath", "subequations"), ("", "")),
    **dict.fromkeys(("cases", "dcases"), (r"\begin{cases}{}", r"\end{cases}")),
    **dict.fromkeys(("rcases", "drcases"), (r"\left.\begin{array}{ll}", r"\end{array}\right\}")),
    **dict.fromkeys(("subarray", "darray"), (r"\begin{array}", r"\end{array}")),
}
# With the options that some take: a vertical position, and a number of columns.
_BOUNDARY = re.compile(r"\\(begin|end)\s*\{(\w+)\*?\}(?:\[[tbc]\])?(\{\d+\})?")
_ROW_SPACING = re.compile(r"\\\\\*?(?:\[\s*-?[\d.]+\s*[a-z]{2}\s*\])?")
_NUMBERING = re.compile(r"\\(?:nonumber|notag)\b|\\label\{[^{}]*\}")


def with_known_environments(latex: str) -> str:
    def rewritten(found: re.Match[str]) -> str:
        pair = _REWRITES.get(found[2])
        text = "" if found[2] in ("alignat", "alignedat") else found[3] or ""
        return pair[found[1] == "end"] + text if pair else found[0]

    latex = _ROW_SPACING.sub(lambda _: r"\\", _NUMBERING.sub("", latex))
    return _BOUNDARY.sub(rewritten, latex)

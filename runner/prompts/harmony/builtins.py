"""gpt-oss's native tools. The wording is part of OpenAI's Harmony format, and must not change."""

from collections.abc import Iterable
from dataclasses import replace

from runner.prompts.conversation import Json, Tool
from runner.prompts.harmony.typescript import TypeScript
from runner.prompts.schemas import properties


def _takes(*required: str, **fields: Json) -> Json:
    return {"type": "object", "properties": fields, "required": list(required)}


TEXT = {"type": "string"}
PLACE = {"type": "number", "default": -1}

BROWSER = """\
Tool for browsing.
The `cursor` appears in brackets before each browsing display: `[{cursor}]`.
Cite information from the tool using the following format:
`【{cursor}†L{line_start}(-L{line_end})?】`, for example: `【6†L9-L11】` or `【8†L3】`.
Do not quote more than 10 words directly from the tool output.
sources=web (default: web)"""

ACTIONS = {
    "browser.search": Tool(
        "search",
        "Searches for information related to `query` and displays `topn` results.",
        _takes("query", query=TEXT, topn={"type": "number", "default": 10}, source=TEXT),
    ),
    "browser.open": Tool(
        "open",
        "Opens the link `id` from the page indicated by `cursor` starting at line number `loc`, "
        "showing `num_lines` lines.\n"
        "Valid link ids are displayed with the formatting: `【{id}†.*】`.\n"
        "If `cursor` is not provided, the most recent page is implied.\n"
        "If `id` is a string, it is treated as a fully qualified URL associated with `source`.\n"
        "If `loc` is not provided, the viewport will be positioned at the beginning of the "
        "document or centered on the most relevant passage, if available.\n"
        "Use this function without `id` to scroll to a new location of an opened page.",
        _takes(
            id={"type": ["number", "string"], "default": -1},
            cursor=PLACE,
            loc=PLACE,
            num_lines=PLACE,
            view_source={"type": "boolean", "default": False},
            source=TEXT,
        ),
    ),
    "browser.find": Tool(
        "find",
        "Finds exact matches of `pattern` in the current page, or the page given by `cursor`.",
        _takes("pattern", pattern=TEXT, cursor=PLACE),
    ),
}

PYTHON = """\
## python

Use this tool to execute Python code in your chain of thought. The code will not be shown to the \
user. This tool should be used for internal reasoning, but not for code that is intended to be \
visible to the user (e.g. when creating plots, tables, or files).

When you send a message containing Python code to python, it will be executed in a stateful \
Jupyter notebook environment. python will respond with the output of the execution or time out \
after 120.0 seconds. The drive at '/mnt/data' can be used to save and persist user files. Internet \
access for this session is UNKNOWN. Depends on the cluster."""


def is_native(tool: Tool) -> bool:
    """The native `python` takes bare code, so one that declares arguments is a plain function."""
    if tool.name == "python":
        return not properties(tool.parameters or {})
    return tool.name.startswith("browser.")


def native_sections(tools: Iterable[Tool], typescript: TypeScript) -> list[str]:
    native = {tool.name: tool for tool in tools if is_native(tool)}
    python = [PYTHON] if native.pop("python", None) else []
    actions = [action for name, action in ACTIONS.items() if name in native]
    actions += [
        replace(tool, name=name.removeprefix("browser."))
        for name, tool in native.items()
        if name not in ACTIONS
    ]
    return ([typescript.namespace("browser", actions, BROWSER)] if actions else []) + python

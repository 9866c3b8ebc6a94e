"""Scripts in which a model departs from the request's constraints, in the form of `cases.json`."""

from tests.support.generation import closed

THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
CALM = {"mood": "calm"}
MOOD = closed(mood={"enum": ["calm"]})
AGE = closed(age={"type": "integer"})
UNSCRIPTED = "Unscripted answer."


def _format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def _tools(strict=True, **fields):
    functions = [
        {"name": "note", "parameters": MOOD, "strict": strict},
        {"name": "loose", "parameters": AGE},
    ]
    return {"tools": [{"type": "function", "function": f} for f in functions], **fields}


def _calls(*calls, **fields):
    made = [{"name": name, "arguments": arguments} for name, arguments in calls]
    return {"tool_calls": made, "finish": "tool_calls", **fields}


def _json(value, **fields):
    return {"content_json": value, "tool_calls": [], "finish": "stop", **fields}


def _h(name, arguments):
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}"


def _t(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


NAMED = {"type": "function", "function": {"name": "note"}}
NOTED = ("note", CALM)

_HARMONY = {
    "constrain": (
        THOUGHT + '<|channel|>final <|constrain|>json<|message|>{"age": 7}<|return|>',
        _format(AGE),
        {"content": '{"age": 7}', "reasoning": "Hm."},
    ),
    "no-answer": (
        "<|channel|>analysis<|message|>I quit.<|return|>",
        _format(MOOD),
        _json(CALM, reasoning="I quit."),
    ),
    "twice": (
        THOUGHT + '<|channel|>analysis<|message|>So.<|channel|>final<|message|>{"age":8}',
        _format(AGE),
        _json({"age": 8}, reasoning="Hm.\n\nSo."),
    ),
    "strict": (_h("note", '{"mood":"wild"}<|call|>'), _tools(), _calls(NOTED)),
    "lax": (_h("loose", '{"x": [1 ,2]}<|call|>'), _tools(), _calls(("loose", {"x": [1, 2]}))),
    "not-strict": (_h("note", '{"y":1}<|call|>'), _tools(False), _calls(("note", {"y": 1}))),
    "chat": ("<|channel|>final<|message|>Prose.<|return|>", _tools(), {"content": "Prose."}),
    "either": (
        _h("loose", '{"z":3}<|call|>'),
        _tools(**_format(MOOD)),
        _calls(("loose", {"z": 3})),
    ),
    "none": (
        "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant" + _h("note", "{}<|call|>"),
        _tools(tool_choice="none"),
        {"content": f"Wait.\n\n{UNSCRIPTED}", "tool_calls": [], "finish": "stop"},
    ),
    "must": (
        ' to=functions.loose<|channel|>commentary json<|message|>{"age":9}<|call|>',
        _tools(False, tool_choice="required"),
        _calls(("loose", {"age": 9})),
    ),
    "zero": (
        "<|channel|>analysis<|message|>Never said.",
        {"thinking_token_budget": 0},
        {"reasoning": "", "content": UNSCRIPTED},
    ),
    "euro": (
        "<|channel|>analysis<|message|>€€€€",
        {"thinking_token_budget": 4, **_format(MOOD)},
        _json(CALM, reasoning="€€"),
    ),
}
_THINK = {
    "no-answer": ("<think>\nI quit.<|im_end|>", _format(MOOD), _json(CALM, reasoning="I quit.")),
    "direct": ('{"age": 5}<|im_end|>', _format(AGE), _json({"age": 5}, reasoning="")),
    "spelled": (
        ["<think>\nHm.\n", {"spelled": "</think>"}, "Prose."],
        _format(MOOD),
        _json(CALM, reasoning="Hm."),
    ),
    "strict": ("Sure.\n" + _t("note", "[]"), _tools(), _calls(NOTED, content="Sure.")),
    "lax": (_t("loose", '{"x":  1}'), _tools(), _calls(("loose", {"x": 1}))),
    "in-reasoning": ("<think>\nA.\n" + _t("note", '{"mood": "calm"}'), _tools(), _calls(NOTED)),
    "wrong": (
        "<think>\nB.\n" + _t("loose", "{}"),
        _tools(tool_choice=NAMED),
        _calls(NOTED, reasoning="B."),
    ),
    "both": (
        _t("loose", '{"age": 1}') + "\n" + _t("loose", '{"age": 2}') + "\n",
        _tools(tool_choice="required"),
        _calls(("loose", {"age": 1}), ("loose", {"age": 2})),
    ),
    "one": (
        _t("loose", '{"age": 3}') + "\n" + _t("loose", '{"age": 4}'),
        _tools(False, parallel_tool_calls=False),
        _calls(("loose", {"age": 3})),
    ),
    "none": (_t("note", "7"), _tools(tool_choice="none"), {"tool_calls": [], "finish": "stop"}),
}
_OPENED = {
    "zero": ("Never said.", {"thinking_token_budget": 0}, {"reasoning": "", "content": UNSCRIPTED}),
    "schema": ('Hm.\n</think>\n\n{"age":6}', _format(AGE), _json({"age": 6}, reasoning="Hm.")),
}
_ON = {"reasoning_effort": "high"}
_GEMMA = {
    "zero": (
        "<|channel>thought\nNever said.",
        {"thinking_token_budget": 0, **_ON},
        {"reasoning": "", "content": UNSCRIPTED},
    ),
    "named": (
        "<|channel>thought\nHm.\n<channel|>Prose.<turn|>",
        _tools(False, tool_choice=NAMED, **_ON),
        _calls(NOTED, reasoning="Hm."),
    ),
    "strict": ("<|tool_call>call:note{mood:3}<tool_call|>", _tools(**_ON), _calls(NOTED)),
    "schema": ("Prose.<turn|>", _format(MOOD), _json(CALM)),
}

GUIDED_CASES = [
    {"id": f"{prefix}-{name}", "format": format_name, "say": say, "request": ask, "expect": expect}
    for prefix, format_name, scripts in (
        ("sh", "harmony", _HARMONY),
        ("st", "think", _THINK),
        ("so", "think-opened", _OPENED),
        ("sg", "gemma", _GEMMA),
    )
    for name, (say, ask, expect) in scripts.items()
]

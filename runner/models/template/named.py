"""Templates for GGUFs that hold only a format's name, as llama.cpp allows."""

import json

ROLES = ("system", "user", "assistant")


def _template(turns: dict[str, str], bos: bool = False, header: bool = True) -> str:
    """Each role's turn has `*` for its text. Other roles raise, so the probe sends them as text."""
    ends = json.dumps({role: turn.split("*") for role, turn in turns.items()})
    return (
        ("{{ bos_token }}" if bos else "")
        + f"{{% set ends = {ends} %}}"
        + "{% for m in messages %}{{ ends[m.role][0] + m.content + ends[m.role][1] }}{% endfor %}"
        + ("{{ ends.assistant[0] if add_generation_prompt }}" if header else "")
    )


def _alike(turn: str) -> dict[str, str]:
    return {role: turn.format(role) for role in ROLES}


def _mistral(space: str) -> str:
    turns = ("[SYSTEM_PROMPT]{}*[/SYSTEM_PROMPT]", "[INST]{}*[/INST]", "{}*</s>")
    by_role = {role: turn.format(space) for role, turn in zip(ROLES, turns, strict=True)}
    return _template(by_role, bos=True, header=False)


_GEMMA = "<start_of_turn>{}\n*<end_of_turn>\n"

NAMED_TEMPLATES = {
    "chatml": _template(_alike("<|im_start|>{}\n*<|im_end|>\n")),
    "gemma": _template({"user": _GEMMA.format("user"), "assistant": _GEMMA.format("model")}, True),
    "llama3": _template(_alike("<|start_header_id|>{}<|end_header_id|>\n\n*<|eot_id|>"), True),
    "mistral-v7": _mistral(" "),
    "mistral-v7-tekken": _mistral(""),
    "phi3": _template(_alike("<|{}|>\n*<|end|>\n")),
    "phi4": _template(_alike("<|im_start|>{}<|im_sep|>*<|im_end|>")),
}

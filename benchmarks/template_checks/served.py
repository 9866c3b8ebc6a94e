"""Sends `tests/parsers/calls.json` through HTTP, to scripted models with the real templates."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

from benchmarks.template_checks.checks import Json, render
from benchmarks.template_checks.model import TemplateModel
from tests.parsers.test_calls import CASES, TOOLS
from tests.scripted import build, check
from tests.support.processes import Runner

_STOP = "<|endoftext|>"
_AT_ONCE = 6  # models in one runner


def served_cases(folder: Path, engine: str) -> Iterator[tuple[str, list[str]]]:
    """Each case's id and faults, streamed and whole."""
    names = sorted({case["template"] for case in CASES})
    for start in range(0, len(names), _AT_ONCE):
        with tempfile.TemporaryDirectory() as scratch:
            models = {
                name: _build(folder / f"{name}.jinja", Path(scratch) / f"model{number}", engine)
                for number, name in enumerate(names[start : start + _AT_ONCE])
            }
            with Runner(engine, models, "--context", 8192) as runner:
                for case in (case for case in CASES if case["template"] in models):
                    yield case["id"], check.faults(case, _body(case), f"{runner.url}/v1", False)


def _body(case: Json) -> Json:
    tools = [{"name": name, "parameters": TOOLS[name]} for name in case["tools"]]
    return {
        "model": case["template"],
        "messages": [{"role": "user", "content": case["id"]}],
        "tools": [{"type": "function", "function": tool} for tool in tools],
        "chat_template_kwargs": {"enable_thinking": case["thinking"]},
        "temperature": 0,
        "max_tokens": 400,
    }


def _build(template: Path, out: Path, engine: str) -> str:
    model = TemplateModel(template.read_text())
    scripts = []
    for case in (case for case in CASES if case["template"] == template.stem):
        prompt = render(model, _body(case) | {"model": "any"}).text
        scripts.append(case | {"after": prompt[prompt.rindex(case["id"]) :]})
    markers, control = model.tokenizer.markers, model.tokenizer.control
    format = build.Format(
        control=tuple({_STOP, *(text for text, token in markers.items() if token in control)}),
        visible=tuple(text for text, token in markers.items() if token not in control),
        stops=(_STOP,),
        template=template.name,
        turn="",
        defaults={},
    )
    with patch.dict(build.FORMATS, {template.stem: format}):
        build.build(scripts, template.stem, out, template)
    return f"{out}.gguf" if engine == "llamacpp" else str(out)

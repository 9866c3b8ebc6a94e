"""One tool loop through each dialect's official library, with thinking off."""

import json
from typing import Any

import anthropic
import click
import ollama
import openai

from benchmarks.evaluation.tasks import TASKS, TOOLS, Call, Json, run_tool

_TASK = next(task for task in TASKS if task.kind == "loop")
_FUNCTIONS = [tool["function"] for tool in TOOLS]
_MAX_TOKENS, _MAX_ROUNDS = 200, 5
Round = tuple[str, list[Call]]  # each dialect also adds the reply and its results to the history


def check_dialects(url: str, model: str) -> None:
    for name, play in [
        ("Chat Completions", _chat),
        ("Responses", _responses),
        ("Messages", _messages),
        ("Ollama", _ollama),
    ]:
        history: list[Any] = [{"role": "user", "content": _TASK.question}]
        calls: list[Call] = []
        for _ in range(_MAX_ROUNDS):
            content, made = play(url, model, history)
            calls += made
            if not made:
                break
        outcome = "solved" if _TASK.is_solved(calls, content) else "failed"
        click.echo(f"{name}: {outcome} with {len(calls)} calls: {content!r}")


def _openai(url: str) -> Any:
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", timeout=None)


def _chat(url: str, model: str, history: list[Any]) -> Round:
    options = {"temperature": 0, "max_tokens": _MAX_TOKENS, "reasoning_effort": "none"}
    reply = _openai(url).chat.completions.create(
        model=model, messages=history, tools=TOOLS, **options
    )
    history.append(message := reply.choices[0].message)
    calls: list[Call] = []
    for call in message.tool_calls or ():
        calls.append((call.function.name, json.loads(call.function.arguments)))
        history.append({"role": "tool", "tool_call_id": call.id, "content": run_tool(*calls[-1])})
    return message.content or "", calls


def _responses(url: str, model: str, history: list[Any]) -> Round:
    tools = [{"type": "function", **function} for function in _FUNCTIONS]
    options = {"temperature": 0, "max_output_tokens": _MAX_TOKENS, "reasoning": {"effort": "none"}}
    reply = _openai(url).responses.create(model=model, input=history, tools=tools, **options)
    history += reply.output
    calls: list[Call] = []
    for item in (item for item in reply.output if item.type == "function_call"):
        calls.append((item.name, json.loads(item.arguments)))
        output = run_tool(*calls[-1])
        history.append({"type": "function_call_output", "call_id": item.call_id, "output": output})
    return reply.output_text, calls


def _messages(url: str, model: str, history: list[Any]) -> Round:
    client: Any = anthropic.Anthropic(base_url=url, api_key="unused", timeout=None)
    tools = [
        {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
        for f in _FUNCTIONS
    ]
    options: Json = {"extra_body": {"temperature": 0}, "thinking": {"type": "disabled"}}
    blocks = client.messages.create(
        model=model, messages=history, tools=tools, max_tokens=_MAX_TOKENS, **options
    ).content
    uses = [block for block in blocks if block.type == "tool_use"]
    results = [
        {"type": "tool_result", "tool_use_id": use.id, "content": run_tool(use.name, use.input)}
        for use in uses
    ]
    history += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
    text = "".join(block.text for block in blocks if block.type == "text")
    return text, [(use.name, use.input) for use in uses]


def _ollama(url: str, model: str, history: list[Any]) -> Round:
    options = {"temperature": 0, "num_predict": _MAX_TOKENS}
    reply = ollama.Client(url).chat(model, history, tools=TOOLS, think=False, options=options)
    history.append(reply.message)
    calls = [(c.function.name, dict(c.function.arguments)) for c in reply.message.tool_calls or ()]
    history += [{"role": "tool", "tool_name": c[0], "content": run_tool(*c)} for c in calls]
    return reply.message.content or "", calls

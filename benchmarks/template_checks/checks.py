"""Each check returns what went wrong, or nothing."""

import json
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

from benchmarks.template_checks.model import TemplateModel
from coordinator.api.openai.chat_request import ChatRequest, chat_request
from coordinator.api.parsing import parse_json
from coordinator.api.validation import validate
from parsers import REASONING_FORMATS, Call, Event, Format, Reasoning, TokenParser, merge
from runner.errors import InvalidRequest
from runner.prompts import Prompt
from runner.prompts.reasoning import split_opening
from tutti_proto.cluster_pb2 import ModelInfo

Json = dict[str, Any]

REQUESTS = Path(__file__).parents[2] / "tests" / "scripted" / "requests.json"
THOUGHT = "Two lookups should do."
CALLS: list[tuple[str, Json]] = [
    ("plan", {"city": 'Tromsø "N"\n2', "code": "007", "days": 3, "fast": True, "via": ["a", "b"]}),
    ("plan", {"city": "Rome", "limits": {"cost": 1.5}}),
    ("plan", {"city": "<b>it's</b> {a: [1]}, & 🐙", "limits": {"stops": [{"at": "x"}, {"n": -2}]}}),
]
TYPES = {"days": "integer", "fast": "boolean", "via": "array", "limits": "object"}
SCHEMA = {
    "type": "object",
    "properties": {key: {"type": TYPES.get(key, "string")} for _, call in CALLS for key in call},
}
QUESTION = {"role": "user", "content": "Plan two trips."}


def tool_loop(model: TemplateModel) -> list[str]:
    """Two calls and their results reach the prompt, with the tool and the reasoning."""
    words = ["Plans a trip.", "Plan two trips.", THOUGHT, "Rome", "007", "Result 0", "Result 1"]
    return _missing(model, _loop(CALLS[:2]), words)


def bodies(model: TemplateModel) -> list[str]:
    """Each body that a server must accept renders, and loses no text."""
    return [
        f"{case['id']}: {fault}"
        for case in json.loads(REQUESTS.read_text())
        if case["status"] == 200
        for fault in _missing(model, case["body"], case.get("prompt_has", []))
    ]


def round_trip(model: TemplateModel) -> list[str]:
    """A rendered turn, read as if the model had written it, gives its calls and reasoning."""
    return [fault for call in CALLS for fault in _read_back(model, call)]


def markers(model: TemplateModel) -> list[str]:
    """A request that quotes every marker, everywhere, has the markers of one that quotes none."""

    def structure(text: str) -> list[int]:
        body = _loop([("plan", {"city": text, text: 1})], f"Note: {text}")
        return [token for token in render(model, body).tokens if token > 256]

    quoted = " ".join(model.tokenizer.markers)
    return [] if structure(f"see {quoted}") == structure("see") else ["text became a marker"]


def _read_back(model: TemplateModel, call: tuple[str, Json]) -> Iterator[str]:
    # Where the template has no place for reasoning, we write it as text, which may take a turn.
    style = REASONING_FORMATS.get(model.profile.reasoning_format or "")
    events = _parse(model, _loop([call]))
    thoughts = [event.text for event in events if isinstance(event, Reasoning)]
    if not style or not thoughts:
        events = _parse(model, _loop([call], thought=""))
    elif thoughts != [THOUGHT]:
        yield f"reasoning came back as {thoughts}"
    calls = [(e.name, json.loads(e.arguments)) for e in events if isinstance(e, Call)]
    if calls != [call]:
        yield f"calls came back as {calls}"


def _parse(model: TemplateModel, body: Json) -> list[Event]:
    asked, whole = render(model, body | {"messages": [QUESTION]}), render(model, body)
    pairs = zip(asked.tokens, whole.tokens, strict=False)
    shared = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
    text = b"".join(model.tokenizer.pieces[token] for token in shared).decode(errors="replace")
    profile = model.profile
    parser = TokenParser(
        Format(profile.reasoning_format, profile.call_format),
        {"plan": SCHEMA},
        split_opening(text, REASONING_FORMATS.get(profile.reasoning_format or ""))[1],
        vocabulary=model.tokenizer,
        stops=profile.stop_markers,
    )
    events = [event for token in whole.tokens[len(shared) :] for event in parser.feed(token)]
    return merge(events + parser.finish())


def _loop(calls: list[tuple[str, Json]], note: str = "", thought: str = THOUGHT) -> Json:
    made = [
        {"id": f"call_{i}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for i, (name, arguments) in enumerate(calls)
    ]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"Result {i}{note}"}
        for i, call in enumerate(made)
    ]
    tool = {"name": "plan", "description": f"Plans a trip.{note}", "parameters": SCHEMA}
    turn = {"role": "assistant", "reasoning": thought + note, "content": note, "tool_calls": made}
    return {
        "messages": [QUESTION | {"content": QUESTION["content"] + note}, turn, *results],
        "tools": [{"type": "function", "function": tool}],
        "chat_template_kwargs": {"enable_thinking": True},
    }


def _missing(model: TemplateModel, body: Json, words: list[str]) -> list[str]:
    try:
        text = render(model, body).text
    except InvalidRequest as error:
        return [str(error)]
    return [f"lost {word!r}" for word in words if word not in text]


def render(model: TemplateModel, body: Json) -> Prompt:
    chat = validate(parse_json(json.dumps({"model": "any"} | body).encode()), ChatRequest)
    return model.render(chat_request(chat, ModelInfo(name="any", calls_tools=True)))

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
from parsers import REASONING_FORMATS, Call, Event, Format, Opening, Reasoning, TokenParser, merge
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
DETAILED = {
    "type": "object",
    "properties": {
        "description": {"type": "string", "description": "Why it runs"},
        "type": {"enum": ["ferry", "train"]},
        "rate": {"type": "integer", "enum": [9600, 115200]},
        "version": {"const": 31337},
        "mode": {"anyOf": [{"const": "dry-run"}, {"const": 271828}, {"type": "null"}]},
        "seats": {"type": "array", "items": {"type": "integer", "enum": [4711]}},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}},
        "filter": {"type": "object", "required": True, "properties": {"author": {}}},
    },
    "required": ["description"],
    "$defs": {"stop": {"properties": {"type": {"type": "string", "description": "Its kind"}}}},
}
DETAILS = [
    "Why it runs",
    "ferry",
    "115200",
    "31337",
    "dry-run",
    "271828",
    "4711",
    "Its kind",
    "author",
]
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


def details(model: TemplateModel) -> list[str]:
    """The model sees all of a tool's schema and of an answer's, and who is speaking."""
    tool = {"type": "function", "function": {"name": "plan", "parameters": DETAILED}}
    answer = {"type": "json_schema", "json_schema": {"name": "plan", "schema": DETAILED}}
    messages = [QUESTION | {"name": "Ingrid"}]
    return [
        fault
        for asked in ({"tools": [tool]}, {"response_format": answer})
        for fault in _missing(model, {"messages": messages} | asked, [*DETAILS, "Ingrid"])
    ]


def empty_blocks(model: TemplateModel) -> list[str]:
    """An empty block as the last message skips thinking, and none precedes a turn's reasoning."""
    style, faults = REASONING_FORMATS[model.profile.reasoning_format or ""], []
    skip = {"role": "assistant", "content": "<think>\n\n</think>\n\n"}
    for thinking in (True, False):
        options = {"chat_template_kwargs": {"enable_thinking": thinking}}
        prompt = render(model, {"messages": [QUESTION, skip]} | options)
        turn = prompt.text.rpartition(QUESTION["content"])[2]
        answering = prompt.opening in (Opening.ANSWER, Opening.WITHIN_CONTENT)
        if not answering or turn.count(style.open) > 1:
            faults.append(f"thinking is not skipped: {turn!r}")
        turn = render(model, _loop(CALLS[:1]) | options).text.rpartition(QUESTION["content"])[2]
        if THOUGHT in turn and turn.partition(THOUGHT)[0].count(style.open) > 1:
            faults.append(f"a turn has two blocks: {turn!r}")
    return faults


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

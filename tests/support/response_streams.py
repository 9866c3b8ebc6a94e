"""Holds a Responses stream to OpenAI's types, and to the order in which clients expect it."""

from itertools import groupby

from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

_EVENT = TypeAdapter(ResponseStreamEvent)
_TEXT = ["content_part.added", "{0}.delta", "{0}.done", "content_part.done"]
# What comes between an item's `added` and `done`, and where its text ends up.
_STEPS = {
    "reasoning": [step.format("reasoning_text") for step in _TEXT],
    "message": [step.format("output_text") for step in _TEXT],
    "function_call": ["function_call_arguments.delta", "function_call_arguments.done"],
    "custom_tool_call": ["custom_tool_call_input.delta", "custom_tool_call_input.done"],
    "web_search_call": [f"web_search_call.{s}" for s in ("in_progress", "searching", "completed")],
    "tool_search_call": [],
}


def final_response(events):
    """`events` are plain dictionaries. Returns the response that the last one holds."""
    for event in events:
        _EVENT.validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    first, *middle, last = events
    response = last["response"]
    assert (first["type"], first["response"]["output"]) == ("response.created", [])
    assert first["response"]["id"] == response["id"]
    assert last["type"] == f"response.{response['status']}"
    middle = [event for event in middle if event["type"] != "response.in_progress"]
    runs = [(index, list(run)) for index, run in groupby(middle, lambda e: e["output_index"])]
    assert [index for index, _ in runs] == list(range(len(response["output"])))
    for (_, run), item in zip(runs, response["output"], strict=True):
        _check_item(run, item)
    return response


def _check_item(events, item):
    added, *inner, done = events
    assert (added["type"], added["item"]["id"]) == ("response.output_item.added", item["id"])
    assert (done["type"], done["item"]) == ("response.output_item.done", item)
    assert {event["item_id"] for event in inner} <= {item["id"]}
    kinds = [e["type"].removeprefix("response.") for e in inner if "annotation" not in e]
    assert [kind for kind, _ in groupby(kinds)] == _STEPS[item["type"]]
    assert not _text_of(added["item"])
    assert "".join(event.get("delta", "") for event in inner) == _text_of(item)


def _text_of(item):
    text = item.get("input", "") + "".join(part["text"] for part in item.get("content", ()))
    return item["arguments"] if item["type"] == "function_call" else text

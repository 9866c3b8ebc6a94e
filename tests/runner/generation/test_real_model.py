"""SmolLM2 at temperature 1. `benchmarks/schemas.py` runs the whole set."""

import json

import jsonschema

from tests.support.generation import Served, chat, hub_model, tool
from tests.support.models import SMOLLM
from tests.support.schemas import SCHEMAS
from tutti_proto import generation_pb2 as pb

NAMES = ("pydantic-owner", "pydantic-matrix", "pydantic-union", "pydantic-enum")


def request_for(name):
    # A chat prompt would take most of the time on MLX's CPU back end.
    return pb.Request(
        raw=pb.RawPrompt(text="JSON:"),
        response_schema=json.dumps(SCHEMAS[name]),
        sampling=pb.Sampling(temperature=1, top_p=1, seed=1),
    )


def test_replies_validate(engine_name):
    with Served(engine_name, hub_model(SMOLLM, engine_name)) as worker:
        answers = {name: worker.submit(request_for(name)) for name in NAMES}
        for name, answer in answers.items():
            jsonschema.validate(json.loads(answer.whole().content), SCHEMAS[name])


def test_a_model_with_no_call_format_can_be_made_to_call():
    schema = SCHEMAS["pydantic-owner"]
    forced = {"tool_choice": pb.TOOL_CHOICE_REQUIRED, "tool_name": "adopt"}
    with Served("llamacpp", hub_model(SMOLLM, "llamacpp")) as worker:
        answer = worker.ask(chat("A cat.", temperature=1, tools=[tool("adopt", schema)], **forced))
    [call] = answer.seen["tool_calls"]
    assert (call["name"], answer.content) == ("adopt", "")
    jsonschema.validate(call["arguments"], schema)

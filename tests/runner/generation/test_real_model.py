"""SmolLM2 at temperature 1. `benchmarks/schemas.py` runs the whole set."""

import json

import jsonschema

from benchmarks.schema_set import SCHEMAS
from tests.support.models import SMOLLM
from tests.support.scheduling import Served, hub_model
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

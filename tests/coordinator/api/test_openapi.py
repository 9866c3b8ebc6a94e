"""Schemathesis drives a real runner from our own OpenAPI document."""

import os

import pytest
import schemathesis
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from coordinator.api import ENDPOINTS
from coordinator.api.openapi import document

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 10))
SCHEMA = schemathesis.openapi.from_dict(document(ENDPOINTS))
CHECKS = [not_a_server_error, content_type_conformance, response_schema_conformance]


def test_the_served_document_is_valid_openapi(coordinator):
    served = coordinator.http.get("/openapi.json").json()
    schemathesis.openapi.from_dict(served).validate()
    assert served == document(ENDPOINTS)
    for path, operations in served["paths"].items():
        if "get" in operations and "{" not in path:
            assert coordinator.http.get(path).status_code in (200, 503), path


@pytest.mark.parametrize("endpoint", ENDPOINTS, ids=lambda each: f"{each.method} {each.path}")
def test_no_request_gets_a_500_or_an_undocumented_reply(scripted, endpoint):
    operation = SCHEMA[endpoint.path.replace(":path", "")][endpoint.method]
    modes = schemathesis.GenerationMode if endpoint.body else [schemathesis.GenerationMode.POSITIVE]
    cases = st.one_of([operation.as_strategy(generation_mode=mode) for mode in modes])

    @settings(max_examples=EXAMPLES, phases=[Phase.generate])
    @given(cases, st.sampled_from(["harmony", "think"]))
    def check(case, model):
        if isinstance(case.body, dict):
            # Random names would all end in a 404, and random replies need not be long.
            case.body["model"] = model
            case.body.update(dict.fromkeys({"max_completion_tokens", "n"} & case.body.keys(), 2))
            case.body["max_tokens"] = 8
            case.body.pop("keep_alive", None)  # which could unload the shared runner's models
        response = case.call(base_url=scripted().url, timeout=120)
        assert "server_error" not in response.text
        case.validate_response(response, checks=CHECKS)

    check()

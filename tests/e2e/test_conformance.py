"""Every scripted case, through HTTP and gRPC, streamed and whole, on both engines."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.scripted.check import faults, request_for
from tests.support.models import CASES, script_lengths

CHECKED = [case for case in CASES if "expect" in case]


def faults_of(case, runner):
    body = request_for(case, case["format"], script_lengths(case["format"]))
    return faults(case, body, f"{runner.url}/v1", loose=False)


@pytest.mark.parametrize("case", CHECKED, ids=lambda case: f"{case['format']}-{case['id']}")
def test_case(scripted, engine_name, case):
    assert faults_of(case, scripted(engine_name)) == []


def test_cases_do_not_disturb_each_other_in_a_batch(scripted, engine_name):
    runner = scripted(engine_name)
    cases = [case for case in CHECKED if case["format"] == "harmony"]
    with ThreadPoolExecutor(12) as pool:
        found = pool.map(lambda case: (case["id"], faults_of(case, runner)), cases)
    assert {name: wrong for name, wrong in found if wrong} == {}

"""The `control` and `guard` cases, and more of their kinds, on both engines."""

import pytest

from tests.runner.generation.guided_cases import GUIDED_CASES
from tests.support.generation import case_request
from tests.support.models import CASES

# A model with just these scripts is several times smaller, and so faster on MLX's CPU back end.
SCRIPTS = [case for case in CASES if case["group"] != "output"]
CHECKED = [(s, case) for s in (SCRIPTS, GUIDED_CASES) for case in s if "expect" in case]


@pytest.mark.parametrize(("scripts", "case"), CHECKED, ids=[case["id"] for _, case in CHECKED])
def test_case(served, engine_name, scripts, case):
    request = case_request(case, scripts)
    if engine_name == "mlx" and "forever" in case:  # tests/e2e runs these at full length
        request.max_tokens = min(request.max_tokens, 100)
        request.loop_guard.min_tokens = 48 if "-loop-in-" in case["id"] else 0
    seen = served(engine_name, case["format"], scripts).ask(request).seen
    assert {key: seen[key] for key in case["expect"]} == case["expect"]

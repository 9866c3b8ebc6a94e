from contextlib import ExitStack

import pytest

from tests.support.generation import Served
from tests.support.models import CASES, scripted_model


@pytest.fixture(scope="package")
def served():
    """`served(engine, format)` is one shared engine core for a scripted model."""
    started = {}
    with ExitStack() as stack:

        def served_for(engine, format_name, scripts=CASES):
            path = scripted_model(format_name, engine, scripts)
            if path not in started:
                started[path] = stack.enter_context(Served(engine, path))
            return started[path]

        yield served_for

import asyncio
import json
from functools import partial
from pathlib import Path

import pytest

from coordinator.browser.browser import Browser
from coordinator.settings import Settings
from tests.support.fake_site import Site


@pytest.fixture(scope="module")
def site():
    with Site() as started:
        yield started


@pytest.fixture(scope="module")
def run_in_browser(site):
    """Runs a method of a Browser, whose real children may reach `site`."""
    settings = Settings(Path(), searxng=site.url, browse_hosts=(site.host,))
    with asyncio.Runner() as loop:
        started = Browser(settings)
        yield lambda method, *arguments: loop.run(getattr(started, method)(*arguments))


@pytest.fixture(scope="module")
def browser(run_in_browser):
    """`browser(name, arguments, visits)` runs a call."""
    return partial(run_in_browser, "run")


@pytest.fixture
def call(browser):
    """`call(name, **arguments)` runs the next call of one conversation."""
    visits = []

    def run(name, **arguments):
        result = browser(name, json.dumps(arguments), visits)
        visits.extend([result.visit] if result.visit else [])
        return result

    return run

"""Playwright's event loop bars any other in its thread, so it lasts for one module at a time."""

import pytest

from tests.coordinator.dashboard.chatting import GPT_OSS
from tests.coordinator.dashboard.chromium import LAN_NAME, Dashboard, launch
from tests.support.fake_site import Site
from tests.support.fake_worker import BackgroundWorkers
from tests.support.processes import Coordinator


@pytest.fixture(scope="module")
def chromium():
    with launch() as started:
        yield started


@pytest.fixture(scope="module")
def site():
    with Site() as started:
        yield started


@pytest.fixture(scope="module")
def coordinator(site):
    flags = ("--searxng", site.url, "--browse-host", site.host, "--allow-host", LAN_NAME)
    with Coordinator(*flags) as started:
        yield started


@pytest.fixture
def fakes(coordinator):
    with BackgroundWorkers(coordinator) as started:
        yield started


@pytest.fixture
def worker(fakes):
    return fakes.worker("node", **GPT_OSS)


@pytest.fixture
def visit(chromium, coordinator):
    """`visit(path)` opens a tab. A test's tabs share their storage, and must log no fault.

    The first may be given the options of Playwright's `new_context`.
    """
    tabs = []

    def open_tab(path="/", origin=coordinator.url, **options):
        context = tabs[0].page.context if tabs else chromium.new_context(**options)
        tabs.append(Dashboard(context, origin + path))
        return tabs[-1]

    yield open_tab
    for context in chromium.contexts:
        context.close()
    assert [fault for tab in tabs for fault in tab.faults] == []

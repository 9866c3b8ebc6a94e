import pytest

from tests.support.clients import ResponsesClient


@pytest.fixture
def api(coordinator, worker):
    return ResponsesClient(coordinator, worker)

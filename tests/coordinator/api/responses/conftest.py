import pytest

from tests.support.clients import Responder


@pytest.fixture
def api(coordinator, worker):
    return Responder(coordinator, worker)

import pytest

from tests.support.responding import Responder


@pytest.fixture
def api(coordinator, worker):
    return Responder(coordinator, worker)

from pathlib import Path

import pytest

from tests.scripted import build
from tests.support.agents import AGENT_SCRIPTS
from tests.support.clients import DIALECTS, KEY
from tests.support.fake_worker import ScriptedWorker
from tests.support.models import scripted_model
from tests.support.processes import Coordinator, Runner


@pytest.fixture(scope="session")
def coordinator():
    with Coordinator("--alias", "claude-*=aliased", "--queue-timeout", 0.2) as started:
        yield started


@pytest.fixture(scope="session")
def tuned_coordinator():
    """One that wants a key, sends keep-alives at once, and renames the reasoning field."""
    flags = ("--keep-alive", 0.02, "--reasoning-field", "reasoning", "--api-key", KEY)
    with Coordinator(*flags, key=KEY) as started:
        yield started


@pytest.fixture(scope="session")
def agent_runner(tmp_path_factory):
    """A real runner. Its `think` and `harmony` write a long call; its `gemma` loses schemas."""
    gemma = tmp_path_factory.mktemp("lossy") / "gemma"
    build.build([], "gemma", gemma, Path(__file__).with_name("lossy_tools.jinja"))
    models = {
        name: scripted_model(name, "llamacpp", AGENT_SCRIPTS) for name in ("think", "harmony")
    }
    with Runner("llamacpp", models | {"gemma": f"{gemma}.gguf"}, "--context", 2048) as runner:
        yield runner


@pytest.fixture
def worker(coordinator):
    with ScriptedWorker(coordinator) as worker:
        yield worker


@pytest.fixture
def sent(coordinator, worker):
    """`sent(path, **body)` is the request that a body becomes, as the worker gets it."""

    def request_for(path, **body):
        response = coordinator.http.post(path, json={"model": worker.model, **body})
        assert response.status_code == 200, response.text
        return worker.requests[-1]

    return request_for


@pytest.fixture
def refusal(coordinator, worker):
    """`refusal(path, **body)` is the message of the 400 that a body gets, unseen by any worker."""

    def message_for(path, **body):
        before = len(worker.requests)
        response = coordinator.http.post(path, json={"model": worker.model, **body})
        assert (response.status_code, len(worker.requests)) == (400, before), response.text
        error = response.json()["error"]
        return error if isinstance(error, str) else error["message"]

    return message_for


@pytest.fixture(params=DIALECTS, ids=lambda dialect: dialect.name)
def dialect(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param

import gc
import os
import signal
from contextlib import ExitStack

import pytest
from huggingface_hub import snapshot_download, try_to_load_from_cache
from hypothesis import HealthCheck, settings

from tests.support.models import (
    ENGINES,
    FORMATS,
    MINILM,
    RERANKER,
    ROOT,
    SMOLLM,
    SMOLVLM,
    scripted_model,
)
from tests.support.processes import Runner, keep_to_loopback

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
    os.environ["NO_PROXY"] = "127.0.0.1,localhost"
    # Or else tests would see the models that these programs have on this machine.
    os.environ["OLLAMA_MODELS"] = os.environ["LMSTUDIO_HOME"] = os.devnull
    # The tests start hundreds of processes, which would each compile Tutti's source.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that fixtures end their servers
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # or the servers would ignore it too
        signal.signal(signal.SIGHUP, lambda *_: None)


def pytest_sessionstart(session):
    """Fetch the real weights while there is a network, then leave it. The parsers need none."""
    here, parsers = session.config.invocation_params.dir, ROOT / "tests" / "parsers"
    paths = [(here / argument.partition("::")[0]).resolve() for argument in session.config.args]
    if not all(path.is_relative_to(parsers) for path in paths):
        for repo in (SMOLLM, MINILM, RERANKER, SMOLVLM):
            if not isinstance(try_to_load_from_cache(repo, "model.safetensors"), str):
                snapshot_download(repo, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    session.config.isolated = keep_to_loopback()


def pytest_report_header(config):
    return f"network: {'loopback only' if config.isolated else 'not isolated (that needs root)'}"


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """A collection of all that is imported can pause the fake workers until they are dropped."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def scripted():
    """`scripted(engine)` is one shared `runner` that serves each scripted format by its name.

    Tests must leave it as they found it.
    """
    started = {}
    with ExitStack() as stack:

        def runner_for(engine="llamacpp"):
            if engine not in started:
                models = {name: scripted_model(name, engine) for name in FORMATS}
                started[engine] = stack.enter_context(Runner(engine, models))
            return started[engine]

        yield runner_for


@pytest.fixture(params=ENGINES)
def engine_name(request):
    return request.param

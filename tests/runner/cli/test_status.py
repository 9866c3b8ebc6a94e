import pytest
from click.testing import CliRunner

from runner.cli.client import Client
from runner.cli.status import status
from tests.support.fake_worker import ScriptedWorker
from tests.support.processes import Coordinator


@pytest.fixture(scope="module")
def server():
    with (
        Coordinator() as coordinator,
        ScriptedWorker(coordinator, "mini", name="m", context=4096),
        ScriptedWorker(coordinator, "box", name="m", context=32768),
        ScriptedWorker(coordinator, "mini", name="other", context=512),
    ):
        yield coordinator


def lines_of(server):
    result = CliRunner().invoke(status, ["--url", server.url], catch_exceptions=False)
    return [" ".join(line.split()) for line in result.output.splitlines()]


def test_each_context_is_shown_and_a_difference_is_named(server):
    heading, box, mini, other, *notes = lines_of(server)
    assert heading.endswith("STATE CONTEXT REQUESTS TOKENS/S")
    assert "m serving 32768" in box and "m serving 4096" in mini and "serving 512" in other
    (note,) = [note for note in notes if "contexts" in note]
    assert note.startswith("m has different contexts: 4096 on mini; 32768 on box.")


@pytest.mark.parametrize(
    ("left", "state", "ending"),
    [
        (45, "serving", "in 45 s"),
        (-1, "serving", "in 0 s"),
        (290, "serving", "in 5 min"),
        (290, "unloading", "unloading 32768 0 of 64 -"),
    ],
)
def test_an_idle_model_says_when_it_unloads(server, monkeypatch, left, state, ending):
    cluster = server.http.get("/api/cluster").json()
    box = cluster["nodes"][0]
    box["offers"] = [{"model": "m", "error": "", "expires": cluster["time"] + left}]
    box["workers"][0]["state"] = state
    monkeypatch.setattr(Client, "get", lambda *_: cluster)
    assert lines_of(server)[1].endswith(ending)

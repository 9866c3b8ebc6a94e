import time

import pytest

from coordinator.api.ollama.keep_alive import seconds
from coordinator.errors import ApiError
from tests.support.clients import ollama_client
from tests.support.models import chat_body, small_model
from tests.support.processes import Runner

APP = {"Origin": "app://notes"}


@pytest.mark.parametrize(
    ("expected", "spellings"),
    [
        (None, [None, "", " "]),
        (0, [0, 0.0, "0", "0s", "0m", "-0", "0h0m"]),
        (5400, [5400, "5400", "90m", "1h30m", "1.5h", "+1h1800000ms", " 90M "]),
        (0.5, [0.5, ".5s", "500ms", "500000us"]),
        (-1, [-1, -30, "-1", "-1m", "-1h30m", 1e300]),
    ],
)
def test_durations(expected, spellings):
    assert [seconds(each) for each in spellings] == pytest.approx([expected] * len(spellings))


@pytest.mark.parametrize("text", ["m", "1d", "1h30", "1 m", "--1s", "nan", "1e3", "1" * 99 + "x"])
def test_what_is_no_duration_is_refused(text):
    with pytest.raises(ApiError, match="not a duration"):
        seconds(text)


@pytest.mark.parametrize("keep_alive", [0, -1, "1h"])
def test_a_caller_who_may_not_manage_is_answered_without_it(coordinator, worker, keep_alive):
    body = chat_body(worker.model, keep_alive=keep_alive, stream=False)
    reply = coordinator.http.post("/api/chat", json=body, headers=APP).json()
    assert "keep_alive was ignored" in reply["tutti"]["warnings"][0]
    assert not worker.requests[0].HasField("keep_alive")


def test_a_model_stays_as_long_as_it_is_asked_to():
    with Runner("llamacpp", {"m": small_model()}) as runner:
        client = ollama_client(runner.url)

        def hours_left():
            return round((client.ps().models[0].expires_at.timestamp() - time.time()) / 3600)

        (loaded,) = client.ps().models
        assert (loaded.size > 0, loaded.size_vram, loaded.expires_at.year) == (True, 0, 2999)

        assert client.generate("m", keep_alive="1h").done_reason == "load"
        runner.wait_for(lambda: hours_left() == 1, "an expiry")
        assert client.generate("m", "Hello", keep_alive="3h").response
        runner.wait_for(lambda: hours_left() == 3, "a later expiry")

        assert client.chat("m", keep_alive=0).done_reason == "unload"
        assert not client.ps().models
        assert client.generate("m", "Hello", keep_alive=0).response
        runner.wait_for(lambda: not client.ps().models, "the model to be unloaded")

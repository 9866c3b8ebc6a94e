"""Load on request, within the node's memory."""

from tests.support.models import ANSWER, answer_from, chat_body, small_model
from tests.support.processes import Runner


def served(runner):
    (node,) = runner.nodes().values()
    return set(node["models"])


def test_an_idle_model_makes_room_for_the_one_that_is_asked_for():
    models = {"a": small_model(), "b": small_model()}
    with Runner("llamacpp", models, "--name", "n", "--memory", "1K", "--ignore-fit") as runner:
        assert runner.http.post("/api/nodes/n/unload", json={"model": "b"}).is_success
        runner.wait_for(lambda: served(runner) == {"a"})

        assert answer_from(runner, "b") == ANSWER
        runner.wait_for(lambda: served(runner) == {"b"})

        for name in (str(small_model()), "gpt-oss-20b", "openai/gpt-oss-20b"):
            response = runner.http.post("/v1/chat/completions", json=chat_body(name))
            assert response.status_code == 404
        assert served(runner) == {"b"}

"""Stored responses over HTTP: in SQLite, and in Redis."""

import signal
from contextlib import contextmanager

import openai
import pytest

from tests.support.clients import KEY, PATH, ResponsesClient, events_in, openai_client, user
from tests.support.fake_worker import ScriptedWorker, call, say
from tests.support.processes import Coordinator, RedisServer, wait_for

OTHER = {"Authorization": "Bearer another-key"}
ADMIN = {"Authorization": "Bearer the-admin-key"}


@contextmanager
def serving(*flags):
    keys = ("--api-key", KEY, "--api-key", "another-key", "--admin-key", "the-admin-key")
    with Coordinator(*keys, *flags, key=KEY) as coordinator, ScriptedWorker(coordinator) as worker:
        yield ResponsesClient(coordinator, worker)


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="module")
def shared(redis):
    with serving("--redis", redis.url) as api:
        yield api


@pytest.fixture(scope="module")
def embedded():
    with serving() as api:
        yield api


@pytest.fixture(params=["embedded", "shared"])
def api(request):
    api = request.getfixturevalue(request.param)
    api.will([say(content="Hi.")])
    return api


def test_get_and_delete(api, stream):
    response = api.create(stream=stream)
    assert api.responses.retrieve(response["id"]).to_dict() == response
    path = f"{PATH}/{response['id']}"
    assert api.server.http.get(path, params={"stream": "true"}).status_code == 400
    deleted = api.server.http.delete(path).json()
    assert deleted == {"id": response["id"], "object": "response", "deleted": True}
    for action in (api.responses.retrieve, api.responses.delete, api.responses.input_items.list):
        with pytest.raises(openai.NotFoundError, match="kept for 30 days"):
            action(response["id"])


def test_store_false_keeps_nothing(api):
    response = api.create(store=False)
    assert response["store"] is False
    error = api.post(previous_response_id=response["id"]).json()["error"]
    assert error["code"] == "previous_response_not_found"


def test_a_conversation_branches_and_outlives_its_start(api):
    first = api.create("One", instructions="Only for the first.")
    second = api.create("Two", previous_response_id=first["id"])
    api.create("Other", previous_response_id=first["id"])
    assert [message[1] for message in api.messages()] == ["One", "Hi.", "Other"]
    api.responses.delete(first["id"])
    api.create("Three", previous_response_id=second["id"], instructions="New.")
    assert [m[1] for m in api.messages()] == ["New.", "One", "Hi.", "Two", "Hi.", "Three"]


@pytest.mark.parametrize("headers", [OTHER, ADMIN], ids=["another key", "the admin key"])
def test_only_its_own_key_sees_a_response(api, headers):
    response, http = api.create(), api.server.http
    path = f"{PATH}/{response['id']}"
    assert http.get(path, headers=headers).status_code == 404
    assert http.get(f"{path}/input_items", headers=headers).status_code == 404
    assert http.delete(path, headers=headers).status_code == 404
    assert api.post(previous_response_id=response["id"], headers=headers).status_code == 400
    referring = [user("Hello"), {"id": response["output"][0]["id"]}, user("And?")]
    assert api.post(referring, headers=headers).status_code == 400
    assert api.post(referring).status_code == 200


def test_input_items_in_pages(api):
    api.will([say(reasoning="Hm."), call("f", "{}"), call("note", '{"input": "x"}')])
    first = api.create("Go.", tools=[{"type": "custom", "name": "note"}])
    _, function, custom = first["output"]
    given = [
        {"type": "function_call_output", "call_id": function["call_id"], "output": "1"},
        {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "2"},
        *[user(text) | {"id": "the same"} for text in "abc"],
    ]
    second = api.create(given, previous_response_id=first["id"])["id"]
    oldest_first = list(api.responses.input_items.list(second, order="asc", limit=2))
    assert [item.type for item in oldest_first] == [
        *("message", "reasoning", "function_call", "custom_tool_call"),
        *("function_call_output", "custom_tool_call_output", *["message"] * 3),
    ]
    assert list(api.responses.input_items.list(second, limit=4)) == oldest_first[::-1]


@pytest.mark.parametrize(
    "query",
    ["limit=0", "limit=101", "limit=-1", "limit=²", f"limit={'9' * 5000}", "order=up", "after=x"],
    ids=lambda query: query[:12],
)
def test_a_bad_page_query(embedded, query):
    path = f"{PATH}/{embedded.create()['id']}/input_items?{query}"
    response = embedded.server.http.get(path)
    assert (response.status_code, response.json()["error"]["param"]) == (400, query.split("=")[0])


def test_a_response_survives_a_kill_and_a_restart(tmp_path):
    with serving("--home", tmp_path) as api:
        first = events_in(api.post("One", stream=True))[-1]["response"]
        api.server.kill()
    with serving("--home", tmp_path) as api:
        assert api.responses.retrieve(first["id"]).to_dict() == first
        second = api.create("Two", previous_response_id=first["id"])
        assert [message[1] for message in api.messages()] == ["One", "Hi.", "Two"]
        api.server.popen.send_signal(signal.SIGTERM)
        assert api.server.exit_status() == 0
        assert "Traceback" not in api.server.output
    with Coordinator("--home", tmp_path, "--api-key", KEY) as coordinator:
        assert openai_client(coordinator.url).responses.retrieve(second["id"]).to_dict() == second


def test_a_store_that_fails_does_not_cost_the_answer(tmp_path):
    damaged = tmp_path / "responses.sqlite3"
    damaged.write_text("Not a database. " * 100)
    with serving("--home", tmp_path) as api:
        response = api.create(stream=True)
        assert (response["status"], response["store"]) == ("completed", False)
        assert "move the file away" in response["warnings"][0]
        assert damaged.read_text() == "Not a database. " * 100
        damaged.unlink()
        assert api.responses.retrieve(api.create()["id"]).store


def test_coordinators_share_responses_and_outlast_redis(shared, redis):
    shared.will([say(content="Hi.")])
    first = shared.create("One")
    with serving("--redis", redis.url) as other:
        other.create("Two", previous_response_id=first["id"])
        assert [message[1] for message in other.messages()] == ["One", "Hi.", "Two"]
        assert not (other.server.home / "responses.sqlite3").exists()

        redis.signal_all(signal.SIGSTOP)
        try:
            meanwhile = other.create("Three")
            assert other.responses.retrieve(meanwhile["id"]).store
            searched = {"type": "web_search_call", "id": first["output"][0]["id"]}
            assert other.post([user("Go."), searched], store=False).status_code == 200
            away = other.server.http.get(f"{PATH}/{first['id']}")
            assert (away.status_code, away.json()["error"]["code"]) == (503, "store_unavailable")
        finally:
            redis.signal_all(signal.SIGCONT)
        for each in (other, shared):
            get = each.server.http.get
            wait_for(lambda get=get: get(f"{PATH}/{first['id']}").is_success, "Redis to be back")
        other.responses.delete(meanwhile["id"])

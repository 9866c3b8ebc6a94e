"""Background responses, on one coordinator and across two."""

import signal
import threading
from itertools import islice

import openai
import pytest
from redis import Redis

from coordinator.api.responses.background import MAX_RUNS
from tests.coordinator.api.responses.test_stored import ADMIN, OTHER, serving
from tests.support.clients import PATH, events_in, final_response
from tests.support.fake_worker import fail, say
from tests.support.processes import RedisServer, wait_for


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="module")
def alone():
    with serving() as api:
        yield api, api


@pytest.fixture(scope="module")
def pair(redis):
    with serving("--redis", redis.url) as api, serving("--redis", redis.url) as other:
        yield api, other


@pytest.fixture(params=["alone", "pair"])
def apis(request):
    """The coordinator that runs a response, and the one that is asked about it."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def gate():
    gate = threading.Event()
    yield gate
    gate.set()


def reaches(api, response_id, status):
    wait_for(lambda: api.responses.retrieve(response_id).status == status, status)
    return api.responses.retrieve(response_id)


def half_streamed(api, gate):
    """The id and the events of a response that has said "One", and whose client has left."""
    api.will([say(content="One"), gate.wait, say(content=" two.")])
    body = {"model": api.worker.model, "input": "Count.", "background": True}
    with api.responses.create(stream=True, **body) as events:
        seen = [event.to_dict() for event in islice(events, 6)]
    assert seen[-1]["delta"] == "One"
    return seen[0]["response"]["id"], seen


def test_it_is_polled_and_then_continued(apis, gate):
    api, other = apis
    api.will([gate.wait, say(content="Hi.")])
    queued = api.create(background=True)
    assert (queued["status"], queued["background"], queued["output"]) == ("queued", True, [])
    reaches(other, queued["id"], "in_progress")
    assert "has not finished" in other.post(previous_response_id=queued["id"]).text
    assert other.server.http.get(f"{PATH}/{queued['id']}?stream=true").status_code == 400
    gate.set()
    done = reaches(other, queued["id"], "completed")
    assert (done.output_text, done.usage.total_tokens) == ("Hi.", 15)
    assert other.responses.cancel(done.id) == done
    other.create("More.", previous_response_id=done.id)
    assert [message[1] for message in other.messages()] == ["Hello", "Hi.", "More."]


def test_a_stream_outlives_its_client_and_resumes_anywhere(apis, gate):
    api, other = apis
    response_id, seen = half_streamed(api, gate)
    rest = other.responses.retrieve(response_id, stream=True, starting_after=5)
    gate.set()
    events = [*seen, *(event.to_dict() for event in rest)]
    assert final_response(events) == other.responses.retrieve(response_id).to_dict()
    for after in range(-1, len(events) + 1):
        again = other.server.http.get(f"{PATH}/{response_id}?stream=true&starting_after={after}")
        assert (again.status_code, events_in(again)) == (200, events[after + 1 :])
    with other.responses.stream(response_id=response_id) as helper:
        assert helper.get_final_response().output_text == "One two."


def test_cancelling_stops_the_worker_and_keeps_the_text(apis, gate):
    api, other = apis
    response_id, _ = half_streamed(api, gate)
    watching = api.responses.retrieve(response_id, stream=True)
    cancelled = other.responses.cancel(response_id)
    assert (cancelled.status, cancelled.output_text) == ("cancelled", "One")
    assert cancelled.output[0].status == "incomplete"
    assert api.responses.cancel(response_id) == api.responses.retrieve(response_id) == cancelled
    assert list(watching)[-1].response == cancelled
    wait_for(lambda: api.request.id in api.worker.cancels, "the worker to hear of it")


def test_deleting_one_that_runs_is_for_good(apis, gate):
    api, other = apis
    response_id, _ = half_streamed(api, gate)
    other.responses.delete(response_id)
    wait_for(lambda: api.request.id in api.worker.cancels, "the worker to hear of it")
    for query in ("", "?stream=true"):
        assert api.server.http.get(f"{PATH}/{response_id}{query}").status_code == 404


def test_only_its_own_key_reaches_it(apis, gate):
    api, other = apis
    path, http = f"{PATH}/{half_streamed(api, gate)[0]}", other.server.http
    for headers in (OTHER, ADMIN):
        assert http.post(f"{path}/cancel", headers=headers).status_code == 404
        assert http.get(f"{path}?stream=true", headers=headers).status_code == 404
        assert http.delete(path, headers=headers).status_code == 404
    assert api.server.http.get(path).json()["status"] == "in_progress"


def test_refusals_and_failures(alone):
    api, _ = alone
    assert api.post(background=True, tool_choice="required").status_code == 400
    with pytest.raises(openai.BadRequestError, match="only a response made with `background`"):
        api.responses.cancel(api.create()["id"])
    api.will([say(content="Half"), fail("INTERNAL", "it broke")])
    *_, error, last = events_in(api.post(background=True, stream=True))
    failed = api.responses.retrieve(last["response"]["id"])
    assert failed.to_dict() == last["response"]
    assert (failed.status, failed.output_text, error["message"]) == ("failed", "Half", "it broke")


def test_a_key_runs_only_so_many(gate):
    with serving() as api:
        api.will([gate.wait])
        ids = [api.post(background=True).json()["id"] for _ in range(MAX_RUNS)]
        assert api.post(background=True).status_code == 429
        assert api.post(background=True, headers=OTHER).status_code == 200
        api.responses.cancel(ids[0])
        assert api.post(background=True).status_code == 200


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=lambda how: how.name)
def test_after_a_restart_it_has_failed(tmp_path, gate, how):
    with serving("--home", tmp_path) as api:
        response_id, _ = half_streamed(api, gate)
        api.server.popen.send_signal(how)
        api.server.exit_status()
        assert "Traceback" not in api.server.output
    with serving("--home", tmp_path) as api:
        failed = api.responses.retrieve(response_id)
        assert (failed.status, failed.error.code) == ("failed", "server_error")
        assert api.responses.cancel(response_id) == failed


def test_another_coordinator_sees_a_crash_once_the_lease_ends(pair, redis, gate):
    _, other = pair
    with serving("--redis", redis.url) as api, Redis.from_url(redis.url) as store:
        response_id, _ = half_streamed(api, gate)
        reaches(other, response_id, "in_progress")
        api.server.kill()
        [lease] = store.keys(f"tutti:background-leases:*{response_id}")
        assert 0 < store.ttl(lease) <= 10
        store.delete(lease)
    events = events_in(other.server.http.get(f"{PATH}/{response_id}?stream=true"))
    assert [event["sequence_number"] for event in events] == list(range(8))
    assert (events[-2]["type"], events[-1]["response"]["status"]) == ("error", "failed")


def test_events_that_are_gone_are_not_skipped(pair, redis):
    api, other = pair
    api.will([say(content="Hi.")])
    path = f"{PATH}/{api.create(background=True, stream=True)['id']}"
    with Redis.from_url(redis.url) as store:
        pattern = f"tutti:background-events:*{path[-24:]}:2"
        wait_for(lambda: store.keys(pattern), "the event to reach Redis")
        store.delete(*store.keys(pattern))
    assert events_in(other.server.http.get(f"{path}?stream=true"))[-1]["code"] == "events_expired"
    assert other.server.http.get(f"{path}?stream=true&starting_after=1").status_code == 410

"""The hosted web_search tool, against a site and a search server of our own."""

import json
import threading

import pytest

from tests.support.clients import KEY, PATH, ResponsesClient, function, kinds, user
from tests.support.fake_site import Site, article
from tests.support.fake_worker import ScriptedWorker, call, finish, say
from tests.support.processes import TIMEOUT, Coordinator, wait_for
from tutti_proto.generation_pb2 import TOOL_CHOICE_AUTO, TOOL_CHOICE_NONE, Rendered, Update

SEARCH = [{"type": "web_search"}]
FACT = "High water at Brest is at noon, and the tide then falls for six hours. " * 5
ASK = call("web_search", '{"query": "tides"}')


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        site.finds((site.serve("/tides", article("Tides", FACT)), "Tides", "Tables."))
        yield site


@pytest.fixture(scope="module")
def hosting(site):
    flags = ("--hosted-search", "--searxng", site.url, "--browse-host", site.host)
    with Coordinator(*flags, "--keep-alive", 0.05, "--api-key", KEY, key=KEY) as coordinator:
        yield coordinator


@pytest.fixture
def api(hosting):
    with ScriptedWorker(hosting) as worker:
        yield ResponsesClient(hosting, worker)


def test_search_read_and_cite(api, site, stream):
    url = f"{site.url}/tides"
    answer = f"At noon ({url}). Not {site.url}/unseen."
    read = call("extract_page", json.dumps({"url": url}))
    api.will([say(reasoning="Look."), ASK], [read], [say(content=answer)])
    response = api.create(stream=stream, tools=SEARCH, tool_choice=SEARCH[0], max_output_tokens=50)

    _, searched, opened, message = response["output"]
    sources = [{"type": "url", "url": url}]
    assert searched["action"] == {"type": "search", "query": "tides", "sources": sources}
    assert opened["action"] == {"type": "open_page", "url": url}
    [cited] = message["content"][0]["annotations"]
    assert (cited["title"], answer[cited["start_index"] : cited["end_index"]]) == ("Tides", url)
    assert (response["status"], response["usage"]["total_tokens"]) == ("completed", 45)
    assert response["tutti"]["cache_sources"] == {"device": 12, "ram": 0, "disk": 0, "peer": 0}

    rounds = api.worker.requests
    assert [(r.tool_name, r.max_tokens) for r in rounds] == [("web_search", 50), ("", 45), ("", 40)]
    assert api.request.tool_choice == TOOL_CHOICE_AUTO
    assert "browser.open" in api.request.unlisted_tools
    assert api.messages()[1] == ("assistant", "Look.", 'web_search({"query": "tides"})')
    assert "High water" in api.messages()[-1][-1]


@pytest.mark.parametrize("carry", ["previous_response_id", "items", "unstored items"])
def test_what_was_found_is_there_for_the_next_turn(api, carry):
    api.will([ASK], [say(content="Noon.")])
    first = api.create(tools=SEARCH, store=carry != "unstored items")
    if carry == "previous_response_id":
        api.create("Sure?", previous_response_id=first["id"])
    else:
        api.create([user("Hello"), *first["output"], user("Sure?")])
    roles = [message[0] for message in api.messages()]
    assert roles == ["user", "assistant", "tool", "assistant", "user"]
    assert ("no longer" if carry == "unstored items" else "Tables.") in api.messages()[2][-1]


def test_gpt_oss_browses_by_cursor_across_responses(api, site):
    api.will(
        [call("browser.search", '{"query": "tides"}')],
        [say(content="Shall I open it?")],
        [call("browser.open", '{"id": 0}')],
        [call("browser.find", '{"pattern": "noon"}')],
        [say(content="Noon【1†L1-L2】, not 【9†L1】.")],
    )
    first = api.create(tools=SEARCH)
    *_, found, message = api.create("Yes.", True, tools=SEARCH, previous_response_id=first["id"])[
        "output"
    ]
    url = f"{site.url}/tides"
    assert found["action"] == {"type": "find_in_page", "pattern": "noon", "url": url}
    [cited] = message["content"][0]["annotations"]
    assert (cited["url"], cited["start_index"], cited["end_index"]) == (url, 4, 13)


def test_a_failed_visit_is_told_to_the_model(api, site):
    api.will([call("extract_page", json.dumps({"url": f"{site.url}/gone"}))], [say(content="No.")])
    response = api.create(stream=True, tools=SEARCH)
    assert (response["status"], response["output"][0]["status"]) == ("completed", "failed")
    assert "404" in api.messages()[-1][-1]


def test_a_model_that_never_stops_searching_is_stopped(api):
    api.will([ASK])
    response = api.create(tools=SEARCH)
    assert (len(response["output"]), len(api.worker.requests)) == (10, 11)
    assert api.request.tool_choice == TOOL_CHOICE_NONE
    assert response["incomplete_details"] == {"reason": "max_messages"}


def test_max_tool_calls_leaves_the_clients_tools(api):
    api.will([ASK, ASK, ASK], [say(content="Noon.")])
    response = api.create(tools=[*SEARCH, function("f")], max_tool_calls=2)
    assert kinds(response) == ["web_search_call", "web_search_call", "message"]
    assert [tool.name for tool in api.request.tools] == ["f"]
    assert response["warnings"] == ["web_search: 1 call(s) were over the limit."]


@pytest.mark.parametrize("ending", [finish("TOOL_CALLS"), finish("LENGTH")], ids=["spent", "cut"])
def test_no_round_starts_without_tokens(api, ending):
    api.will([ASK, ending])
    response = api.create(tools=SEARCH, max_output_tokens=5)
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert len(api.worker.requests) == 1


def test_a_clients_call_ends_the_response_after_the_search(api):
    api.will([ASK, call("f", "{}")], [say(content="Noon.")])
    tools = [*SEARCH, function("f")]
    first = api.create(stream=True, tools=tools)
    assert (kinds(first), first["status"]) == (["function_call", "web_search_call"], "completed")
    done = {"type": "function_call_output", "call_id": first["output"][0]["call_id"], "output": "1"}
    api.create([done], tools=tools, previous_response_id=first["id"])
    assert [message[:2] for message in api.messages()[2:]] == [
        ("tool", "f"),
        ("tool", "web_search"),
    ]


@pytest.mark.parametrize(
    "tools", [[function("web_search")], [], [{**SEARCH[0], "external_web_access": False}]]
)
def test_the_web_is_not_touched_unless_asked_for(api, site, tools):
    api.will([ASK])
    before = len(site.requests)
    assert kinds(api.create(tools=tools)) == ["function_call"]
    assert len(site.requests) == before


@pytest.mark.parametrize("background", [False, True])
def test_a_page_is_cut_to_the_room_in_the_context(api, site, background):
    url = site.serve("/long", article("Long", FACT * 20))
    api.will([call("extract_page", json.dumps({"url": url}))], [say(content="Noon.")])
    rounds = api.worker.script

    class CountsBytes:
        def __iter__(self):
            text = api.request.raw.text
            return iter([Update(rendered=Rendered(tokens=text.encode()))] if text else rounds)

    api.worker.script = CountsBytes()
    response_id = api.create(tools=SEARCH, background=background)["id"]
    wait_for(lambda: api.responses.retrieve(response_id).output_text == "Noon.", "the answer")
    read = api.messages()[-1][-1]
    assert "High water" in read
    assert "the context is full" in read
    assert len(read) < 4096


def test_a_domain_filter_is_refused(api):
    response = api.post(tools=[SEARCH[0] | {"filters": {"allowed_domains": ["a.test"]}}])
    assert (response.status_code, response.json()["error"]["param"]) == (400, "tools[0].filters")


def test_a_slow_page_gets_keep_alives_and_a_disconnect_ends_it(api, hosting, site):
    dropped = threading.Event()

    def endless():
        try:
            while not dropped.wait(0.02):
                yield "<p>More.</p>"
        finally:
            dropped.set()

    api.will([call("extract_page", json.dumps({"url": site.serve("/slow", endless)}))])
    body = {"model": api.worker.model, "input": "Hello", "tools": SEARCH, "stream": True}
    with hosting.http.stream("POST", PATH, json=body) as response:
        lines = response.iter_lines()
        next(line for line in lines if "web_search_call.searching" in line)
        next(line for line in lines if "response.in_progress" in line)
        wait_for(lambda: site.requests[-1][0] == "/slow", "the visit")
    assert dropped.wait(TIMEOUT)
    assert len(api.worker.requests) == 1
    assert "Traceback" not in hosting.output

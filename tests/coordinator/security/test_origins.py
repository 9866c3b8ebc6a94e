"""Which pages may call which routes, on a real coordinator."""

import httpx
import pytest

from coordinator.errors import ApiError
from coordinator.security.origins import OriginPolicy
from coordinator.settings import Settings
from tests.support.fake_worker import ScriptedWorker
from tests.support.models import chat_body
from tests.support.processes import Coordinator

NAMED = "https://app.example"
PAGE = {"Origin": "http://localhost:3000"}
APPS = [
    *("http://localhost", "https://localhost:5173", "http://127.0.0.1:3000", "http://[::1]:3000"),
    *("http://0.0.0.0:8080", "http://tauri.localhost", "app://obsidian.md", "file://"),
    *("tauri://localhost", "vscode-webview://1a2b3c", "vscode-file://vscode-app"),
]
SITES = [
    *("null", "", "https://evil.example", "http://localhost.example.com", "http://notlocalhost"),
    *(
        "http://127.0.0.1.example.com",
        "http://localhost@example.com",
        "http://localhost:80.example",
    ),
    *("http://example.com/.localhost", "http://192.168.1.9", "myapp://x", "chrome-extension://x"),
]
MANAGING = [
    *("POST /api/pull", "POST /api/nodes/mini/unload", "POST /api/nodes/mini/drain"),
    *("GET /api/join", "GET /api/cluster", "GET /api/requests", "GET /api/keys", "GET /metrics"),
    *("POST /api/keys", "POST /api/browser/call", "POST /api/dashboard/chat"),
    *("POST //api//pull", "GET //api/join", "POST /api/pul%6C"),
]


@pytest.fixture(scope="module")
def local():
    with Coordinator("--cors", NAMED) as coordinator:
        yield coordinator


@pytest.fixture(scope="module")
def keyed():
    with Coordinator("--admin-key", "root", "--allow-host", "*.lan") as coordinator:
        yield coordinator


@pytest.fixture(scope="module")
def model(local):
    with ScriptedWorker(local) as worker:
        yield worker.model


def preflight(server, path, origin):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-a"}
    return server.http.options(server.url + path, headers={"Origin": origin, **asking})


@pytest.mark.parametrize("origin", [*APPS, NAMED])
def test_local_apps_and_named_origins_get_inference(local, model, origin):
    for path in ("/api/chat", "/v1/chat/completions", "/v1/messages"):
        allowed = preflight(local, path, origin)
        assert allowed.headers["access-control-allow-headers"] == "x-a"
        body = chat_body(model, max_tokens=9)
        for reply in (allowed, local.http.post(path, json=body, headers={"Origin": origin})):
            assert reply.status_code == 200
            assert reply.headers["access-control-allow-origin"] == origin


@pytest.mark.parametrize("origin", SITES)
def test_other_sites_get_nothing(local, origin):
    listing = local.http.get("/api/tags", headers={"Origin": origin})
    for reply in (listing, preflight(local, "/api/chat", origin)):
        assert reply.status_code == 403
        assert "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize("route", MANAGING)
def test_local_apps_manage_nothing(local, model, route):
    method, path = route.split()
    sent = local.http.request(method, local.url + path, json={"model": model}, headers=PAGE)
    for reply in (sent, preflight(local, path, PAGE["Origin"])):
        assert (reply.status_code, "only for inference" in reply.text) == (403, True)
        assert "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize("origin", [NAMED, None])
def test_the_dashboard_and_named_origins_manage(local, origin):
    assert local.http.get("/api/cluster", headers={"Origin": origin or local.url}).json()["admin"]


def test_a_local_app_needs_a_key_where_others_do_and_is_no_admin_with_any(keyed):
    assert preflight(keyed, "/api/chat", PAGE["Origin"]).status_code == 200
    refused = keyed.http.get("/api/tags", headers=PAGE)
    assert refused.status_code == 401
    assert refused.headers["access-control-allow-origin"] == PAGE["Origin"]
    with ScriptedWorker(keyed) as worker:
        body, headers = {"model": worker.model, "keep_alive": 0}, PAGE | {"x-api-key": "root"}
        assert keyed.http.get("/api/tags", headers=headers).status_code == 200
        assert keyed.http.post("/api/generate", json=body, headers=headers).status_code == 403


def test_a_local_app_reads_only_what_local_apps_stored(local, model):
    def stored(headers):
        reply = local.http.post(
            "/v1/responses", json={"model": model, "input": "a"}, headers=headers
        )
        return f"/v1/responses/{reply.json()['id']}"

    assert local.http.get(stored({}), headers=PAGE).status_code == 404
    assert local.http.get(stored(PAGE), headers=PAGE).status_code == 200


@pytest.mark.parametrize("path", ["//api/tags", "/api//tags", "/health//api/tags"])
def test_doubled_slashes_open_no_route_without_a_key(keyed, path):
    assert httpx.get(keyed.url + path).status_code == 401


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:8000", 200),
        ("[::1]:8000", 200),
        ("host.docker.internal:8000", 200),
        ("box.lan", 200),
        ("evil.example", 403),
        ("localhost.evil.example", 403),
    ],
)
def test_a_rebound_name_is_refused(keyed, host, status):
    reply = keyed.http.get("/v1/models", headers={"Host": host, "x-api-key": "root"})
    assert reply.status_code == status


@pytest.mark.parametrize(
    ("allowed", "host", "origin", "fetch_site", "is_own"),
    [
        ("box.lan", "127.0.0.1:8000", "http://box.lan:8080", None, True),
        ("box.lan", "box.lan", "http://BOX.lan:8080", None, True),
        ("box.lan", "box.lan:8000", "http://box.lan", None, True),
        ("box.lan upstream", "upstream", "http://box.lan", None, True),
        ("*.lan", "127.0.0.1:8000", "http://box.lan", None, True),
        ("*", "box.lan", "http://box.lan:8080", None, True),
        ("", "127.0.0.1:8000", "http://localhost:8080", "same-origin", True),
        ("", "127.0.0.1:8000", "http://box.lan", None, False),
        ("", "127.0.0.1:8000", "https://rebound.example", "same-origin", False),
        ("", "localhost", "http://localhost:3000", None, False),
        ("localhost", "127.0.0.1:8000", "http://localhost:3000", "cross-site", False),
        ("box.lan", "box.lan", "https://box.lan:3000", "same-site", False),
        ("box.lan", "box.lan:8000", "http://box.lan:3000", None, False),
        ("box.lan", "box.lan", "app://box.lan", None, False),
        ("*.lan", "box.lan", "http://other.lan", None, False),
        ("*", "127.0.0.1:8000", "https://evil.example", None, False),
    ],
)
def test_own_pages_behind_a_proxy(tmp_path, allowed, host, origin, fetch_site, is_own):
    policy = OriginPolicy(Settings(tmp_path, allowed_hosts=tuple(allowed.split())))
    headers = {b"host": host, b"origin": origin, b"sec-fetch-site": fetch_site}
    scope = {"path": "/api/join", "headers": [(k, v.encode()) for k, v in headers.items() if v]}
    if is_own:
        assert policy.admit(scope) is False
    else:
        with pytest.raises(ApiError, match="Pages from"):
            policy.admit(scope)

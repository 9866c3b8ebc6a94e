"""Clients on several loopback addresses, of which 127.0.1.0/24 is trusted."""

import asyncio
from ipaddress import ip_network

import httpx
import pytest

from tests.support.accounts import ADMIN, add_key, bearer
from tests.support.cluster import in_loop, open_cluster, with_cluster
from tests.support.models import chat_body

pytestmark = pytest.mark.linux  # where all of 127/8 is loopback
TRUSTING = {"trusted_subnets": (ip_network("127.0.1.0/24"),), **ADMIN}
INSIDE, OUTSIDE = "127.0.1.7", "127.0.2.7"


async def send(cluster, source, path="/api/tags", headers=None, body=None):
    transport = httpx.AsyncHTTPTransport(local_address=source, verify=False)
    url = f"http://127.0.0.1:{cluster.coordinator.port}{path}"
    async with httpx.AsyncClient(transport=transport, timeout=None) as http:
        return await http.request(
            "GET" if body is None else "POST", url, headers=headers, json=body
        )


@pytest.mark.parametrize("host", ["127.0.0.1", "::"])
@in_loop
async def test_only_the_connections_own_address_counts(host):
    async with open_cluster(host=host, **TRUSTING) as cluster:
        assert (await send(cluster, INSIDE)).status_code == 200
        assert (await send(cluster, OUTSIDE)).status_code == 401
        for header in ("X-Forwarded-For", "X-Real-IP", "Forwarded", "Via"):
            faked = await send(cluster, OUTSIDE, headers={header: INSIDE})
            proxied = await send(cluster, INSIDE, headers={header: OUTSIDE})
            assert (faked.status_code, proxied.status_code) == (401, 401)


@with_cluster(**TRUSTING)
async def test_it_gets_inference_and_nothing_else(cluster):
    worker = await cluster.worker("w")
    asked = send(cluster, INSIDE, "/v1/responses", bearer("placeholder"), {"input": "Hi"})
    response, _ = await asyncio.gather(asked, worker.answer())
    stored = f"/v1/responses/{response.json()['id']}"
    assert (await send(cluster, INSIDE, stored)).status_code == 200
    assert (await send(cluster, "127.0.1.8", stored)).status_code == 404
    assert [row["key"] for row in (await cluster.get("/api/usage"))["usage"]] == [
        f"(subnet {INSIDE})"
    ]
    for path in ("/metrics", "//metrics", "/api/cluster", "/api/join", "/api/keys", "/api/usage"):
        assert (await send(cluster, INSIDE, path)).status_code in (401, 404)
    for path in ("/api/keys", "/api/nodes/w/drain", "/api/reload", "/api/browser/call"):
        assert (await send(cluster, INSIDE, path, body={"name": "x"})).status_code == 401


@with_cluster(**TRUSTING)
async def test_a_real_key_keeps_its_rights_and_limits_there(cluster):
    await cluster.worker("w")
    assert (await send(cluster, INSIDE, "/api/join", bearer("root"))).status_code == 200
    key = bearer(await add_key(cluster, "alice", models=["other"]))
    assert (await send(cluster, INSIDE, "/api/chat", key, chat_body())).status_code == 403
    await cluster.http.post("/api/keys/revoke", json={"name": "alice"})
    assert (await send(cluster, INSIDE, headers=key)).status_code == 401


@with_cluster(cors_origins=("*",), **TRUSTING)
async def test_any_web_page_does_not_inherit_its_visitors_trust(cluster):
    response = await send(cluster, INSIDE, headers={"Origin": "https://site.example"})
    assert response.status_code == 401

"""Keys and rates, on a real coordinator."""

import json
import ssl
import subprocess

import httpx
import pytest

from tests.support.models import chat_body
from tests.support.processes import Coordinator


@pytest.fixture(scope="module")
def local():
    with Coordinator() as coordinator:
        yield coordinator


@pytest.fixture(scope="module")
def keyed():
    keys = ("--api-key", "plain", "--api-key", "slow:2", "--admin-key", "root")
    with Coordinator(*keys, "--queue-timeout", 0.1) as coordinator:
        yield coordinator


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def test_loopback_needs_no_key_and_stores_no_secret(local):
    assert local.http.get("/v1/models").status_code == 200
    assert not (local.home / "secrets.json").exists()


def test_another_address_makes_keys_and_keeps_them_across_restarts(tmp_path):
    flags = ("--host", "0.0.0.0", "--home", tmp_path / "home")
    with Coordinator(*flags) as first:
        stored = json.loads((tmp_path / "home" / "secrets.json").read_text())
        assert stored["api_key"] in first.output
        assert first.http.get("/v1/models").status_code == 401
    with Coordinator(*flags) as second:
        assert second.http.get("/v1/models", headers=bearer(stored["api_key"])).status_code == 200
        assert stored["api_key"] not in second.output


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 401),
        (bearer("plai"), 401),
        (bearer("slow:2"), 401),
        ({"Authorization": b"Bearer \xff"}, 401),
        (bearer("plain"), 200),
        ({"Authorization": "bearer plain"}, 200),
        ({"x-api-key": "plain"}, 200),
        ({"x-api-key": "plain", **bearer("placeholder")}, 200),
    ],
)
def test_keys(keyed, headers, status):
    assert keyed.http.get("/v1/models", headers=headers).status_code == status


@pytest.mark.parametrize("path", ["/metrics", "/api/cluster", "/api/tags", "/api/join", "/nope"])
def test_routes_need_a_key(keyed, path):
    assert keyed.http.get(path).status_code == 401


def test_probes_need_neither_key_nor_known_host(keyed):
    assert keyed.http.get("/health", headers={"Host": "balancer"}).status_code == 200
    assert keyed.http.get("/ready", headers={"Host": "balancer"}).status_code == 503


def test_managing_nodes_needs_the_admin_key(keyed):
    def drain(key):
        return keyed.http.post("/api/nodes/box/drain", json={}, headers=bearer(key)).status_code

    assert (drain("plain"), drain("root")) == (403, 404)


def test_a_rate_limit_binds_its_key_alone(keyed):
    def ask(key):
        return keyed.http.post("/v1/chat/completions", json=chat_body(), headers=bearer(key))

    # Five, so that the limit is met even if a new minute begins among them.
    refused = [reply for reply in (ask("slow") for _ in range(5)) if reply.status_code == 429]
    assert 1 <= len(refused) <= 3
    assert 1 <= int(refused[0].headers["retry-after"]) <= 60
    assert ask("plain").status_code != 429


def test_https(tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost".split()  # noqa: SIM905
    names = ["-addext", "subjectAltName=DNS:localhost"]
    subprocess.run([*request, *names, "-keyout", key, "-out", certificate], check=True)
    with Coordinator("--tls-cert", certificate, "--tls-key", key) as coordinator:
        trust = ssl.create_default_context(cafile=certificate)
        assert httpx.get(f"https://localhost:{coordinator.port}/health", verify=trust).is_success

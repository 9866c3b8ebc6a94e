"""Every address here is one of the test's own servers."""

import asyncio
import gzip
import itertools
import socket
import ssl
import time
import tracemalloc
import zlib

import httpx
import pytest

from coordinator.browser import fetch, guard
from coordinator.browser.fetch import Fetcher, FetchLimits
from coordinator.browser.guard import AddressGuard
from coordinator.browser.hosts import AllowedHosts
from coordinator.browser.results import BrowseError
from coordinator.security.secrets import ensure_secrets
from tests.support.fake_site import Site
from tutti_proto.transport import TLS_NAME

MAPPED = "::ffff:127.0.0.1"


def get(url, allowed=("127.0.0.1",), answers=None, **limits):
    """`answers` are the resolver's, in turn."""
    answers = answers or itertools.repeat("127.0.0.1")

    async def resolve(host):
        return [next(answers)]

    return asyncio.run(
        Fetcher(AddressGuard(AllowedHosts(allowed), resolve), FetchLimits(**limits)).get(url)
    )


def test_redirects_are_followed_without_cookies(site):
    site.serve("/new/page", "moved here")
    site.serve("/new/hop", "", status=308, Location="page#top", Set_Cookie="a=b")
    download = get(site.redirect("/old", "/new/hop"))
    assert (download.url, download.body) == (f"{site.url}/new/page", b"moved here")
    assert "Cookie" not in site.requests[-1][1]


@pytest.mark.parametrize("host", ["127.0.0.1", f"[{MAPPED}]", "inside.test"])
def test_a_private_host_is_never_dialled_directly_or_by_a_redirect(site, host):
    with Site() as inside:
        secret = f"http://{host}:{inside.port}/secret"
        for url in (secret, site.redirect("/lure", secret)):
            with pytest.raises(BrowseError, match="not on the public internet"):
                get(url, [site.host])
        assert inside.requests == []


def test_a_redirect_cannot_leave_http(site, tmp_path):
    with pytest.raises(BrowseError, match="Only http and https"):
        get(site.redirect("/to-file", tmp_path.as_uri()))


def test_the_address_that_was_checked_is_dialled_and_each_hop_is_checked_anew(site, monkeypatch):
    monkeypatch.setattr(guard, "is_global", lambda address: str(address) == "127.0.0.1")
    name = f"rebinding.test:{site.port}"
    site.serve("/first", "public")
    answers = iter(["127.0.0.1", MAPPED])
    assert get(f"http://{name}/first", (), answers).body == b"public"
    assert (list(answers), site.requests[-1][1]["Host"]) == ([MAPPED], name)

    site.redirect("/again", "/first")
    with pytest.raises(BrowseError, match="not on the public internet"):
        get(f"http://{name}/again", (), iter(["127.0.0.1", MAPPED]))
    assert site.requests[-1][0] == "/again"


def test_a_proxy_in_the_environment_is_not_used(site, monkeypatch):
    with Site() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.delenv("NO_PROXY")
        assert get(site.serve("/direct", "hi")).body == b"hi"
        assert proxy.requests == []


def test_the_certificate_must_match_the_name(tmp_path, monkeypatch):
    secrets, _ = ensure_secrets(tmp_path)
    (pem := tmp_path / "pem").write_text(secrets.certificate + secrets.private_key)
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    serving.load_cert_chain(pem)
    with Site(serving) as site:
        site.serve("/", "secure")
        with pytest.raises(BrowseError, match="CERTIFICATE_VERIFY_FAILED"):
            get(f"https://{TLS_NAME}:{site.port}/", [TLS_NAME])
        trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trusting.load_verify_locations(cadata=secrets.certificate)
        monkeypatch.setattr(fetch, "_trusted", lambda: trusting)
        assert get(f"https://{TLS_NAME}:{site.port}/", [TLS_NAME]).body == b"secure"
        with pytest.raises(BrowseError, match="mismatch"):
            get(f"https://other.test:{site.port}/", ["other.test"])


def test_a_host_whose_first_address_is_down_is_tried_at_its_next(site, monkeypatch):
    dial = httpx.AsyncHTTPTransport.handle_async_request

    async def without_ipv6(transport, request):
        if request.url.host == "::1":
            raise httpx.ConnectError("no route")
        return await dial(transport, request)

    async def resolve(host):
        return ["::1", "127.0.0.1"]

    monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", without_ipv6)
    site.serve("/dual", "reached")
    fetcher = Fetcher(AddressGuard(AllowedHosts(["dual.test"]), resolve))
    assert asyncio.run(fetcher.get(f"http://dual.test:{site.port}/dual")).body == b"reached"


def test_redirects_are_counted(site):
    before = len(site.requests)
    with pytest.raises(BrowseError, match="over 3 redirects"):
        get(site.redirect("/circle", "/circle"), redirects=3)
    assert len(site.requests) - before == 4


@pytest.mark.parametrize(
    ("body", "truncated"),
    [(b"x" * 1000, False), (b"x" * 1001, True), (lambda: itertools.repeat(b"x" * 999), True)],
    ids=["at the cap", "oversized", "endless"],
)
def test_a_body_is_cut_at_the_cap(site, body, truncated):
    download = get(site.serve("/big", body), size=1000)
    assert (download.body, download.truncated) == (b"x" * 1000, truncated)


@pytest.mark.parametrize(("name", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_the_cap_counts_bytes_after_decompression(site, name, pack):
    assert get(site.serve("/packed", pack(b"small"), Content_Encoding=name)).body == b"small"
    url = site.serve("/bomb", pack(bytes(30_000_000)), Content_Encoding=name)
    tracemalloc.start()
    download = get(url, size=1000)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (len(download.body), download.truncated) == (1000, True)
    assert peak < 3_000_000


def test_a_trickle_ends_at_the_total_time(site):
    def trickle():
        while True:
            yield b"."
            time.sleep(0.01)

    with pytest.raises(BrowseError, match=r"took over 0\.2 seconds"):
        get(site.serve("/slow", trickle), seconds=0.2)


def test_a_file_that_is_not_text_is_not_downloaded(site):
    download = get(site.serve("/film", lambda: itertools.repeat(b"x"), "Video/MP4"))
    assert (download.content_type, download.body) == ("video/mp4", None)


@pytest.mark.parametrize(
    ("headers", "words"),
    [
        ({"Content_Encoding": "gzip"}, "damaged compressed data"),
        ({"Content_Encoding": "br"}, "compressed as 'br'"),
        ({"Content_Length": "999"}, "could not be reached"),
    ],
)
def test_a_broken_reply_is_explained(site, headers, words):
    with pytest.raises(BrowseError, match=words):
        get(site.serve("/broken", "plain", **headers))


def test_a_server_that_never_answers_is_given_up():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(BrowseError, match="took"):
        get(f"http://127.0.0.1:{silent.getsockname()[1]}/", seconds=0.1)

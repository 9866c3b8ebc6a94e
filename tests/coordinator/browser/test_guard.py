"""Nothing here opens a connection: the guard only says what may be dialled."""

import asyncio
import socket
from ipaddress import IPv6Address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.browser.guard import AddressGuard, parse_url
from coordinator.browser.hosts import AllowedHosts, is_global
from coordinator.browser.results import BrowseError
from coordinator.errors import StartupError

PUBLIC = ["93.184.215.14", "2606:2800:21f:cb07::1", "64:ff9b::5db8:d70e"]
PRIVATE = """0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.1 127.0.0.1 127.9.9.9 168.63.129.16 169.254.1.1
172.16.0.1 192.0.0.192 192.0.2.1 192.88.99.1 192.168.1.1 198.18.0.1 224.0.0.1 240.0.0.1
255.255.255.255 :: ::1 ::10.0.0.1 ::ffff:127.0.0.1 ::ffff:10.0.0.1 ::ffff:0:10.0.0.1
64:ff9b::10.0.0.1 64:ff9b:1::1 2001::1 2001:db8::1 2002:a00:1:: fc00::1 fd00::1 fe80::1 fec0::1
ff02::1 ff0e::1""".split()  # noqa: SIM905


def addresses(url, answers=(), allowed=()):
    async def resolve(host):
        if not answers:
            raise socket.gaierror
        return list(answers)

    return asyncio.run(AddressGuard(AllowedHosts(allowed), resolve).addresses(parse_url(url)))


def literal(address):
    return f"http://[{address}]/" if ":" in address else f"http://{address}/"


@pytest.mark.parametrize("address", PUBLIC)
def test_a_global_address_passes(address):
    assert addresses("https://site.test/", [address]) == addresses(literal(address)) == [address]


@pytest.mark.parametrize("address", PRIVATE)
def test_any_other_is_refused_however_it_is_reached(address):
    for url, answers in [
        (literal(address), PUBLIC),
        ("http://site.test/", [address]),
        ("http://site.test/", [*PUBLIC, address]),
    ]:
        with pytest.raises(BrowseError, match="not on the public internet"):
            addresses(url, answers)


@pytest.mark.parametrize("host", ["2130706433", "0x7f.1", "127.1", "0177.0.0.1", "localhost."])
def test_other_spellings_are_judged_by_what_they_resolve_to(host):
    with pytest.raises(BrowseError):
        addresses(f"http://{host}/", ["127.0.0.1"])


@given(st.ip_addresses(v=4))
def test_wrapping_an_address_in_ipv6_never_makes_it_global(address):
    wrapped = [f"::ffff:{address}", f"::{address}", f"64:ff9b::{address}"]
    six_to_four = IPv6Address(0x2002 << 112 | int(address) << 80)
    assert any(map(is_global, [*map(IPv6Address, wrapped), six_to_four])) == is_global(address)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("file:///notes.txt", "Only http and https"),
        ("ftp://site.test/", "Only http and https"),
        ("javascript:alert(1)", "Only http and https"),
        ("data:text/html,hi", "Only http and https"),
        ("http://", "no valid host"),
        ("http://site.test:99999/", "no valid host and port"),
        ("http://site.test:0/", "no valid host and port"),
        ("http://site.test/a\r\nX: y", "not a valid URL"),
        ("http://xn--/", "not a valid URL"),
        ("http://me:secret@site.test/", "user name or password"),
        ("http://nowhere.test/", "was not found"),
    ],
)
def test_a_bad_url_says_what_is_wrong(url, words):
    with pytest.raises(BrowseError, match=words):
        addresses(url)


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("site.test/a#part", "https://site.test/a"),
        ("site.test:8443/a", "https://site.test:8443/a"),
        ("HTTP://Bücher.test/é", "http://xn--bcher-kva.test/%C3%A9"),
    ],
)
def test_urls_are_read_as_people_write_them(text, url):
    assert str(parse_url(text)) == url


@given(st.text("htps:/@[]%.#?\\1aé \x00", max_size=24))
def test_any_text_is_a_url_or_a_clear_refusal(text):
    with pytest.raises(BrowseError):
        addresses("http://" + text, ["10.0.0.1"])


@pytest.mark.parametrize(
    ("entry", "url", "passes"),
    [
        ("Wiki.test", "http://wiki.test.:81/", True),
        ("wiki.test", "http://evil-wiki.test/", False),
        ("wiki.test", "http://wiki.test.evil.test/", False),
        ("wiki.test", "http://10.0.0.1/", False),
        ("wiki.test:443", "https://wiki.test/", True),
        ("wiki.test:443", "http://wiki.test/", False),
        ("*.corp.test", "http://a.b.corp.test/", True),
        ("*.corp.test", "http://evilcorp.test/", False),
        ("bücher.test", "http://bücher.test/", True),
        ("::1", "http://[0::1]/", True),
        ("[::1]:81", "http://[::1]:82/", False),
    ],
)
def test_an_operator_allows_hosts_by_name(entry, url, passes):
    if passes:
        assert addresses(url, ["10.0.0.1"], [entry])
    else:
        with pytest.raises(BrowseError):
            addresses(url, ["10.0.0.1"], [entry])


@pytest.mark.parametrize("entry", ["", "*", "http://wiki.test", "10.0.0.0/8", "a b", "wiki:x"])
def test_an_entry_that_is_no_host_stops_the_start(entry):
    with pytest.raises(StartupError, match="HOST:PORT"):
        AllowedHosts([entry])

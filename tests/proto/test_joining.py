import pytest

from tutti_proto.joining import is_loopback, join_address, split_address


@pytest.mark.parametrize(
    ("address", "parts"),
    [
        ("mini.local", ("mini.local", 50051)),
        (" 10.0.0.2:7 ", ("10.0.0.2", 7)),
        ("[::1]:9000", ("::1", 9000)),
    ],
)
def test_addresses_round_trip(address, parts):
    assert split_address(address) == split_address(join_address(*parts)) == parts


@pytest.mark.parametrize("address", ["", "::1", "a:0", "a:b", "unix:/run/x", "a b:1", "a:１"])
def test_what_is_no_address_is_refused(address):
    with pytest.raises(ValueError, match="HOST:PORT"):
        split_address(address)


def test_only_this_machine_is_loopback():
    assert all(map(is_loopback, ["127.0.0.1", "127.9.9.9", "::1", "LOCALHOST"]))
    assert not any(map(is_loopback, ["0.0.0.0", "::", "", "127.0.0.1.example", "localhost.lan"]))

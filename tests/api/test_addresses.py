import pytest

from kvmesh_api.addresses import is_loopback, join_address, parse_addresses, split_address
from kvmesh_api.errors import InvalidRequest
from support.fuzzing import mutated_texts


@pytest.mark.parametrize(
    ("address", "parts"),
    [("10.0.0.1:7400", ("10.0.0.1", 7400)), ("[::1]:0", ("::1", 0)), ("a-0.b.svc.:65535", ("a-0.b.svc.", 65535))],
)
def test_an_address_splits_and_joins(address, parts):
    assert split_address(address) == parts
    assert join_address(*parts) == address


@pytest.mark.parametrize(
    "address", ["", "host", ":80", "host:", "host:65536", "::1:80", "[1:2]:80", "unix:/a:1", "http://a:1", "a:1\n"]
)
def test_what_is_not_host_and_port_is_refused(address):
    with pytest.raises(InvalidRequest, match="HOST:PORT"):
        split_address(address)


def test_a_list_drops_spaces_gaps_and_repeats():
    assert parse_addresses(" a:1, b:2,,a:1,") == ("a:1", "b:2")


def test_only_what_is_surely_this_machine_is_loopback():
    assert all(map(is_loopback, ["127.0.0.1", "127.9.9.9", "::1", "localhost"]))
    assert not any(map(is_loopback, ["0.0.0.0", "::", "", "192.0.2.1", "127.0.0.1.invalid", "localhost.invalid"]))


def test_fuzzed_text_is_an_address_that_round_trips_or_is_refused():
    for text in mutated_texts(["127.0.0.1:7400", "[::1]:80", "node-1.kvmesh:65535"], seed=5):
        try:
            host, port = split_address(text)
        except InvalidRequest as error:
            assert len(str(error)) < 3200 and str(error).isprintable()
        else:
            assert split_address(join_address(host, port)) == (host, port)
            assert host.isascii() and not set(host) & set("/ ,@?#\n")

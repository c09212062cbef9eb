"""The address rules. Nothing here opens a connection."""

from ipaddress import IPv6Address, ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vfnb.records.errors import ConfigError
from vfnb.records.task_data import NetworkPolicy
from vfnb.runtimes.network import Destination, Rule, is_public, parse_rule, permits

PUBLIC = "93.184.216.34"


def allowed(host, address=PUBLIC, scheme="https", port=443, **rules):
    return permits([NetworkPolicy(**rules)], Destination.of(scheme, host, port), ip_address(address))


@pytest.mark.parametrize(
    "address",
    """127.0.0.1 127.9.9.9 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.100.100.200 168.63.129.16
    224.0.0.1 255.255.255.255 :: ::1 fe80::1 fd00:ec2::254 fec0::1 ff02::1 ::ffff:127.0.0.1 ::127.0.0.1
    64:ff9b::10.0.0.1 2002:7f00:1::""".split(),  # noqa: SIM905
)
def test_no_wildcard_covers_an_address_that_is_not_public(address):
    assert not allowed(address, address)
    assert not allowed("a.example.com", address, allow=["*", "*.example.com", "*:443", "0.0.0.0/0", "::/0"])


def test_a_star_covers_public_addresses():
    assert allowed("example.com") and allowed(PUBLIC) and allowed("example.com", "2606:2800:220:1::1")


def test_a_rule_can_name_an_address_that_is_not_public():
    assert allowed("10.1.2.3", "10.1.2.3", allow=["10.0.0.0/8"])
    assert allowed("mirror.corp", "10.1.2.3", allow=["*", "10.1.2.3"])
    assert allowed("mirror.corp", "10.1.2.3", allow=["mirror.corp"])
    assert allowed("localhost", "::1", allow=["localhost:443"])
    assert allowed("::1", "::1", allow=["https://[::1]:443"])
    assert not allowed("127.0.0.1", "127.0.0.1", allow=["*", "127.0.0.1:8000"])


@pytest.mark.parametrize("address", ["127.0.0.1", "169.254.169.254", "0.0.0.0"])
def test_an_allowed_name_cannot_be_pointed_at_this_machine_or_its_link(address):
    assert not allowed("example.com", address, allow=["example.com"])


def test_a_blocked_domain_covers_its_subdomains_and_an_allowed_one_does_not():
    assert not allowed("A.Example.COM.", block=["example.com"])
    assert allowed("notexample.com", block=["example.com"])
    assert not allowed("a.example.com", allow=["example.com"])
    assert allowed("a.b.example.com", allow=["*.example.com"])
    assert not allowed("example.com", allow=["*.example.com"])
    assert not allowed("example.com.other.org", allow=["example.com"])


def test_a_blocked_address_is_blocked_under_any_name():
    assert not allowed("example.com", block=["93.184.0.0/16"])
    assert not allowed("example.com", f"::ffff:{PUBLIC}", block=[PUBLIC])


def test_scheme_and_port_narrow_a_rule():
    rules = {"allow": ["https://example.com:8443"]}
    assert allowed("example.com", port=8443, **rules)
    assert not allowed("example.com", **rules)
    assert not allowed("example.com", scheme="http", port=8443, **rules)


def test_allows_intersect_and_blocks_unite():
    policies = [NetworkPolicy(allow=["*.org", "a.com"]), NetworkPolicy(allow=["?.*"]), NetworkPolicy(block=["b.org"])]
    hosts = ["a.com", "a.org", "b.org", "b.com", "ab.org"]
    reached = [host for host in hosts if permits(policies, Destination.of("http", host, 80), ip_address(PUBLIC))]
    assert reached == ["a.com", "a.org"]


@pytest.mark.parametrize("rule", ["", "a.com/path", "ftp://a.com", "a.com:0", "a.com:99999", "a b", "me@a.com", "[1]"])
def test_a_bad_rule_is_explained(rule):
    with pytest.raises(ConfigError, match="not a network rule"):
        parse_rule(rule)


@given(st.text("ab1.*:/[]htps ", max_size=14))
def test_any_text_is_a_rule_or_a_clear_error(text):
    try:
        assert isinstance(parse_rule(text), Rule)
    except ConfigError as error:
        assert repr(text) in str(error)


@given(st.ip_addresses(v=4))
def test_an_ipv4_address_is_judged_alike_when_written_as_ipv6(address):
    assert is_public(IPv6Address(f"::ffff:{address}")) == is_public(address)

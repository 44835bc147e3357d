"""E2B's network settings as outbound rules."""

import msgspec
import pytest

from berth.model.errors import Invalid
from berth.model.spec.tasks import PUBLIC, Outbound
from berth.server.e2b.network import Network, lists_of, outbound_of

HOST, CIDR = "203.0.113.7", "203.0.113.7/32"


def rule_of(network, internet=None):
    return outbound_of(msgspec.convert(network, Network), internet)


@pytest.mark.parametrize(
    ("network", "internet", "rule"),
    [
        ({}, None, Outbound(allow=(PUBLIC,))),
        ({"rules": {}, "egressProxy": None}, True, Outbound(allow=(PUBLIC,))),
        ({}, False, Outbound()),
        ({"denyOut": [PUBLIC, "::/0"]}, True, Outbound()),
        ({"denyOut": ["0.0.0.0/1", "128.0.0.0/1"]}, None, Outbound()),
        ({"denyOut": [HOST]}, None, Outbound(allow=(PUBLIC,), deny=(CIDR,))),
        ({"allowOut": [HOST], "denyOut": [HOST]}, None, Outbound(allow=(PUBLIC, CIDR), deny=(CIDR,))),
        ({"allowOut": [PUBLIC], "denyOut": [PUBLIC]}, None, Outbound(allow=(PUBLIC,))),
        ({"allowOut": [HOST], "denyOut": [PUBLIC]}, None, Outbound(allow=(CIDR,), dns=False)),
        ({"allowOut": ["*.A.test", HOST]}, False, Outbound(allow=(CIDR, "*.a.test"))),
    ],
)
def test_settings_become_a_rule_that_is_shown_as_the_same(network, internet, rule):
    assert rule_of(network, internet) == rule
    assert rule_of(lists_of(rule)) == rule


@pytest.mark.parametrize(
    ("network", "words"),
    [
        *(
            ({"allowOut": [entry]}, "has private or special addresses")
            for entry in ("10.1.2.3", "100.64.0.0/10", "0.0.0.0/1", "169.254.0.0/16", "127.0.0.1", "192.0.0.0/8")
        ),
        ({"allowOut": ["a.test"]}, "Add 0.0.0.0/0 to denyOut"),
        ({"allowOut": ["*"], "denyOut": [PUBLIC]}, "allowOut: .* is neither a host name nor a CIDR"),
        ({"allowOut": ["2001:db8::/32"]}, "is IPv6"),
        ({"denyOut": ["a.test"]}, "denyOut: .* is not a CIDR"),
        ({"denyOut": [HOST] * 256}, "more than 255 entries"),
        ({"rules": {"a.test": [{"transform": {"headers": {"a": "b"}}}]}}, "does not support network.rules"),
        ({"egressProxy": {"address": "proxy.test:1080"}}, "does not support network.egressProxy"),
    ],
)
def test_what_cannot_be_honoured_is_refused(network, words):
    with pytest.raises(Invalid, match=words):
        rule_of(network)

"""What a rule allows, against plainer statements of the same."""

from ipaddress import IPv4Address, IPv4Network

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berth.model.destinations import PRIVATE, Destinations, closed_mark, leave_mark, permitted
from berth.model.spec.tasks import PUBLIC, Outbound
from berth.validation.outbound import check_outbound

seeded = settings(derandomize=True, max_examples=150, deadline=None)

CIDRS = ["203.0.113.0/24", "203.0.113.0/25", "203.0.113.7/32", "10.0.0.0/8", "11.0.0.0/8", "0.0.0.0/1", "128.0.0.0/1"]
IS_PUBLIC = {"203.0.113.7": True, "203.0.113.8": True, "203.0.113.200": True, "11.0.0.1": True, "10.0.0.1": False}
labels = st.lists(st.sampled_from(["a", "b", "ab"]), min_size=2, max_size=4)
patterns = st.builds(lambda star, its: ".".join(["*"] * star + its), st.booleans(), labels)


@st.composite
def rules(draw):
    allow = draw(st.lists(st.sampled_from([PUBLIC, PUBLIC, *CIDRS]) | patterns, max_size=4))
    deny = draw(st.lists(st.sampled_from(CIDRS), max_size=2)) if PUBLIC in allow else []
    return Outbound(
        allow=tuple(allow), deny=tuple(deny), dns=any("/" not in each for each in allow) or draw(st.booleans())
    )


@seeded
@given(st.lists(patterns, max_size=4), labels)
def test_a_name_is_listed_if_a_pattern_has_its_labels(listed, name):
    def matches(pattern):
        tail = pattern[1:]
        return name == pattern or (pattern[0] == "*" and len(name) > len(tail) and name[-len(tail) :] == tail)

    expected = any(matches(each.split(".")) for each in listed)
    assert Destinations(Outbound(allow=tuple(listed))).lists_name(".".join(name)) == expected


@pytest.mark.parametrize("name", ["x\\.a.test", "*.a.test", ".a.test", "x\n.a.test", f"{'x.' * 130}a.test"])
def test_what_only_ends_like_a_listed_name_is_not_one(name):
    assert not Destinations(Outbound(allow=("*.a.test",))).lists_name(name)


@seeded
@given(rules())
def test_the_normal_form_allows_what_was_written(written):
    normal = check_outbound(written)
    assert check_outbound(normal) == normal
    for text, is_public in IS_PUBLIC.items():
        address = IPv4Address(text)
        listed = any(address in IPv4Network(each) for each in written.allow if each in CIDRS)
        denied = any(address in IPv4Network(each) for each in written.deny)
        assert Destinations(normal).allows(address) == (
            listed or (PUBLIC in written.allow and is_public and not denied)
        )


@pytest.mark.parametrize(
    "address",
    [
        *("10.255.0.1", "172.31.0.1", "192.168.0.1", "100.127.0.1", "198.18.0.1", "192.0.0.192"),
        *("127.0.0.1", "169.254.0.1", "240.0.0.1", "0.0.0.1"),
    ],
)
def test_the_public_internet_has_no_private_or_special_address(address):
    assert not Destinations(Outbound(allow=(PUBLIC,))).allows(IPv4Address(address))


@seeded
@given(rules(), rules(), labels)
def test_a_rule_that_covers_another_allows_all_that_it_does(one, other, its_labels):
    wide, narrow, name = Destinations(check_outbound(one)), Destinations(check_outbound(other)), ".".join(its_labels)
    assert wide.covers(wide)
    if wide.covers(narrow):
        assert all(wide.allows(each) for each in map(IPv4Address, IS_PUBLIC) if narrow.allows(each))
        assert wide.resolves_any_name >= narrow.resolves_any_name
        assert (wide.lists_name(name) or (wide.public and not wide.denied)) >= narrow.lists_name(name)


@seeded
@given(rules(), st.lists(st.sampled_from(["10.0.0.0/8", "10.0.0.0/31", "10.1.0.0/16", "192.168.0.0/16"]), max_size=2))
def test_a_private_address_stays_open_only_within_its_namespaces_leave(written, leave):
    rule = check_outbound(written)
    marks = {leave_mark("other", "0.0.0.0/0"), closed_mark("other"), *(leave_mark("shop", each) for each in leave)}
    asked, given = Destinations(rule), Destinations(permitted(rule, "shop", marks))
    for address in map(IPv4Address, (*IS_PUBLIC, "10.0.0.2", "10.1.2.3", "172.16.0.1", "192.168.0.1", "9.255.255.255")):
        is_private = any(address in each for each in PRIVATE)
        has_leave = any(address in IPv4Network(each) for each in leave)
        assert given.allows(address) == (asked.allows(address) and (has_leave or not is_private))
    assert (given.names, given.resolves_any_name) == (asked.names, rule.dns and PUBLIC in rule.allow)
    assert permitted(rule, "other", marks).allow == ()

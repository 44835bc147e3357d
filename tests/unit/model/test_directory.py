"""Who may call what by which name, and where that leads."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from berth.model.directory import Caller, Directory, Listing, Member, listing_id, spellings
from berth.model.names import Key, Kind


def service(name, namespace="shop", **fields):
    return Listing(key=Key(Kind.SERVICE, namespace, name), **{"replicas": 2} | fields)


def alias(name, namespace="shop", **fields):
    return Listing(key=Key(Kind.SERVICE_ALIAS, namespace, name), **fields)


LISTINGS = [
    service("blue", labels={"app": "web"}, port_names={"http": 8080}),
    service("green", labels={"app": "web", "new": "yes"}, port_names={"http": 9090}),
    alias("web", selector={"app": "web"}, ports={80: "http", 81: "7000"}, port_names={"www": 80}),
    alias("blue", to="green"),
    service("db", labels={"app": "db"}, subdomain="peers"),
    alias("peers", selector={"app": "db"}, headless=True, ports={80: "5432"}),
    service("open", "bank", allow_from=("shop",)),
    service("shut", "bank", labels={"app": "web"}, subdomain="open", allow_from=("other",)),
    alias("teller", "bank", to="an-actor", allow_from=("shop",)),
]
JOB = Caller(namespace="shop")
ACTOR = Caller(namespace="shop", calls=("an-actor", "an-actor.bank", "open.bank", "shut.bank", "web"), only_listed=True)
MEMBER = Caller(namespace="shop", member=Member(workload=Key(Kind.JOB, "shop", "train"), index=1, gang_size=3))


def directory():
    (made := Directory()).update({listing_id(each.key): each for each in LISTINGS})
    return made


def call(caller, name, port=80):
    full_name = directory().find(caller, name)
    return full_name and [f"{host}:{port}" for host, port in directory().targets(caller, full_name, port)]


@pytest.mark.parametrize(
    ("caller", "name", "port", "targets"),
    [
        *((JOB, name, 5, ["db.shop:5"]) for name in ("db", "db.shop", "db.shop.svc", "db.shop.svc.cluster.local")),
        (JOB, "web", 80, ["blue.shop:8080", "green.shop:9090"]),
        (JOB, "web", 81, ["blue.shop:7000", "green.shop:7000"]),
        (JOB, "web", 8080, []),
        (JOB, "blue", 5, ["green.shop:5"]),
        (JOB, "db-1.peers", 5, ["service/1/db.shop:5"]),
        (JOB, "open.bank", 5, ["open.bank:5"]),
        (JOB, "teller.bank", 5, ["an-actor.bank:5"]),
        (ACTOR, "web", 81, ["blue.shop:7000", "green.shop:7000"]),
        (ACTOR, "an-actor", 5, ["an-actor.shop:5"]),
        (ACTOR, "open.bank.svc", 5, ["open.bank:5"]),
        *((MEMBER, name, 5, ["job/2/train.shop:5"]) for name in ("train-2", "train-2.train", "train-2.peers.shop.svc")),
    ],
)
def test_a_name_and_a_port_lead_somewhere(caller, name, port, targets):
    assert call(caller, name, port) == targets


@pytest.mark.parametrize(
    ("caller", "names"),
    [
        (JOB, ["shut.bank", "open", "shut-0.open.bank", "an-actor", "train-0", "db-2.peers", "db-01.peers", "db.svc"]),
        (ACTOR, ["db", "blue", "db-0.peers", "shut.bank", "an-actor.bank", "teller.bank"]),
        (MEMBER, ["train-3", "train-0.com", "train-0.train.bank", "other-0"]),
    ],
)
def test_nothing_else_has_a_name(caller, names):
    assert [name for name in names if directory().find(caller, name)] == []


def test_a_headless_alias_has_its_replicas_addresses_and_a_removed_listing_leads_nowhere():
    names = directory()
    assert names.behind(JOB, "peers.shop") == ["db-0.peers.shop", "db-1.peers.shop"]
    names.update({"Service/db.shop": None, "Service/open.bank": replace(LISTINGS[6], allow_from=())})
    assert [names.targets(JOB, name, 5) for name in ("peers.shop", "db-0.peers.shop", "open.bank")] == [[], [], []]


@pytest.mark.parametrize("caller", [JOB, ACTOR, MEMBER])
def test_a_hosts_file_agrees_with_dns(caller):
    names = directory()
    for full_name in (listed := list(names.all_names(caller))):
        assert {names.find(caller, each) for each in spellings(full_name, caller)} == {full_name}
    assert "open.bank" in listed


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(
        st.sampled_from(["shut", "shut-0", "open", "web", "bank", "shop", "svc", "", "a/b"]), min_size=1, max_size=4
    )
)
def test_no_spelling_reaches_a_service_that_does_not_allow_the_namespace(labels):
    for caller in (JOB, ACTOR, MEMBER):
        assert not any("shut.bank" in target for target in call(caller, ".".join(labels)) or ())


@pytest.mark.parametrize(
    ("name", "port", "expected"),
    [
        ("green", None, ["green"]),
        ("green", "http", ["green:9090"]),
        ("green", "7000", ["green:7000"]),
        ("green", "www", []),
        ("blue", None, ["green"]),
        ("blue", "http", ["green:9090"]),
        ("web", "80", ["blue:8080", "green:9090"]),
        ("web", "www", ["blue:8080", "green:9090"]),
        ("web", "81", ["blue:7000", "green:7000"]),
        *(("web", closed, []) for closed in (None, "8080", "http")),
        ("peers", None, ["db:5432"]),
    ],
)
def test_a_route_leads_to_the_ports_that_are_offered_and_to_no_other(name, port, expected):
    backends = directory().backends(f"{name}.shop", port)
    assert [host.removesuffix(".shop") + (f":{call.port}" if call else "") for host, call in backends] == expected


def test_a_route_follows_a_change_to_its_alias_and_callers_ignore_a_headless_ones_ports():
    names = directory()
    assert names.backends("blue.shop", None) == [("green.shop", None)]
    names.update({"ServiceAlias/blue.shop": None})
    assert (names.backends("blue.shop", None), names.backends("an-actor.shop", None)) == ([("blue.shop", None)], None)
    assert call(JOB, "peers", 80) == ["db.shop:80"]

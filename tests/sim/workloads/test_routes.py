"""Who holds a host, what a Route's status says, and what routers are told."""

import pytest

from berth.kinds.route import claims
from berth.kinds.route.record import CLUSTER, Certificate, Failure, Source
from berth.kinds.route.requests import Issued, NotIssued
from berth.model.api.status import Reason, State
from berth.model.errors import Invalid
from tests.sim.harness.cluster import LEASE_S, document

SHOP = "shop.example.com"


def within(namespace, made):
    return made | {"metadata": made["metadata"] | {"namespace": namespace}}


def route(host=SHOP, name="shop", namespace="default", prefix="/", to="web", **spec):
    return within(namespace, document("Route", name, host=host, paths=[{"prefix": prefix, "to": to}], **spec))


def certify(berth, thing, lasting_s=10**7):
    ends = berth.server.cluster.time_of_day + lasting_s
    made = Certificate(source=Source(CLUSTER), issuer="", chain="chain", key="sealed", expires_at=ends, renew_at=ends)
    berth.server.step(Issued(thing.key, SHOP, made))
    return thing


def test_a_route_is_ready_only_when_every_router_that_is_not_lost_has_it(berth, node):
    other = berth.add_node("n2")
    berth.service(node="n1").becomes(State.RUNNING)
    other.cut_off = True
    shop = berth.apply(route())
    assert shop.status.reason is Reason.WAITING_FOR_CERTIFICATE

    certify(berth, shop)
    berth.wait(1)
    assert (shop.state, shop.status.message.endswith(": n2.")) == (State.PENDING, True)
    shop.becomes(State.READY, within_s=2 * LEASE_S)
    assert (node.sites[SHOP].chain, other.sites) == ("chain", {})

    other.cut_off = False
    berth.settle()
    assert other.sites == node.sites


def test_a_sleeping_actor_is_known_as_a_target_across_a_restart_and_let_go_afterwards(berth, node):
    berth.call(actor := berth.actor())
    berth.suspend(actor)
    berth.settle()
    shop = certify(berth, berth.apply(route(to="a"))).becomes(State.READY)

    berth.server.crash(restart_after_s=1)
    berth.settle()
    assert (shop.state, node.sites[SHOP].chain) == (State.READY, "chain")

    berth.delete(shop)
    berth.settle()
    assert actor.key not in berth.server.cluster.objects
    shop = certify(berth, berth.apply(route(to="a"))).becomes(State.READY)
    berth.delete(actor)
    assert (shop.state, shop.status.reason) == (State.PENDING, Reason.TARGET_MISSING)
    berth.clear_away()


def test_a_failed_renewal_is_shown_and_fails_the_route_only_when_the_certificate_has_expired(berth, node):
    berth.service()
    shop = certify(berth, berth.apply(route()), lasting_s=20).becomes(State.READY)

    failure = Failure(source=Source(CLUSTER), issuer="", message="It was refused.", count=1, retry_at=0)
    berth.server.step(NotIssued(shop.key, SHOP, failure))

    assert (shop.state, shop.status.reason) == (State.READY, Reason.CERTIFICATE_FAILED)
    assert "expired at" in shop.becomes(State.FAILED).status.message


@pytest.mark.parametrize(
    "host",
    [
        "secret.example.com",
        "*.example.com",
        "x.apps.example.com",
        "*.apps.example.com",
        "web.theirs",
        "WEB.Theirs.localhost",
        "*.theirs.example.org",
        "*.theirs.p.localhost",
        "*.unused.p.localhost",
        "box.unused.p3000.example.org",
        "web.default.localhost",
    ],
)
def test_a_host_that_could_take_anothers_requests_is_refused_in_words_that_name_nothing(berth, host):
    berth.apply(route("secret.example.com", "hidden", "theirs"), route("*.apps.example.com", "unseen", "theirs"))

    with pytest.raises(Invalid, match="this host is not free") as refusal:
        berth.apply(route(host, namespace="mine"))

    assert not any(word in refusal.value.message for word in ("theirs", "hidden", "unseen"))


def test_a_route_that_lay_in_wait_gives_way_to_the_namespace_that_its_host_names(berth, node):
    waiting = berth.apply(route("*.later.localhost", namespace="early"))
    berth.until(lambda: node.sites)

    first = berth.apply(within("later", document("Config", "first")))
    berth.settle()
    assert (waiting.status.reason, node.sites) == (Reason.HOST_TAKEN, {})

    own = berth.apply(route("*.later.localhost", namespace="later"))
    berth.settle()
    assert node.sites["*.later.localhost"].namespace == "later"

    for each in (own, first):
        berth.delete(each)
    berth.settle()
    assert node.sites["*.later.localhost"].namespace == "early"


def test_routes_of_one_namespace_share_a_host_but_no_prefix_and_one_certificate(berth, node):
    berth.apply(route(tls={"acme": True}), route(name="api", prefix="/api/", to="api"))
    berth.settle()

    assert {path.prefix: path.to for path in node.sites[SHOP].paths} == {"/": "web", "/api": "api"}
    with pytest.raises(Invalid, match='Route "api" has the prefix "/api"'):
        berth.apply(route(name="third", prefix="/api"))
    with pytest.raises(Invalid, match="a host has one certificate"):
        berth.apply(route(name="third", prefix="/more", tls={"secret": "own"}))


def test_a_namespace_has_only_so_many_routes(berth):
    berth.apply(*(route(f"h{n}.example.com", f"r{n}") for n in range(claims.MAX_PER_NAMESPACE)))

    with pytest.raises(Invalid, match="a namespace can have 100 Routes"):
        berth.apply(route())
    berth.apply(route(name="r0"), route("other.example.org", namespace="other"))


@pytest.mark.parametrize(
    "spec",
    [
        *(
            {"host": each}
            for each in ("shop", "*.com", "a.*.com", "a.com:80", "10.0.0.1", "server.berth", "\u212a.com")
        ),
        *({"prefix": each} for each in ("", "api", "/a//b", "/a/../b", "/a%2Fb", "/a;b", "/a?b", "/a/*")),
        {"tls": {"acme": True, "secret": "own"}},
        {"host": "*.example.com", "tls": {"acme": True}},
    ],
    ids=str,
)
def test_a_route_that_cannot_work_is_refused(berth, spec):
    with pytest.raises(Invalid, match=r"spec\.(host|paths\[0\]\.prefix|tls)"):
        berth.apply(route(**spec))

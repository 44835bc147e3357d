"""Who holds a host, what a Route's status says, and what routers are told."""

import pytest

from berth.kinds.route import claims
from berth.kinds.route.record import CLUSTER, Certificate, Failure, Source
from berth.kinds.route.requests import Issued, NotIssued
from berth.model.api.status import Reason, State
from berth.model.errors import Invalid
from berth.model.names import Key, Kind
from tests.sim.harness.cluster import LEASE_S, Thing, document, task

SHOP = "shop.example.com"


def within(namespace, made):
    return made | {"metadata": made["metadata"] | {"namespace": namespace}}


def route(host=SHOP, name="shop", namespace="default", prefix="/", to="web", port=None, **spec):
    return within(
        namespace, document("Route", name, host=host, paths=[{"prefix": prefix, "to": to, "port": port}], **spec)
    )


def quota(namespace, *hosts):
    return within(namespace, document("Quota", "limits", hosts=list(hosts)))


def use(berth, *namespaces):
    berth.apply(*(within(each, document("Config", "first")) for each in namespaces))
    berth.settle()


def holders(node):
    return {host: site.namespace for host, site in node.sites.items()}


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
        "web.theirs.any.localhost",
        "box.unused.p",
        "given.example.net",
        "*.example.net",
        "a.b.all.example.org",
    ],
)
def test_a_host_that_could_take_anothers_requests_is_refused_in_words_that_name_nothing(berth, host):
    berth.apply(route("secret.example.com", "hidden", "theirs"), route("*.apps.example.com", "unseen", "theirs"))
    berth.apply(quota("theirs", "given.example.net", "*.all.example.org"))

    with pytest.raises(Invalid, match=r"this host is not free.*ask an admin to list it") as refusal:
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


def test_no_apply_in_another_namespace_stops_a_route_for_a_public_name(berth, node):
    hosts = ["shop.acme.com", "*.acme.com", "acme.dev", "www.acme.co.uk"]
    routes = [route(host, f"r{n}", "web") for n, host in enumerate(hosts)]
    berth.apply(*routes)

    use(berth, "acme", "dev")
    berth.apply(route("new.acme.org", "new", "web"), route("acme.dev", "more", "web", prefix="/more"))
    berth.settle()
    berth.server.crash(restart_after_s=1)
    berth.settle()

    assert holders(node) == dict.fromkeys([*hosts, "new.acme.org"], "web")


def test_a_domain_that_is_listed_for_a_router_is_reserved_like_localhost(berth, node):
    waiting = berth.apply(route("*.later.run.example.com", namespace="early"))
    use(berth, "later")
    assert node.sites

    berth.add_node("n2", router_domains=("run.example.com",))
    berth.settle()
    assert (waiting.status.reason, node.sites) == (Reason.HOST_TAKEN, {})


def test_a_host_that_an_admin_gives_is_its_namespaces_whatever_its_second_label_and_whoever_had_it(berth, node):
    squatter = berth.apply(route(namespace="early"))
    use(berth, "acme")

    given = quota("web", "*.Example.com", "*.acme.localhost")
    berth.apply(given, route(namespace="web"), route("shop.acme.localhost", "local", "web"))
    berth.settle()
    assert (squatter.status.reason, set(holders(node).values())) == (Reason.HOST_TAKEN, {"web"})
    assert len(node.sites) == 2

    certify(berth, Thing(berth, Key.of(Kind.ROUTE, "shop", "web")))
    berth.apply(quota("web"))
    berth.settle()
    berth.server.crash(restart_after_s=1)
    berth.settle()
    assert (squatter.status.reason, holders(node)) == (Reason.HOST_TAKEN, {SHOP: "web"})


def test_a_wildcard_that_is_given_does_not_reach_down_to_another_namespaces_workloads(berth):
    use(berth, "acme")
    berth.apply(quota("web", "*.example.com"))
    with pytest.raises(Invalid, match=r"NAME\.NAMESPACE"):
        berth.apply(route("box.acme.example.com", namespace="web"))


@pytest.mark.parametrize("host", ["*.example.com", "*.apps.example.com", "a.b.apps.example.com", "*.com"])
def test_two_namespaces_are_not_given_one_host(berth, host):
    berth.apply(quota("first", "*.apps.example.com"), quota("second", "apps.example.com"))
    with pytest.raises(Invalid, match=r"spec\.hosts"):
        berth.apply(quota("second", host))


def test_a_routes_status_follows_its_alias_and_the_ports_that_it_offers(berth, node):
    shop = certify(berth, berth.apply(route(to="front", port="http")))
    berth.settle()
    assert "has no alias" in shop.status.message

    def alias(**port):
        return berth.apply(document("ServiceAlias", "front", selector={"app": "web"}, ports=[{"port": 80} | port]))

    alias()
    assert "selects no service" in shop.status.message
    web = document("Service", "web", task=task())
    berth.apply(web | {"metadata": {"name": "web", "labels": {"app": "web"}}})
    assert 'offers no port "http"' in shop.status.message
    front = alias(name="http")
    shop.becomes(State.READY)

    berth.delete(front)
    assert shop.status.reason is Reason.TARGET_MISSING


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

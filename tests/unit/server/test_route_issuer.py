"""Who may claim a host, and when the server gets its certificate again. The issuer's clocks are moved by hand."""

from datetime import timedelta

import pytest

from berth.core.state.cluster import Cluster
from berth.kinds.route.record import CertificateRecord
from berth.model.errors import Invalid, Unavailable
from berth.model.link.messages import Orders
from berth.net import certificates
from berth.server.certificates import acme_orders, issuer
from berth.server.certificates.settings import AcmeSettings
from tests.e2e.harness.manifests import document
from tests.e2e.harness.routes import route
from tests.unit.server.rig import until

SHOP = "shop.example.test"
DAY_S = 86400


@pytest.fixture(autouse=True)
def eager_issuer(monkeypatch):
    monkeypatch.setattr(issuer, "LOOK_EVERY_S", 0.005)


class Calendar:
    """Moves the time of day for the core and for the certificates that the server signs."""

    def __init__(self, rig, monkeypatch):
        self._control, self._ahead_s = rig.context.control, 0
        real_now, real_uptime = certificates.now, issuer.uptime
        real_time = Cluster.time_of_day.fget
        monkeypatch.setattr(certificates, "now", lambda: real_now() + timedelta(seconds=self._ahead_s))
        monkeypatch.setattr(issuer, "uptime", lambda: real_uptime() + self._ahead_s)
        monkeypatch.setattr(Cluster, "time_of_day", property(lambda cluster: real_time(cluster) + self._ahead_s))
        self._looks, look = 0, issuer.Issuer._start_tries

        def counted(its, changed):
            look(its, changed)
            self._looks += not its._busy

        monkeypatch.setattr(issuer.Issuer, "_start_tries", counted)

    @property
    def now(self):
        return self._control.cluster.time_of_day

    async def move_to(self, moment):
        """Returns once the issuer has found nothing more to do."""
        self._ahead_s, looks = self._ahead_s + moment - self.now, self._looks
        await until(lambda: self._looks > looks)


@pytest.fixture
def calendar(rig, monkeypatch):
    return Calendar(rig, monkeypatch)


@pytest.fixture
async def orders(rig, monkeypatch):
    """The hosts for which an order has been placed, at an ACME server that refuses them all."""
    placed = []

    async def order(settings, seed, host, publish):
        placed.append(host)
        raise Unavailable("It was refused.")

    monkeypatch.setattr(acme_orders, "order", order)
    await rig.start(acme=AcmeSettings("https://127.0.0.1:1/unused"))
    return placed


def record_of(rig, host=SHOP):
    return rig.context.control.cluster.table(CertificateRecord).get(host)


def by_acme(name, host, namespace="default"):
    return route(name, host, ("/", "web"), namespace=namespace, tls={"acme": True})


async def test_a_certificate_of_the_clusters_is_renewed_after_ten_days_and_sent_to_nodes(rig, calendar):
    node = await rig.joined("n1")
    await rig.admin.apply([route("shop", SHOP, ("/", "web"))])
    first, began = (await until(lambda: record_of(rig))).held, calendar.now

    await calendar.move_to(began + 9.9 * DAY_S)
    assert record_of(rig).held == first
    await calendar.move_to(began + 10.1 * DAY_S)
    second = record_of(rig).held

    assert second.expires_at == pytest.approx(began + 40.1 * DAY_S, abs=600)
    await until(lambda: any(each.sites and each.sites.sites[SHOP].chain == second.chain for each in node.heard(Orders)))


async def test_a_failed_order_is_tried_again_after_a_minute_and_then_ever_later_up_to_six_hours(rig, orders, calendar):
    await rig.admin.apply([by_acme("shop", SHOP)])
    await until(lambda: record_of(rig))

    for tries, minutes in enumerate([1, 2, 4, 8, 16, 32, 64, 128, 256, 360, 360], start=1):
        due = record_of(rig).failure.retry_at
        assert due - calendar.now == pytest.approx(minutes * 60, abs=20)
        await calendar.move_to(due - 30)
        assert len(orders) == tries
        await calendar.move_to(due + 1)
        assert len(orders) == tries + 1

    await rig.admin.delete("route", "shop")
    await rig.admin.apply([by_acme("shop", SHOP)])
    await until(lambda: len(orders) == 13)


async def test_a_namespace_places_thirty_orders_an_hour_and_holds_up_no_other(rig, orders, calendar):
    await rig.admin.apply([by_acme(f"r{n}", f"h{n}.example.test") for n in range(31)])
    await calendar.move_to(began := calendar.now)
    (late,) = {f"h{n}.example.test" for n in range(31)} - set(orders)
    assert "30 ACME orders of this hour" in record_of(rig, late).failure.message

    await rig.admin.apply([by_acme("shop", SHOP, "other")])
    await calendar.move_to(began + 3500)
    assert set(orders[30:]) == {SHOP}

    await calendar.move_to(began + 3700)
    assert late in orders
    assert len([host for host in orders if host != SHOP]) == 60


async def test_a_host_of_two_labels_needs_an_admin_to_apply_it_or_to_give_it(rig):
    tenant = rig.user(await rig.token("editor", namespace="shop"))
    apex, given = (route(name, f"example.{name}", ("/", "web"), namespace="shop") for name in ("later", "org"))
    with pytest.raises(Invalid, match=r"two labels.*ask an admin to list it"):
        await tenant.apply([apex])

    await rig.admin.apply([apex, document("Quota", "limits", {"hosts": ["example.org"]}, namespace="shop")])

    await tenant.apply([given, route("later", "example.later", ("/", "other"), namespace="shop")])
    assert set(rig.context.control.cluster.sites) == {"example.later", "example.org"}

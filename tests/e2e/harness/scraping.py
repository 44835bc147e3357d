"""A server's metrics as Prometheus would read them, and its health as a balancer would."""

from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

from berth.client.location import local_address, local_token
from tests.e2e.harness.actors import fetch
from tests.e2e.harness.machine import address_of


class Scrape:
    def __init__(self, text):
        self.text, self.families = text, list(text_string_to_metric_families(text))

    def samples(self, metric, **labels):
        everything = (sample for family in self.families for sample in family.samples)
        return [each for each in everything if each.name == metric and labels.items() <= each.labels.items()]

    def __call__(self, metric, **labels):
        """The sum of the series that have these labels, or None if there are none."""
        found = self.samples(metric, **labels)
        return sum(each.value for each in found) if found else None

    def by(self, metric, label, **labels):
        """The sums that are not zero, by the values of one label."""
        sums = Counter()
        for each in self.samples(metric, **labels):
            sums[each.labels[label]] += each.value
        return dict(+sums)


def ask(machine, path, token=""):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return fetch(address_of(local_address(machine.folder)), "GET", path, headers=headers)


def scrape(machine):
    reply = ask(machine, "/metrics", local_token(machine.folder).strip())
    assert reply.status == 200, reply.body
    return Scrape(reply.body.decode())


def failing(reply):
    """The checks that a reply to `/readyz` says have failed."""
    failed = {check for check, ok in reply.json["checks"].items() if not ok}
    assert (reply.status, reply.json["ok"]) == ((503, False) if failed else (200, True))
    return failed

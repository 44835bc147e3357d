"""The hosts that Quotas give to namespaces. No two namespaces are given the same one, even through a wildcard."""

from collections.abc import Iterable, Iterator

from berth.core.policy.base import Proposal
from berth.model.link.sites import WILDCARD, wildcard_over
from berth.model.spec.cluster_objects import Quota


class GivenHosts:
    """In a Quota, `*.DOMAIN` is every host below the domain, at any depth. In a Route it is one label."""

    def __init__(self, quotas: Iterable[Quota]) -> None:
        self._owners = {host: quota.key.namespace for quota in quotas for host in quota.spec.hosts}
        self._within: dict[str, set[str]] = {}
        """Who has been given something that a Route's wildcard would match."""
        for host, namespace in self._owners.items():
            self._within.setdefault(wildcard_over(host), set()).add(namespace)

    def owners(self, host: str) -> set[str]:
        """Those who have been given a Route's host, or any part of it."""
        return {self._owners[each] for each in _covering(host) if each in self._owners} | self._within.get(host, set())

    def names(self, host: str, namespace: str) -> bool:
        """Whether the namespace has it by an entry that spells out its second label."""
        return namespace in (self._owners.get(host), self._owners.get(wildcard_over(host)))


def proposed_quotas(proposal: Proposal) -> list[Quota]:
    coming = {key: quota for its in proposal.quotas.values() for key, quota in its.items()}
    return list(({each.key: each for each in proposal.cluster.settings(Quota)} | coming).values())


def refuse_overlap(proposal: Proposal, quota: Quota) -> None:
    if not quota.spec.hosts:
        return
    exact, covered = set(quota.spec.hosts), {each for host in quota.spec.hosts for each in _covering(host)}
    for other in (each for each in proposed_quotas(proposal) if each.key.namespace != quota.key.namespace):
        for host in other.spec.hosts:
            if host in covered or not exact.isdisjoint(_covering(host)):
                cause = f'{other.key} gives "{host}", and a host belongs to one namespace'
                proposal.refuse(quota.key, ("spec", "hosts"), f"{cause}. Narrow one of the two.")


def _covering(host: str) -> Iterator[str]:
    """The entries that would give all of it."""
    yield host
    while "." in host:
        host = host.partition(".")[2]
        yield WILDCARD + host

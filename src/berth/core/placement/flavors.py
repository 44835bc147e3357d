"""The ways in which a queue could meet a demand: one for each flavor that suits it, in the queue's order."""

from collections.abc import Iterator
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from berth.core.placement.room import SINGULAR, untolerated
from berth.core.state.cluster import Cluster
from berth.core.state.ledger import Account, FlavorResource
from berth.core.state.pending import Demand
from berth.model.spec.cluster_objects import Flavor

_MAX_OPTIONS = 256


class Option(Struct, frozen=True):
    demand: Demand
    """Narrowed to the flavor's nodes."""
    flavor: str = ""
    flavors: tuple[tuple[str, str], ...] = ()
    """For each resource, the flavor that it is charged to."""
    topology: str | None = None

    def charges(self, count: int) -> dict[FlavorResource, int]:
        claims = dict(self.demand.claims + self.demand.charged)
        return {(flavor, resource): claims[resource] * count for resource, flavor in self.flavors}


def options(cluster: Cluster, account: Account | None, demand: Demand) -> tuple[list[Option], list[str]]:
    """What could be tried, and why each other flavor could not."""
    if account is None:
        return [Option(demand)], []
    claims = demand.claims + demand.charged
    wanted = {resource for resource, claimed in claims if claimed and not resource.startswith(SINGULAR)}
    # A flavor is passed over if it has nothing that is wanted: a job without GPUs is not sent to their nodes.
    names = [name for name, listed in account.listed.items() if listed & wanted] or [next(iter(account.listed), "")]
    # A gang that began with no queue, and has been moved to this one, has no flavor to keep to.
    bound = demand.flavor if demand.flavor or "" in names else None
    sets = (each for name in names if bound in (None, name) for each in _completed(account, (name,), wanted))
    distinct: dict[frozenset[str], tuple[str, ...]] = {}
    for each in islice(sets, _MAX_OPTIONS):
        distinct.setdefault(frozenset(each), each)
    tried = [_option(cluster, account, demand, each, wanted) for each in distinct.values()]
    return [each for each in tried if isinstance(each, Option)], [each for each in tried if isinstance(each, str)]


def _unlisted(account: Account, names: tuple[str, ...], wanted: set[str]) -> list[str]:
    return sorted((wanted & account.tree.limited).difference(*(account.listed.get(name, ()) for name in (*names, ""))))


def _completed(account: Account, names: tuple[str, ...], wanted: set[str]) -> Iterator[tuple[str, ...]]:
    """Flavors that list no resource in common go together, such as one for CPUs and one for licences."""
    missing = _unlisted(account, names, wanted)
    taken = {each for name in names for each in account.listed.get(name, ())}
    more = [name for name, its in account.listed.items() if missing and missing[0] in its and taken.isdisjoint(its)]
    if not (more and all(names)):
        yield names
        return
    for name in more:
        yield from _completed(account, (*names, name), wanted)


def _option(
    cluster: Cluster, account: Account, demand: Demand, names: tuple[str, ...], wanted: set[str]
) -> Option | str:
    first = names[0]
    if unlisted := _unlisted(account, names, wanted):
        return f"has no quota of {unlisted[0]}" + (f' in the flavor "{first}"' if first else "")
    charged = {resource: name for name in ("", *names) for resource in account.listed.get(name, ())}
    flavors = tuple((resource, charged.get(resource, first)) for resource in sorted(wanted))
    narrowed, topology = demand, None
    for name in filter(None, names):
        if (flavor := cluster.setting(Flavor, name)) is None:
            return f'names the Flavor "{name}", which does not exist'
        spec, selector = flavor.spec, dict(narrowed.selector)
        if any(selector.get(label, value) != value for label, value in spec.node_labels.items()):
            return f'has the flavor "{name}", whose nodes the selector rules out'
        if taint := untolerated(spec.taints, demand.tolerations):
            return f'has the flavor "{name}", whose taint {taint} is not tolerated'
        labels = tuple(sorted((selector | spec.node_labels).items()))
        narrowed = replace(narrowed, selector=labels, tolerations=narrowed.tolerations + spec.tolerations)
        topology = topology or spec.topology
    return Option(narrowed, first, flavors, topology)

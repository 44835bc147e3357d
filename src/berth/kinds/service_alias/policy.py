"""A ServiceAlias is only stored. Its status says what it leads to."""

from berth.core.policy.base import Notes, Policy
from berth.core.records.objects import Stored
from berth.core.state.cluster import Cluster
from berth.core.workloads import failed_calls
from berth.kinds.service_alias.spec import ServiceAlias
from berth.model.api.status import State, Status
from berth.model.names import Kind


class AliasRecord(Stored, kw_only=True, tag="ServiceAliasRecord"):
    manifest: ServiceAlias


class AliasStatus(Status, kw_only=True):
    targets: list[str] = []
    """The workloads that it leads to."""


class AliasPolicy(Policy[AliasRecord]):
    record, status_type = AliasRecord, AliasStatus

    def status(self, cluster: Cluster, alias: AliasRecord, /) -> AliasStatus:
        listing = alias.manifest.listing
        services = cluster.routes.directory.selected_by(listing)
        targets = [listing.to] if listing.to else [each.key.name for each in services]
        names = {port for port in listing.ports.values() if not port.isdecimal()}
        status = AliasStatus(state=State.READY, observed_generation=alias.generation, targets=targets)
        if not targets:
            status.message = "No service has the labels of its selector, so calls to it are refused."
        elif unknown := names.difference(*(each.port_names for each in services)):
            status.message = f'No service behind it has "{min(unknown)}" in `portNames`, so that port is refused.'
        return status

    def explain(self, cluster: Cluster, alias: AliasRecord, status: Status, target: str, /) -> Notes:
        assert isinstance(status, AliasStatus)
        listing = alias.manifest.listing
        names = {each.key.name: each.port_names for each in cluster.routes.directory.selected_by(listing)}

        def leads_to(name: str, port: int) -> bool:
            spellings = {str(port), *(word for word, number in names.get(name, {}).items() if number == port)}
            return not listing.ports or not spellings.isdisjoint(listing.ports.values())

        refusals = {name: failed_calls.refusal_by(cluster, f"{name}.{alias.key.namespace}") for name in status.targets}
        return Notes(after=[its[1] for name, its in refusals.items() if its and leads_to(name, its[0])])


POLICIES = {Kind.SERVICE_ALIAS: AliasPolicy()}

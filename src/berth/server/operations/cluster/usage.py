"""What namespaces use, against their Quotas."""

from msgspec import Struct

from berth.core.state.cluster import Cluster
from berth.core.tenants import usage
from berth.model.api.access import Role
from berth.model.api.usage import NamespaceUsage
from berth.model.names import DEFAULT_NAMESPACE
from berth.server.auth.grants import Grant
from berth.server.operations.base import Context, require_scope, requires


class UsageReport(Struct):
    items: list[NamespaceUsage]


@requires(Role.VIEWER)
async def get_usage(
    context: Context, grant: Grant, *, namespace: str = DEFAULT_NAMESPACE, by: usage.Grouping = "namespace"
) -> UsageReport:
    """What a namespace runs and stores now, with its limits. By queue or workload, only what it runs."""
    scope = require_scope(grant, namespace)

    def read(cluster: Cluster) -> list[NamespaceUsage]:
        if by != "namespace":
            return usage.of_running(cluster, scope, by)
        names = [scope] if scope else usage.namespaces(cluster)
        return usage.of_namespaces(cluster, {each: context.builds.uploaded_bytes(each) for each in names})

    return UsageReport(await context.control.read([], read))

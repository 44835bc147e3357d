"""What a Quota must obey by itself."""

from msgspec.structs import replace

from berth.model.quantities import MEMORY
from berth.model.spec.cluster_objects import Quota, QuotaSpec
from berth.validation.hosts import checked_host
from berth.validation.labels import checked_amount
from berth.validation.rules import Rules


def check_quota(spec: QuotaSpec) -> QuotaSpec:
    if spec.storage is not None:
        checked_amount(MEMORY, spec.storage, ("storage",))
    return replace(spec, hosts=tuple(checked_host(host, ("hosts", index)) for index, host in enumerate(spec.hosts)))


MANIFESTS = (Quota,)
RULES: Rules = {QuotaSpec: check_quota}

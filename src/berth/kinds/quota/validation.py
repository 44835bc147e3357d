"""What a Quota must obey by itself."""

from berth.model.quantities import MEMORY
from berth.model.spec.cluster_objects import Quota, QuotaSpec
from berth.validation.labels import checked_amount
from berth.validation.rules import Rules


def check_quota(spec: QuotaSpec) -> QuotaSpec:
    if spec.storage is not None:
        checked_amount(MEMORY, spec.storage, ("storage",))
    return spec


MANIFESTS = (Quota,)
RULES: Rules = {QuotaSpec: check_quota}

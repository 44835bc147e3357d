"""Every registered kind at once, as the server needs them: the policies, and the types of all rows."""

from functools import reduce
from operator import or_
from typing import Any

from berth.core.policy.base import Policy
from berth.core.records.attempts import Attempt
from berth.core.records.cluster import Identity, NodeRecord, SharedSnapshot, Tally, Tombstone
from berth.kinds import REGISTRY, module_of
from berth.model.names import Kind


def policies() -> dict[Kind, Policy[Any]]:
    return {kind: module_of(kind, "policy").POLICIES[kind] for kind in REGISTRY}


def kinds_that_run_tasks() -> list[Kind]:
    return sorted(kind for kind, policy in policies().items() if policy.runs_tasks)


def any_row() -> Any:
    """The union of all that the store can hold."""
    own = (row for kind, its in policies().items() if not kind.derived for row in (its.record, *its.side_rows))
    return reduce(or_, own, Attempt | NodeRecord | Tombstone | SharedSnapshot | Tally | Identity)

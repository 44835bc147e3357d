"""What a queue and a topology must obey by themselves. What spans a tree of queues is the server's to check."""

import re

from msgspec.structs import replace

from berth.model.errors import FieldPath, Invalid
from berth.model.names import HOSTNAME_LABEL, check_name
from berth.model.quantities import CPU_POOL
from berth.model.spec import cluster_objects
from berth.validation.labels import check_key, check_not_negative, check_resource_name, checked_amount, names_a_pool
from berth.validation.rules import Rules
from berth.validation.wording import quoted

_MAX_FLAVORS = 64
_MAX_RESOURCES = 64
_MAX_LEVELS = 16
_WEIGHT = re.compile(r"[0-9]{1,9}(\.[0-9]{0,9})?|\.[0-9]{1,9}")


def check_queue(queue: cluster_objects.Queue) -> cluster_objects.Queue:
    spec = queue.spec
    if spec.parent and spec.parent.lower() == queue.key.name:
        raise Invalid("a queue cannot be its own parent. Name another, or remove this.", path=("spec", "parent"))
    return queue


def check_queue_spec(spec: cluster_objects.QueueSpec) -> cluster_objects.QueueSpec:
    check_not_negative(spec.weight, ("weight",))
    if not _WEIGHT.fullmatch(spec.weight):
        raise Invalid(f"{quoted(spec.weight)} is not a weight. Write a number such as 2 or 0.5.", path=("weight",))
    quotas = (
        replace(quota, resources=_checked_resources(quota.resources, spec.parent, ("quota", index, "resources")))
        for index, quota in enumerate(spec.quota)
    )
    spec = replace(spec, quota=tuple(quotas))
    _check_flavors(spec)
    if spec.namespaces is None:
        return spec
    if not spec.namespaces:
        hint = "Remove this to let all submit, or write `stop: hold`."
        raise Invalid(f"an empty list lets nobody submit. {hint}", path=("namespaces",))
    return replace(spec, namespaces=tuple(sorted({namespace.lower() for namespace in spec.namespaces})))


def _check_flavors(spec: cluster_objects.QueueSpec) -> None:
    if len(spec.quota) > _MAX_FLAVORS:
        raise Invalid(f"there are {len(spec.quota)} flavors. Use {_MAX_FLAVORS} at most.", path=("quota",))
    if (resources := len({resource for quota in spec.quota for resource in quota.resources})) > _MAX_RESOURCES:
        raise Invalid(f"there are {resources} resources. Use {_MAX_RESOURCES} at most.", path=("quota",))
    flavors = [(quota.flavor or "").lower() for quota in spec.quota]
    for index, flavor in enumerate(flavors):
        if flavor in flavors[:index]:
            cause = f'is for the flavor "{flavor}"' if flavor else "names no flavor"
            raise Invalid(f"an earlier entry {cause} too. Merge the two.", path=("quota", index, "flavor"))


def _checked_resources(
    resources: dict[str, cluster_objects.Limits], parent: str | None, path: FieldPath
) -> dict[str, cluster_objects.Limits]:
    """With the names of CPU pools folded."""
    checked: dict[str, cluster_objects.Limits] = {}
    for written, limits in resources.items():
        here = (*path, written)
        check_resource_name(written, here)
        resource = _pool_resource(written, here) if names_a_pool(written) else written
        if resource in checked:
            raise Invalid(f'"{resource}" is here twice, letter case aside. Remove one.', path=here)
        _check_limits(resource, limits, parent, here)
        checked[resource] = limits
    return dict(sorted(checked.items()))


def _pool_resource(written: str, path: FieldPath) -> str:
    try:
        return CPU_POOL + check_name(written[len(CPU_POOL) :]).lower()
    except Invalid as error:
        raise Invalid(f"{error.message} A CPU pool's quota is written {CPU_POOL}NAME.", path=path) from None


def _check_limits(resource: str, limits: cluster_objects.Limits, parent: str | None, path: FieldPath) -> None:
    nominal = checked_amount(resource, limits.nominal, (*path, "nominal"))
    for field, text in {"borrowingLimit": limits.borrowing_limit, "lendingLimit": limits.lending_limit}.items():
        if text is None:
            continue
        limit = checked_amount(resource, text, (*path, field))
        if parent is None:
            cause = "a queue without a parent has nobody to borrow from or lend to"
            raise Invalid(f'{cause}. Add "parent", or remove this.', path=(*path, field))
        # A queue with no quota of its own may be a parent, which lends its children's.
        if field == "lendingLimit" and 0 < nominal < limit:
            cause = f'"{text}" is above the nominal quota, and a queue cannot lend more than it has'
            raise Invalid(f"{cause}. Write {limits.nominal} or less.", path=(*path, field))


def check_topology(spec: cluster_objects.TopologySpec) -> cluster_objects.TopologySpec:
    if not 1 <= len(spec.levels) <= _MAX_LEVELS:
        hint = f"List 1 to {_MAX_LEVELS} node labels, widest first."
        raise Invalid(f"there are {len(spec.levels)} levels. {hint}", path=("levels",))
    for index, label in enumerate(spec.levels):
        check_key(label, "label", ("levels", index))
        if label in spec.levels[:index]:
            raise Invalid(f'"{label}" is an earlier level too. Remove one.', path=("levels", index))
    if HOSTNAME_LABEL in spec.levels[:-1]:
        path = ("levels", spec.levels.index(HOSTNAME_LABEL))
        raise Invalid(f'"{HOSTNAME_LABEL}" is one node, and no level is narrower. Put it last.', path=path)
    return spec


MANIFESTS = (
    cluster_objects.Queue,
    cluster_objects.QueueAlias,
    cluster_objects.PriorityClass,
    cluster_objects.Flavor,
    cluster_objects.Topology,
)
RULES: Rules = {
    cluster_objects.Queue: check_queue,
    cluster_objects.QueueSpec: check_queue_spec,
    cluster_objects.TopologySpec: check_topology,
}

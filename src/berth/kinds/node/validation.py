"""A node on paper, and what CPU pools must obey by themselves. Whether they suit a machine is the server's to check."""

from itertools import combinations
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from berth.model.cpus import read_cpus, show_cpus
from berth.model.errors import Invalid
from berth.model.spec.cluster_objects import CpuPool, CpuPools, CpuPoolsSpec, CpuPoolType
from berth.model.spec.fields import Labels, Spec
from berth.model.spec.manifests import Manifest
from berth.validation.cpus import by_folded_name
from berth.validation.rules import Rules
from berth.validation.wording import excerpt


class NodeSpec(Spec, frozen=True, kw_only=True):
    capacity: Annotated[dict[str, str], Meta(title="capacity")] = {}
    ready: bool = True
    taints: Labels = {}


class Node(Manifest, frozen=True, kw_only=True):
    """A node for `berth plan` only, with every runtime and one core for each whole `cpu`. It cannot be applied."""

    spec: NodeSpec


def check_pool(pool: CpuPool) -> CpuPool:
    if pool.policy == "multiThreaded" and pool.type is not CpuPoolType.EXCLUSIVE:
        hint = f"Remove this, and list every thread that the {pool.type} pool is to have."
        raise Invalid(f"only an exclusive pool has a policy. {hint}", path=("policy",))
    return pool


def check_pools(spec: CpuPoolsSpec) -> CpuPoolsSpec:
    if not spec.pools:
        raise Invalid("there is no pool. Add one, such as `fast: {type: exclusive, cpus: 2-5}`.", path=("pools",))
    pools = by_folded_name(spec.pools, ("pools",))
    for sort in (CpuPoolType.SHARED, CpuPoolType.DEFAULT):
        if len(names := [name for name, pool in spec.pools.items() if pool.type is sort]) > 1:
            cause = f'"{names[0]}" and "{names[1]}" are both {sort} pools, and a node has only one'
            raise Invalid(f"{cause}. Merge the two.", path=("pools", names[1], "type"))
    cpus = {name: set(read_cpus(pool.cpus)) for name, pool in spec.pools.items()}
    for first, second in combinations(cpus, 2):
        if both := cpus[first] & cpus[second]:
            which = f"CPU{'s' if len(both) > 1 else ''} {excerpt(show_cpus(both))}"
            cause = f'"{first}" and "{second}" both have {which}'
            raise Invalid(f"{cause}. Put each CPU in one pool only.", path=("pools", second, "cpus"))
    return replace(spec, pools=pools)


MANIFESTS = (Node, CpuPools)
RULES: Rules = {CpuPool: check_pool, CpuPoolsSpec: check_pools}

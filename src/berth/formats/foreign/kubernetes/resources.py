"""What a Pod's containers ask for, added up as Kubernetes' scheduler does it."""

from collections import Counter
from typing import Any

from berth.formats.foreign.cursor import Cursor
from berth.model.errors import Invalid
from berth.model.quantities import CPU, CPU_POOL, MEMORY, show_amount, show_amounts
from berth.model.spec.cluster_objects import CpuPoolType
from berth.validation.labels import checked_amount
from berth.validation.wording import quoted

POOL_PREFIX = "nokia.k8s.io/"
STORAGE = "ephemeral-storage"

NO_MEMORY_LIMIT = "1Pi"
"""Berth's limit is by default the request. A Pod without one may use all that its node has."""


def pool_type(name: str) -> CpuPoolType:
    return next((each for each in CpuPoolType if name.startswith(each)), CpuPoolType.DEFAULT)


def read_amount(resource: str, cursor: Cursor) -> tuple[str, int]:
    """Berth's name for a resource, and how much of it the field has."""
    if not resource.startswith(POOL_PREFIX):
        return resource, _amount(resource, cursor)
    pool = resource.removeprefix(POOL_PREFIX)
    if pool_type(pool) is CpuPoolType.DEFAULT:
        cursor.refuse(f"{quoted(pool)} is a default pool, which a container gets by asking for none. Remove this.")
    return pool_resource(pool), _amount(resource, cursor) * pool_unit(pool)


def pool_resource(pool: str) -> str:
    return CPU_POOL + pool.lower().replace(".", "_")


def pool_unit(pool: str) -> int:
    """In thousandths of a CPU."""
    return 1000 if pool_type(pool) is CpuPoolType.EXCLUSIVE else 1


def _amount(resource: str, cursor: Cursor) -> int:
    text = cursor.text().strip()
    try:
        return checked_amount(resource, text, ())
    except Invalid as error:
        cursor.refuse(error.message)


def amounts_of(holder: Cursor, field: str) -> dict[str, int]:
    """The `requests` or the `limits` of a container, or of a whole Pod."""
    holder["resources"]["claims"].forbid("Berth has no device claims. Ask for a resource such as nvidia.com/gpu.")
    holder["resources"].entries()
    entries = holder["resources"][field].entries()
    if storage := entries.pop(STORAGE, None):
        storage.warn("Berth neither sets aside nor limits a container's disk.")
    return dict(read_amount(name, entry) for name, entry in entries.items())


def requests_of(holder: Cursor) -> Counter[str]:
    return +Counter(amounts_of(holder, "limits") | amounts_of(holder, "requests"))


def pools_in(amounts: Counter[str]) -> dict[str, str]:
    pools = {name: count for name, count in amounts.items() if name.startswith(CPU_POOL)}
    return {name.removeprefix(CPU_POOL): text for name, text in show_amounts(pools).items()}


def read_resources(spec: Cursor, lasting: list[Cursor], init: list[Cursor], *, sandboxed: bool) -> dict[str, Any]:
    """The task's `resources`, `cpuPools` and `limits`, and the `podmanOptions` for its CPU limit."""
    requests = sum(map(requests_of, lasting), Counter[str]())
    for container in init:
        requests |= requests_of(container)
    requests = Counter({**requests, **requests_of(spec)})
    plain = {name: count for name, count in requests.items() if not name.startswith(CPU_POOL)}
    task: dict[str, Any] = {"resources": show_amounts(plain), "cpuPools": pools_in(requests), "podmanOptions": []}

    memory, cpu = _limit(MEMORY, spec, lasting, init), _limit(CPU, spec, lasting, init)
    if memory and memory != requests[MEMORY]:
        task["limits"] = {MEMORY: show_amount(MEMORY, memory)}
    elif requests[MEMORY] and not memory:
        task["limits"] = {MEMORY: NO_MEMORY_LIMIT}
    if task["cpuPools"]:
        for container in lasting:
            for field in ("requests", "limits"):
                container["resources"][field][CPU].warn("a task with CPU pools has only those.")
    elif cpu != requests[CPU] and not sandboxed and len(lasting + init) == 1:
        task["podmanOptions"] = [f"--cpus={cpu / 1000:g}"]
    elif cpu != requests[CPU]:
        fields = (each["resources"][field][CPU] for field in ("limits", "requests") for each in (spec, *lasting, *init))
        next(filter(None, fields)).warn("in this Pod the CPU that is requested is also the limit.")
    return task


def _limit(resource: str, spec: Cursor, lasting: list[Cursor], init: list[Cursor]) -> int:
    """Zero is none, as it is if any one container has none."""
    if whole := amounts_of(spec, "limits").get(resource):
        return whole
    limits = [amounts_of(each, "limits").get(resource, 0) for each in lasting]
    if not all(limits):
        for container in lasting:
            container["resources"]["limits"][resource].warn(
                "a limit holds for a whole Pod in Berth, so this one counts only if every container has one."
            )
        return 0
    return max([sum(limits), *((requests_of(each) | Counter(amounts_of(each, "limits")))[resource] for each in init)])

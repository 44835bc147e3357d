"""What a task that asks for CPU pools must obey by itself.

What depends on a machine is the server's to check: CPUs that it lacks, split siblings, fractions of exclusive cores.
"""

from collections.abc import Iterable
from typing import TypeVar

from msgspec.structs import replace

from berth.model.cpus import VARIABLES, read_cpus, show_cpus
from berth.model.errors import FieldPath, Invalid
from berth.model.names import check_name, suggestion
from berth.model.quantities import CPU, amount, show_amount
from berth.model.spec.tasks import Process, TaskSpec
from berth.validation.labels import checked_amount
from berth.validation.wording import excerpt, quoted, within

V = TypeVar("V")

_MAX_POOLS = 64
_MAX_PROCESSES = 32

_PINNING_OPTIONS = ("--cpuset-cpus", "--cpuset-mems", "--cpus")
_SINGLE_CONTAINER_OPTIONS = ("--network", "--net", "--pod", "--name")


def check_cpu_list(text: str) -> str:
    text = " ".join(text.split())
    if not (text and text.isprintable()):
        raise Invalid(f"{quoted(text)} is not a list of CPUs. Write numbers and ranges, such as 2-5,8.")
    return show_cpus(read_cpus(text))


def check_requests(requests: dict[str, str]) -> dict[str, str]:
    folded = by_folded_name(requests, ())
    for name, text in requests.items():
        _millis(text, (name,))
    return folded


def check_pinning(task: TaskSpec) -> TaskSpec:
    """The task with its processes' pools folded. Its runtime must have been filled in."""
    if task.cpu_pools:
        for name in VARIABLES:
            if name in task.env:
                raise Invalid('Berth sets this for a task that has "cpuPools". Remove it.', path=("env", name))
        refuse_options(task, _PINNING_OPTIONS, 'would undo what "cpuPools" asks for')
    elif task.numa == "strict":
        raise Invalid('only exclusive cores are placed by NUMA node. Add "cpuPools", or remove this.', path=("numa",))
    if not task.processes:
        return task
    _check_can_be_split(task)
    _check_parts(task.processes, task.cpu_pools)
    return replace(task, processes=tuple(replace(each, pool=each.pool.lower()) for each in task.processes))


def check_companions_parts(task: TaskSpec) -> None:
    left = {pool: amount(CPU, text) for pool, text in task.cpu_pools.items()}
    for process in task.processes:
        left[process.pool] -= amount(CPU, process.cpus or task.cpu_pools[process.pool])
    for path, each in task.others.items():
        if not each.pinned_apart:
            continue
        here = (*path, "cpuPools" if each.cpu_pools else "onDefaultPool")
        if not task.runtime_can.container_engine or path[0] == "init":
            raise Invalid("only a companion on Podman can be pinned apart from its task. Remove this.", path=here)
        if each.cpu_pools and each.on_default_pool:
            raise Invalid('"onDefaultPool" already says where it runs. Remove one of the two.', path=here)
        for pool, text in each.cpu_pools.items():
            left[pool] = left.get(pool, 0) - amount(CPU, text)
            if left[pool] < 0:
                cause = f'the programs together take more of "{pool}" than their task has'
                raise Invalid(f'{cause}. Ask for more in the task\'s "cpuPools".', path=(*here, pool))


def by_folded_name(entries: dict[str, V], path: FieldPath) -> dict[str, V]:
    if len(entries) > _MAX_POOLS:
        raise Invalid(f"there are {len(entries)} pools. Use {_MAX_POOLS} at most.", path=path)
    written: dict[str, str] = {}
    for name in entries:
        with within((*path, name)):
            check_name(excerpt(name))
        if (other := written.setdefault(name.lower(), name)) != name:
            cause = f'"{other}" and "{name}" are one name, letter case aside'
            raise Invalid(f"{cause}. Rename or remove one.", path=(*path, name))
    return {folded: entries[name] for folded, name in sorted(written.items())}


def _millis(text: str, path: FieldPath) -> int:
    if not (millis := checked_amount(CPU, text, path)):
        raise Invalid(f"{quoted(text)} asks for no CPU. Write a quantity above zero, such as 2 or 500m.", path=path)
    return millis


def refuse_options(task: TaskSpec, refused: Iterable[str], cause: str) -> None:
    for index, word in enumerate(task.podman_options):
        if (option := word.partition("=")[0]) in refused:
            raise Invalid(f"{option} {cause}. Remove it.", path=("podmanOptions", index))


def _check_can_be_split(task: TaskSpec) -> None:
    if task.command:
        hint = "Make the command one of the processes."
        raise Invalid(f'a task has either "command" or "processes". {hint}', path=("command",))
    if len(task.processes) > _MAX_PROCESSES:
        hint = f"Use {_MAX_PROCESSES} at most."
        raise Invalid(f"there are {len(task.processes)} processes. {hint}", path=("processes",))
    if not task.runtime_can.pins_processes:
        cause = "gVisor's kernel runs any guest thread on any host thread, so a part of a task cannot be pinned"
        raise Invalid(f'{cause}. Use "command", or another runtime.', path=("processes",))
    if task.ports:
        cause = "the containers of several processes use the host's network, so there is no port to map"
        raise Invalid(f"{cause}. Remove this, and listen on $PORT.", path=("ports",))
    cause = 'cannot be used with "processes": each is a container that Berth names, on the host\'s network'
    refuse_options(task, _SINGLE_CONTAINER_OPTIONS, cause)


def _check_parts(processes: tuple[Process, ...], requests: dict[str, str]) -> None:
    taken = dict.fromkeys(requests, 0)
    for index, process in enumerate(processes):
        here, pool = ("processes", index), process.pool.lower()
        if not process.command:
            raise Invalid("a process needs a command. Write a list such as [python3, app.py].", path=(*here, "command"))
        if pool not in requests:
            hint = suggestion(pool, list(requests)) if requests else f"Add `cpuPools: {{{pool}: 1}}` to the task."
            raise Invalid(f'"{process.pool}" is not in the task\'s "cpuPools". {hint}', path=(*here, "pool"))
        whole = amount(CPU, requests[pool])
        taken[pool] += whole if process.cpus is None else _millis(process.cpus, (*here, "cpus"))
        if taken[pool] > whole:
            cause = f'the processes take {show_amount(CPU, taken[pool])} of "{pool}", and the task has {requests[pool]}'
            hint = 'Ask for more in "cpuPools", or give them less: one without "cpus" takes all.'
            raise Invalid(f"{cause}. {hint}", path=(*here, "cpus"))

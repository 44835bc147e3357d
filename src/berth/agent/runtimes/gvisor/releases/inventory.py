"""Which releases of gVisor this node has, as its server is told."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date

from berth.agent.runtimes.base import Runtime
from berth.agent.runtimes.gvisor.releases.risks import mend_for, risks_of
from berth.agent.runtimes.gvisor.releases.runsc import Releases, UnsuitableRunsc
from berth.agent.runtimes.gvisor.runtime import GvisorRuntime
from berth.model.releases import RuntimeReleases
from berth.model.spec.tasks import RuntimeName
from berth.system.cancellation import in_thread

PERIOD_S = 2.0

Inventory = dict[RuntimeName, RuntimeReleases]


def take_inventory(runtimes: Mapping[RuntimeName, Runtime]) -> Inventory:
    return {name: _summary(each.releases) for name, each in runtimes.items() if isinstance(each, GvisorRuntime)}


async def follow_inventory(runtimes: Mapping[RuntimeName, Runtime], tell: Callable[[Inventory], None]) -> None:
    """Releases come and go while an agent runs: `berth setup` adds them, and unneeded copies are dropped."""
    while True:
        await asyncio.sleep(PERIOD_S)
        with suppress(OSError):
            tell(await in_thread(lambda: take_inventory(runtimes)))


def _summary(releases: Releases) -> RuntimeReleases:
    names = {runsc.release for runsc in releases.available()}
    try:
        current = releases.current()
    except UnsuitableRunsc as error:
        mend = f"{error.mend} Then restart the agent."
        return RuntimeReleases(current="", others=tuple(sorted(names)), risks={"missing": error.problem}, mend=mend)
    risks = risks_of(current, date.today())
    return RuntimeReleases(
        current=current.release,
        others=tuple(sorted(names - {current.release})),
        risks=risks,
        mend=mend_for(current) if risks else None,
    )

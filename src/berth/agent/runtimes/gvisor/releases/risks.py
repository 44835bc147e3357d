"""What is known to be wrong with an old release of gVisor, for `berth doctor` and the node's status."""

import os
from datetime import date, timedelta

from berth.agent.fingerprint.cores import cpu_features
from berth.agent.runtimes.gvisor.releases.runsc import PINNED_RELEASE, Releases, Runsc, UnsuitableRunsc
from berth.model.releases import RuntimeReleases

MAX_AGE = timedelta(days=365)

_FIRST_TO_SAVE_AMX_STATE = "20260427"


def summarize(releases: Releases) -> RuntimeReleases:
    names = {runsc.release for runsc in releases.available()}
    try:
        current = releases.current()
    except UnsuitableRunsc as error:
        mend = f"{error.mend} Then restart the agent."
        return RuntimeReleases(current="", others=tuple(sorted(names)), risks={"missing": error.problem}, mend=mend)
    others, risks = tuple(sorted(names - {current.release})), risks_of(current, date.today())
    mend_risks = mend_for(current) if risks else None
    return RuntimeReleases(current=current.release, others=others, risks=risks, mend=mend_risks)


def risks_of(runsc: Runsc, today: date) -> dict[str, str]:
    """A sentence for each, under a short name."""
    risks, name = {}, f"gVisor {runsc.date}"
    if not runsc.restores_epoll_soundly:
        risks["epoll"] = (
            f"{name} restores epoll wrongly. Berth works round the two known faults, but others may make a program "
            "spin or crash after a wake."
        )
    if not runsc.is_at_least(f"{today - MAX_AGE:%Y%m%d}"):
        risks["age"] = f"{name} lacks over a year of security fixes, which is too old to contain untrusted code."
    if has_amx() and not runsc.is_at_least(_FIRST_TO_SAVE_AMX_STATE):
        risks["amx"] = f"{name} miscounts the FPU state of this CPU, which has AMX, so programs can crash."
    return risks


def mend_for(runsc: Runsc) -> str:
    if os.environ.get("BERTH_RUNSC"):
        step = "Name a newer runsc in BERTH_RUNSC, or unset it and run `berth setup` as root"
    elif runsc.is_at_least(PINNED_RELEASE.partition(".")[0]):
        step = "Upgrade Berth and run `berth setup` as root, or name a newer gVisor with its --release"
    else:
        step = f"Run `berth setup` as root to install gVisor {PINNED_RELEASE}, with --from if its site is out of reach"
    return f"{step}. Then restart the agent."


def has_amx() -> bool:
    return "amx_tile" in cpu_features().split()

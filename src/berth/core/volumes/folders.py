"""Host folders. Berth cannot copy one, so a replica that writes to it stays on the node where it first became ready."""

from berth.core.policy.plan import AttemptTemplate
from berth.core.records.attempts import Attempt
from berth.core.records.objects import Workload, position
from berth.core.state.cluster import Cluster
from berth.model.attempts import Profile
from berth.model.spec.tasks import Task


def binds(profile: Profile, task: Task) -> bool:
    return profile.replicated and task.writes_host_folder


def writers(cluster: Cluster, workload: Workload) -> dict[str, Attempt]:
    """By position, the attempts that may still be writing."""
    attempts = (each for each in cluster.attempts_of(workload) if not each.folder_given_up)
    return {each.position: each for each in attempts if binds(each.launch, each.launch.task)}


def homes(cluster: Cluster, workload: Workload) -> dict[str, str]:
    """Release 0.1.0 recorded none. Each of its replicas belongs where it runs, or last ran."""
    past = sorted(
        (its.ended_at, slot, its.stage, its.node) for slot, each in workload.slots.items() for its in each.history
    )
    last_ran = {position(slot, stage): node for _, slot, stage, node in past}
    return last_ran | {each.position: each.node for each in cluster.live(workload)} | workload.homes


def claim(cluster: Cluster, workload: Workload, slot: int, template: AttemptTemplate) -> str:
    """An attempt is being made. Returns its launch's `folder_lock`."""
    if not template.profile.replicated:
        return ""
    place, bound = position(slot, template.profile.stage), template.program.task.writes_host_folder
    if place not in workload.homes:
        workload.homes[place] = homes(cluster, workload).get(place, "") if bound else ""
    return f"{workload.key.kind}/{workload.key.host}/{place}" if bound else ""


def on_started(cluster: Cluster, attempt: Attempt) -> None:
    workload = cluster.owner(attempt)
    if workload and not attempt.folder_given_up and workload.homes.get(attempt.position) != attempt.node:
        workload.homes[attempt.position] = attempt.node
        cluster.save(workload)

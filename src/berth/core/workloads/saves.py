"""What nodes report of automatic saves. The kind decides which of them it keeps."""

from berth.core.policy.base import policy_of
from berth.core.records.attempts import Attempt
from berth.core.records.objects import Workload
from berth.core.state.cluster import Cluster
from berth.model.attempts import save_id, save_number
from berth.model.link.messages import SNAPSHOT, Artifact, Report

SAVE_FAILED = "SaveFailed"


def take_report(cluster: Cluster, workload: Workload, attempt: Attempt, report: Report) -> None:
    """Only a live attempt gets here, which fences off one that has been replaced."""
    if report.save and (number := save_number(report.save.snapshot.id)) > attempt.saves:
        attempt.saves = number
        policy_of(cluster, workload).handlers.on_saved(cluster, workload, attempt, report.save)
        cluster.save(attempt)
        cluster.save(workload)
        cluster.order(attempt)
    if report.clean != attempt.clean:
        attempt.clean = report.clean
        attempt.dirty_since = attempt.dirty_since if report.clean else cluster.now
        cluster.mark_changed(workload.key)
    if (problem := report.save_problem) != attempt.save_problem:
        if problem and problem.failed and not (attempt.save_problem and attempt.save_problem.failed):
            words = f"A save failed, and it runs on: {problem.message}"
            cluster.record_event(workload.key, SAVE_FAILED, words, attempt.id)
        attempt.save_problem = problem
        cluster.mark_changed(workload.key)


def unreported(attempt: Attempt) -> Artifact:
    """The one save that its node may have without the server's knowledge."""
    return Artifact(SNAPSHOT, save_id(attempt.id, attempt.saves + 1))

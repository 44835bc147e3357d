"""An actor's deadline, which no activity moves, and its pause, from which no request wakes it.

Both are in its record, so the store finds a deadline when it is due, and an actor that sleeps stays out of memory.
"""

from berth.core.state.cluster import Cluster
from berth.kinds.actor.record import ActorRecord, Pause
from berth.kinds.actor.revisions import revision_to_run
from berth.kinds.actor.spec import AtDeadline
from berth.model.api.status import Reason
from berth.model.attempts import Ending
from berth.model.quantities import seconds, show_seconds

HAS_A_PROGRAM = "only a `passive` task without companions or `startup` can keep its files and not its processes"
START_ALLOWANCE_S = 600.0
"""A resumed actor's time counts from when it runs, unless it takes longer than this to start."""
PAUSE_RETRY_S = 30.0


def begin(cluster: Cluster, actor: ActorRecord) -> None:
    """Follow a `deadline` that has just been applied."""
    deadline = actor.manifest.spec.deadline
    move(cluster, actor, seconds(deadline.after) if deadline else None)


def move(cluster: Cluster, actor: ActorRecord, in_s: float | None) -> None:
    actor.deadline_at, actor.run_for_s = None if in_s is None else cluster.now + in_s, None
    cluster.save(actor)


def pause(cluster: Cluster, actor: ActorRecord, begun: Pause) -> None:
    actor.pause, actor.run_for_s = begun, None
    actor.ending_commands |= begun.ends_commands
    cluster.save(actor)


def settle(cluster: Cluster, actor: ActorRecord) -> None:
    """Begin a pause that is due, and once it sleeps, give up the commands that are not to outlast that."""
    if not actor.pause and (due := pause_of(cluster, actor)):
        pause(cluster, actor, due)
        cluster.record_event(actor.key, Reason.PAUSED, "Its deadline has passed, so it is paused.")
    if actor.ending_commands and not cluster.live(actor):
        if actor.latest and runs_only_commands(cluster, actor):
            actor.latest.outgrown = True
        actor.ending_commands = False
        cluster.save(actor)


def runs_only_commands(cluster: Cluster, actor: ActorRecord) -> bool:
    return revision_to_run(cluster, actor).resolved.task.runs_only_commands


def on_resume(cluster: Cluster, actor: ActorRecord, run_for_s: float | None = None) -> None:
    """End its pause. It then gets its whole time again, as one that is not paused does only if `run_for_s` says so."""
    settle(cluster, actor)
    if (deadline := actor.manifest.spec.deadline) and (run_for_s is not None or actor.pause):
        run_for_s = seconds(deadline.after) if run_for_s is None else run_for_s
        move(cluster, actor, run_for_s + START_ALLOWANCE_S)
        actor.run_for_s = run_for_s
    if actor.pause:
        actor.pause = None
        cluster.save(actor)


def on_running(cluster: Cluster, actor: ActorRecord) -> None:
    if actor.run_for_s is not None:
        move(cluster, actor, actor.run_for_s)


def on_not_paused(cluster: Cluster, actor: ActorRecord) -> None:
    """It could not be saved, and runs on."""
    if actor.pause and actor.deadline_at:
        actor.deadline_at = max(actor.deadline_at, cluster.now + PAUSE_RETRY_S)
    actor.pause, actor.ending_commands = None, False
    cluster.save(actor)


def pause_of(cluster: Cluster, actor: ActorRecord) -> Pause | None:
    """A deadline holds from its very moment, though the actor may be planned only a little later."""
    if (at := actor.pauses_at) is not None and at <= cluster.now:
        deadline = actor.manifest.spec.deadline
        return Pause(at, by_deadline=True, ends_commands=bool(deadline and deadline.end_commands))
    return actor.pause


def is_paused(cluster: Cluster, actor: ActorRecord) -> bool:
    return pause_of(cluster, actor) is not None


def obstacle(cluster: Cluster, actor: ActorRecord) -> Ending | None:
    """Why a request does not wake it. None could be served by one that has ended its commands."""
    if (its := pause_of(cluster, actor)) and (its.ends_commands or not actor.manifest.spec.auto_resume):
        return Ending(Reason.PAUSED, "No request wakes it until it is resumed.")
    return None


def cause(cluster: Cluster, actor: ActorRecord) -> Ending | None:
    """For its status."""
    if (its := pause_of(cluster, actor)) is None:
        return None
    how = "Its deadline has passed." if its.by_deadline else "It was paused."
    refusal = obstacle(cluster, actor)
    return Ending(Reason.PAUSED, f"{how} {refusal.message if refusal else 'A request resumes it.'}")


def explain(cluster: Cluster, actor: ActorRecord) -> list[str]:
    lines, deadline = [], actor.manifest.spec.deadline
    if deadline and actor.deadline_at and not is_paused(cluster, actor):
        fate = "paused" if deadline.then is AtDeadline.PAUSE else "deleted"
        lines.append(f"At its deadline, in {show_seconds(max(actor.deadline_at - cluster.now, 0))}, it is {fate}.")
    if is_paused(cluster, actor) and (at := actor.expires_at):
        lines.append(f"If it stays paused, it is deleted in {show_seconds(max(at - cluster.now, 0))}.")
    return lines

"""Moves attempts through the lifecycle table, on the server's own decisions and on what nodes report."""

from berth.core import observations
from berth.core.kinds.catalog import policy_of
from berth.core.kinds.progress import NOT_ANSWERING
from berth.core.lifecycle import SETTLED, TRANSITIONS, Cause, allows
from berth.core.nodes import quarantine
from berth.core.records import HISTORY_PER_SLOT, Attempt, Past, Workload
from berth.core.scheduling.quota.ledger import When, charges_of
from berth.core.state import Cluster, DeadlineOf
from berth.model.api.status import Reason
from berth.model.attempts import Ending, Phase, Progress, Silence
from berth.model.link.messages import CHECKPOINT_TIMEOUT_S, CLEAN_UP_TIMEOUT_S, LOG, SNAPSHOT, Leftover, Report, Want
from berth.model.quantities import seconds, show_seconds
from berth.model.timeouts import stretched

NODE_FIRST_S = stretched(5.0)
"""A node times its own actions and knows more about why one failed, so the server's deadline comes later."""


def arm(cluster: Cluster, attempt: Attempt) -> None:
    """Give the attempt's phase a full period from now."""
    period_s = _period_s(attempt)
    attempt.deadline = None if period_s is None else cluster.now + period_s
    cluster.timers.set(DeadlineOf(attempt.id), attempt.deadline)


def _period_s(attempt: Attempt) -> float | None:
    match attempt.phase:
        case Phase.ASSIGNED:
            return stretched(seconds(attempt.recovery.accept_timeout))
        case Phase.STARTING:
            return attempt.launch.start_timeout_s + NODE_FIRST_S
        case Phase.CHECKPOINTING:
            return CHECKPOINT_TIMEOUT_S + NODE_FIRST_S
        case Phase.STOPPING:
            return seconds(attempt.launch.task.stop_grace) + CLEAN_UP_TIMEOUT_S + NODE_FIRST_S
        case _:
            return None


def _advance(cluster: Cluster, attempt: Attempt, cause: Cause, ending: Ending | None = None) -> None:
    was = attempt.phase
    # The first cause stands: a program that was asked to stop has not failed, whatever it exits with.
    attempt.ending = attempt.ending or ending
    observations.moving(cluster, attempt, phase := TRANSITIONS[was][cause])
    cluster.move(attempt, phase)
    arm(cluster, attempt)
    if attempt.phase is Phase.STOPPING:
        attempt.want = Want.STOP
    if attempt.phase in SETTLED and was not in SETTLED:
        _settle(cluster, attempt)
    if attempt.phase is Phase.ENDED:
        if (reading := cluster.readings.latest.pop(attempt.id, None)) and (workload := cluster.owner(attempt)):
            policy_of(workload).tally(cluster, workload, attempt, reading.sample)
        _release_files(cluster, attempt)
        cluster.order(attempt)


# The server's own decisions.


def stop(cluster: Cluster, attempt: Attempt, ending: Ending) -> None:
    if allows(attempt.phase, Cause.STOP_ASKED):
        _advance(cluster, attempt, Cause.STOP_ASKED, ending)
        cluster.order(attempt)


def checkpoint(cluster: Cluster, attempt: Attempt, want: Want) -> None:
    """Ask for a checkpoint. A suspend overrides an eviction that is under way, which the node might decline."""
    if attempt.phase is Phase.RUNNING:
        _advance(cluster, attempt, Cause.CHECKPOINT_ASKED)
    elif attempt.phase is not Phase.CHECKPOINTING or attempt.want is want:
        return
    attempt.want, attempt.ticket = want, attempt.ticket + 1
    cluster.save(attempt)
    cluster.order(attempt)


def expire(cluster: Cluster, attempt: Attempt) -> None:
    waited = show_seconds(_period_s(attempt) or 0)
    silence = f'Node "{attempt.node}" did not'
    match attempt.phase:
        case Phase.ASSIGNED:
            attempt.want = Want.STOP
            ending = Ending(Reason.ACCEPT_TIMEOUT, f"{silence} accept it within {waited}.")
            _advance(cluster, attempt, Cause.EXPIRED, ending)
        case Phase.STARTING:
            ending = Ending(Reason.HOST_ERROR, f"{silence} report on its start within {waited}.")
            _advance(cluster, attempt, Cause.EXPIRED, ending)
        case Phase.CHECKPOINTING:
            _checkpoint_failed(cluster, attempt, Cause.EXPIRED, f"{silence} report on it within {waited}.")
        case _:
            _advance(cluster, attempt, Cause.EXPIRED)
    cluster.order(attempt)


def lose(cluster: Cluster, attempt: Attempt, ending: Ending) -> None:
    """The attempt's node is gone. It may have got further than the server heard, even to its end."""
    if allows(attempt.phase, Cause.NODE_LOST):
        # An actor that was only waking is given up: its snapshot is as good.
        worth_having = attempt.ending is None and (attempt.started_at is not None or attempt.launch.actor is None)
        attempt.want = Want.RUN if worth_having else Want.STOP
        _advance(cluster, attempt, Cause.NODE_LOST, ending)


def recover(cluster: Cluster, attempt: Attempt, *, ended: bool) -> None:
    """A lost attempt's node is back. If nothing has taken the attempt's place, it goes on."""
    workload = cluster.owner(attempt)
    if not attempt.recoverable or workload is None:
        return
    account = cluster.ledger.accounts.get(attempt.queue or "")
    if account and not ended and account.lacks(charges_of([attempt]), When.NOW):
        # Its quota has gone to others. An actor is let in for as long as it takes to save its memory.
        if attempt.launch.actor is None:
            cluster.disown(attempt)
            return
        attempt.vacate = True
    slot = workload.slot(attempt.slot)
    slot.history = [past for past in slot.history if (past.attempt, past.ending) != (attempt.id, attempt.ending)]
    slot.setbacks, slot.retry_at, slot.avoid, attempt.ending = 0, 0, None, None
    if attempt.pool:
        # This may overfill the pool for a moment. Eviction mends that, and unlike a refusal it loses no memory.
        attempt.worker = cluster.free_worker(attempt.pool)
    _advance(cluster, attempt, Cause.FOUND_STARTING if attempt.started_at is None else Cause.FOUND_RUNNING)
    policy_of(workload).recovered(cluster, workload, attempt)
    cluster.save(workload)
    cluster.announce(workload.key, "Recovered", f'Node "{attempt.node}" is back with it.', attempt.id)


def write_off(cluster: Cluster, attempt: Attempt, ending: Ending) -> None:
    """End an attempt whose node will never report on it."""
    lose(cluster, attempt, ending)
    if attempt.launch.actor and (workload := cluster.owner(attempt)):
        # The slot takes over the wait for the node's lease, as there will be no attempt to hold it.
        slot = workload.slot(attempt.slot)
        slot.fenced_at = max(slot.fenced_at, attempt.fenced_at)
        cluster.save(workload)
    _advance(cluster, attempt, Cause.NODE_REMOVED)


# What nodes report.


def take_report(cluster: Cluster, attempt: Attempt, report: Report) -> None:
    """Catch up with a report. It may be several phases ahead, after a gap, or behind an order on its way."""
    if attempt.phase is Phase.ASSIGNED:
        _advance(cluster, attempt, Cause.ACCEPTED)
    if report.restarts > attempt.restarts and report.last_run:
        _restarted(cluster, attempt, report.last_run, report.restarts)
    if report.started and attempt.started_at is None:
        _started(cluster, attempt)
    if attempt.phase in (Phase.RUNNING, Phase.CHECKPOINTING):
        _take_health(cluster, attempt, report)
    if attempt.phase is Phase.RUNNING and (report.phase is Phase.CHECKPOINTING or report.snapshot):
        _advance(cluster, attempt, Cause.CHECKPOINT_ASKED)
    if attempt.phase is Phase.CHECKPOINTING:
        if report.snapshot:
            _checkpointed(cluster, attempt, report)
        elif report.phase is Phase.RUNNING and report.ticket >= attempt.ticket:
            _checkpoint_failed(cluster, attempt, Cause.CHECKPOINT_FAILED, report.checkpoint_error)
    if report.ending and allows(attempt.phase, Cause.EXITED):
        _advance(cluster, attempt, Cause.EXITED, report.ending)
    if report.phase is Phase.ENDED:
        _advance(cluster, attempt, Cause.CLEANED_UP)
    elif attempt.phase is Phase.RUNNING:
        _take_condition(cluster, attempt, report)
    elif attempt.phase is Phase.STARTING and report.progress != attempt.progress:
        _progressed(cluster, attempt, report.progress)


def _progressed(cluster: Cluster, attempt: Attempt, progress: Progress | None) -> None:
    """Not stored: a server that starts gives every deadline a fresh period, and is told the rest."""
    attempt.progress, attempt.progressed_at = progress, cluster.now
    arm(cluster, attempt)
    cluster.show(attempt.launch.workload)


def _take_health(cluster: Cluster, attempt: Attempt, report: Report) -> None:
    workload = _owner_of_live(cluster, attempt)
    was, attempt.silence = attempt.silence, report.silence
    if report.answered and not attempt.answered:
        attempt.answered = True
        policy_of(workload).answered(cluster, workload, attempt)
    if attempt.unresponsive != (was >= Silence.UNRESPONSIVE):
        cluster.save(attempt)
        cluster.show(workload.key)
        if attempt.unresponsive:
            cluster.announce(workload.key, NOT_ANSWERING.reason, NOT_ANSWERING.message, attempt.id)
        else:
            cluster.announce(workload.key, "Answering", "It answers again.", attempt.id)


def _take_condition(cluster: Cluster, attempt: Attempt, report: Report) -> None:
    key = attempt.launch.workload
    if report.frozen != (attempt.id in cluster.frozen):
        # Not stored, so that a thaw costs no commit.
        (cluster.frozen.add if report.frozen else cluster.frozen.discard)(attempt.id)
        cluster.show(key)
    if report.unready != attempt.unready:
        attempt.unready = report.unready
        cluster.save(attempt)
        cluster.stir(key)
        words = ("NotReady", "It takes no traffic.") if report.unready else ("Ready", "It takes traffic again.")
        cluster.announce(key, *words, attempt.id)


def _restarted(cluster: Cluster, attempt: Attempt, ending: Ending, restarts: int) -> None:
    times, attempt.restarts = restarts - attempt.restarts, restarts
    cluster.save(attempt)
    if attempt.phase is not Phase.LOST:
        workload = _owner_of_live(cluster, attempt)
        words = f"{ending.message}\nIts node restarted it, as the server was out of reach (restarts: {times})."
        _remember(cluster, workload, attempt, Ending(ending.reason, words, ending.exit_code))
        policy_of(workload).restarted(cluster, workload, ending, times)
        cluster.save(workload)


def _started(cluster: Cluster, attempt: Attempt) -> None:
    attempt.started_at = cluster.now
    if attempt.phase is not Phase.STARTING:
        cluster.save(attempt)
        return
    _advance(cluster, attempt, Cause.BECAME_READY)
    quarantine.clear(cluster, cluster.nodes[attempt.node])
    workload = _owner_of_live(cluster, attempt)
    policy_of(workload).started(cluster, workload, attempt)
    took = show_seconds(cluster.now - attempt.began_at)
    cluster.announce(workload.key, "Started", f'Running on node "{attempt.node}" after {took}.', attempt.id)


def _checkpointed(cluster: Cluster, attempt: Attempt, report: Report) -> None:
    """Commit a snapshot. Only a live attempt gets here, which fences off one that has been replaced."""
    assert report.snapshot
    unasked = "as it did not answer" if attempt.silence is Silence.HUNG else "by its node"
    why = {Want.EVICT: "to make room", Want.SUSPEND: "on request"}.get(attempt.want, unasked)
    _advance(cluster, attempt, Cause.CHECKPOINTED, Ending(Reason.SUSPENDED, f"Suspended {why}."))
    workload = _owner_of_live(cluster, attempt)
    policy_of(workload).checkpointed(cluster, workload, attempt, report.snapshot)
    cluster.save(workload)


def _checkpoint_failed(cluster: Cluster, attempt: Attempt, cause: Cause, error: str | None) -> None:
    attempt.want, attempt.vacate = Want.RUN, attempt.vacate and error is None
    attempt.unsavable = error is not None
    _advance(cluster, attempt, cause)
    workload = _owner_of_live(cluster, attempt)
    if ending := policy_of(workload).checkpoint_failed(cluster, workload, attempt, error):
        stop(cluster, attempt, ending)


def _owner_of_live(cluster: Cluster, attempt: Attempt) -> Workload:
    workload = cluster.owner(attempt)
    assert workload, "a workload outlives its live attempts"
    return workload


# The end.


def _settle(cluster: Cluster, attempt: Attempt) -> None:
    workload, ending = _owner_of_live(cluster, attempt), attempt.ending
    assert ending, "every way out of the live phases names an ending"
    _remember(cluster, workload, attempt, ending)
    quarantine.note_failure(cluster, attempt, workload.slot(attempt.slot), ending)
    policy_of(workload).settled(cluster, workload, attempt, ending)
    account = cluster.ledger.accounts.get(attempt.queue or "")
    if account and ending.reason in (Reason.COMPLETED, Reason.STOPPED):
        account.tree.reclaimers, account.tree.barred = set(), set()
    if attempt.phase is Phase.LOST and attempt.launch.actor:
        # An actor has one writer. The node may not have heard yet; by the end of its lease it has, or has frozen.
        attempt.fenced_at = cluster.nodes[attempt.node].lease_until
    cluster.save(workload)


def _remember(cluster: Cluster, workload: Workload, attempt: Attempt, ending: Ending) -> None:
    history = workload.slot(attempt.slot).history
    history.append(
        Past(
            attempt=attempt.id,
            generation=attempt.generation,
            node=attempt.node,
            began_at=attempt.began_at,
            ended_at=cluster.now,
            ending=ending,
            stage=attempt.stage,
        )
    )
    while len(history) > HISTORY_PER_SLOT:
        forget(cluster, history.pop(0))
    cluster.announce(workload.key, ending.reason, ending.message, attempt.id)


def forget(cluster: Cluster, past: Past) -> None:
    """Drop an attempt from history. A lost one may still be writing its log, which then goes when it ends."""
    if past.attempt not in cluster.attempts:
        cluster.discard(past.node, Leftover(LOG, past.attempt))


def _release_files(cluster: Cluster, attempt: Attempt) -> None:
    """Discard what an ended attempt may have left that no record refers to."""
    if attempt.launch.can_checkpoint and not (attempt.ending and attempt.ending.reason is Reason.SUSPENDED):
        cluster.discard(attempt.node, Leftover(SNAPSHOT, attempt.id))
    workload = cluster.owner(attempt)
    slot = workload.slots.get(attempt.slot) if workload else None
    if not (slot and any(past.attempt == attempt.id for past in slot.history)):
        cluster.discard(attempt.node, Leftover(LOG, attempt.id))

"""Moves attempts through the lifecycle table, on the server's own decisions and on what nodes report."""

from berth.core.lifecycle import SETTLED, TRANSITIONS, Cause, allows
from berth.core.policy.base import policy_of
from berth.core.records.attempts import Attempt
from berth.core.records.objects import HISTORY_PER_SLOT, AttemptSummary, Workload
from berth.core.state.cluster import Cluster, DeadlineOf
from berth.core.state.ledger import When, charges_of
from berth.core.state.outcome import Moved, Resubmitted
from berth.core.volumes import attaching, folders
from berth.core.workloads import outbound, quarantine, saves
from berth.core.workloads.status import NOT_ANSWERING
from berth.model.api.status import Reason
from berth.model.api.streams import Sample
from berth.model.attempts import Ending, Phase, Progress, Silence, save_number
from berth.model.link.messages import CHECKPOINT_TIMEOUT_S, CLEAN_UP_TIMEOUT_S, LOG, SNAPSHOT, Artifact, Report, Want
from berth.model.quantities import seconds, show_seconds
from berth.model.timeouts import stretched

NODE_FIRST_S = stretched(5.0)
"""A node times its own actions and knows more about why one failed, so the server's deadline comes later."""
GAVE_WAY = Ending(Reason.SUSPENDED, "Suspended to give another namespace its share.")
_AS_PLANNED = (Reason.COMPLETED, Reason.SUSPENDED, Reason.STOPPED, Reason.RESTARTED)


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
    was, phase = attempt.phase, TRANSITIONS[attempt.phase][cause]
    settles, lasted_s = phase in SETTLED and was not in SETTLED, cluster.now - attempt.since
    # The first cause stands: a program that was asked to stop has not failed, whatever it exits with.
    attempt.ending = attempt.ending or ending
    key, settled_by = attempt.launch.workload, attempt.ending if settles else None
    cluster.outcome.observations.append(Moved(key, attempt.id, attempt.node, was, phase, lasted_s, settled_by))
    cluster.move(attempt, phase)
    arm(cluster, attempt)
    if attempt.phase is Phase.STOPPING:
        attempt.want = Want.STOP
    if settles:
        _settle(cluster, attempt)
    if workload := cluster.owner(attempt):
        policy_of(cluster, workload).handlers.on_transition(cluster, workload, attempt, cause)
    if attempt.phase is Phase.ENDED:
        _release_files(cluster, attempt)
        if attempt.launch.volumes:
            attaching.on_ended(cluster, attempt)
        cluster.order(attempt)


# The server's own decisions.


def start(cluster: Cluster, workload: Workload, attempt: Attempt) -> None:
    cluster.add(attempt)
    observe, slot = cluster.outcome.observations.append, workload.slots.get(attempt.slot)
    observe(Moved(workload.key, attempt.id, attempt.node, None, attempt.phase, 0, None))
    last = slot.history[-1] if slot and slot.history else None
    if last and last.generation == attempt.generation and last.ending.reason not in _AS_PLANNED:
        observe(Resubmitted(workload.key.kind, last.ending.reason))
    arm(cluster, attempt)
    cluster.order(attempt)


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
        # A single writer that was only starting is given up: its snapshot is as good.
        worth_having = attempt.ending is None and (attempt.started_at is not None or not attempt.launch.single_writer)
        attempt.want = Want.RUN if worth_having else Want.STOP
        _advance(cluster, attempt, Cause.NODE_LOST, ending)


def recover(cluster: Cluster, attempt: Attempt, *, ended: bool) -> None:
    """A lost attempt's node is back. If nothing has taken the attempt's place, it goes on."""
    workload = cluster.owner(attempt)
    if not attempt.recoverable or workload is None:
        return
    account = cluster.ledger.accounts.get(attempt.queue or "")
    if account and not ended and account.lacks(charges_of([attempt]), When.NOW):
        # Its quota has gone to others. What is evictable is let in for as long as it takes to save its memory.
        if not attempt.launch.evictable:
            cluster.disown(attempt)
            return
        attempt.draining = True
    slot = workload.slot(attempt.slot)
    slot.history = [each for each in slot.history if (each.attempt, each.ending) != (attempt.id, attempt.ending)]
    slot.consecutive_failures, slot.retry_at, slot.avoid, attempt.ending = 0, 0, None, None
    if attempt.pool:
        # This may overfill the pool for a moment. Eviction fixes that, and unlike a refusal it loses no memory.
        attempt.worker = cluster.pools.free_worker(attempt.pool)
    _advance(cluster, attempt, Cause.FOUND_STARTING if attempt.started_at is None else Cause.FOUND_RUNNING)
    cluster.save(workload)
    cluster.record_event(workload.key, "Recovered", f'Node "{attempt.node}" is back with it.', attempt.id)


def write_off(cluster: Cluster, attempt: Attempt, ending: Ending) -> None:
    """End an attempt whose node will never report on it."""
    lose(cluster, attempt, ending)
    if attempt.launch.single_writer and (workload := cluster.owner(attempt)):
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
    outbound.take_report(cluster, attempt, report.outbound)
    if report.restarts > attempt.restarts and report.last_run:
        _restarted(cluster, attempt, report.last_run, report.restarts)
    if report.started and attempt.started_at is None:
        _started(cluster, attempt)
    if attempt.phase in (Phase.RUNNING, Phase.CHECKPOINTING):
        _take_health(cluster, attempt, report)
        _take_work(cluster, attempt, report.work)
        saves.take_report(cluster, _owner_of_live(cluster, attempt), attempt, report)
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


def take_sample(cluster: Cluster, attempt: Attempt, sample: Sample) -> None:
    if workload := cluster.owner(attempt):
        policy_of(cluster, workload).handlers.on_sample(cluster, workload, attempt, sample)
        cluster.mark_changed(workload.key)


def _progressed(cluster: Cluster, attempt: Attempt, progress: Progress | None) -> None:
    """Not stored: a server that starts gives every deadline a fresh period, and is told the rest."""
    attempt.progress, attempt.progressed_at = progress, cluster.now
    arm(cluster, attempt)
    cluster.mark_changed(attempt.launch.workload)


def _take_health(cluster: Cluster, attempt: Attempt, report: Report) -> None:
    workload = _owner_of_live(cluster, attempt)
    was, attempt.silence = attempt.silence, report.silence
    if report.answered and not attempt.answered:
        attempt.answered = True
        policy_of(cluster, workload).handlers.on_answered(cluster, workload, attempt)
    if attempt.unresponsive != (was >= Silence.UNRESPONSIVE):
        cluster.save(attempt)
        cluster.mark_changed(workload.key)
        if attempt.unresponsive:
            cluster.record_event(workload.key, NOT_ANSWERING.reason, NOT_ANSWERING.message, attempt.id)
        else:
            cluster.record_event(workload.key, "Answering", "It answers again.", attempt.id)


def _take_work(cluster: Cluster, attempt: Attempt, work: str) -> None:
    was, attempt.work = attempt.work, work
    if bool(work) != bool(was):
        cluster.save(attempt)
    if work != was:
        cluster.mark_changed(attempt.launch.workload)


def _take_condition(cluster: Cluster, attempt: Attempt, report: Report) -> None:
    key = attempt.launch.workload
    if report.frozen != (attempt.id in cluster.attempts.frozen):
        # Not stored, so that a thaw costs no commit.
        (cluster.attempts.frozen.add if report.frozen else cluster.attempts.frozen.discard)(attempt.id)
        cluster.mark_changed(key)
    if report.unready != attempt.unready:
        attempt.unready = report.unready
        cluster.save(attempt)
        cluster.mark_dirty(key)
        words = ("NotReady", "It takes no traffic.") if report.unready else ("Ready", "It takes traffic again.")
        cluster.record_event(key, *words, attempt.id)


def _restarted(cluster: Cluster, attempt: Attempt, ending: Ending, restarts: int) -> None:
    times, attempt.restarts = restarts - attempt.restarts, restarts
    cluster.save(attempt)
    if attempt.phase is not Phase.LOST:
        workload = _owner_of_live(cluster, attempt)
        words = f"{ending.message}\nIts node restarted it, as the server was out of reach (restarts: {times})."
        _remember(cluster, workload, attempt, Ending(ending.reason, words, ending.exit_code))
        policy_of(cluster, workload).handlers.on_restarted(cluster, workload, ending, times)
        cluster.save(workload)


def _started(cluster: Cluster, attempt: Attempt) -> None:
    attempt.started_at = cluster.now
    if attempt.launch.volumes:
        attaching.on_started(cluster, attempt)
    if attempt.launch.folder_lock:
        folders.on_started(cluster, attempt)
    if attempt.phase is not Phase.STARTING:
        cluster.save(attempt)
        return
    _advance(cluster, attempt, Cause.BECAME_READY)
    quarantine.clear(cluster, cluster.nodes[attempt.node])
    key, took = attempt.launch.workload, show_seconds(cluster.now - attempt.began_at)
    cluster.record_event(key, "Started", f'Running on node "{attempt.node}" after {took}.', attempt.id)


def _checkpointed(cluster: Cluster, attempt: Attempt, report: Report) -> None:
    """Commit a snapshot. Only a live attempt gets here, which fences off one that has been replaced."""
    assert report.snapshot
    attempt.evicted = attempt.want is Want.EVICT
    attempt.saves = max(attempt.saves, save_number(report.snapshot.id))
    unasked = "as it did not answer" if attempt.silence is Silence.HUNG else "by its node"
    why = {Want.EVICT: "to make room", Want.SUSPEND: "on request"}.get(attempt.want, unasked)
    ending = GAVE_WAY if attempt.giving_way else Ending(Reason.SUSPENDED, f"Suspended {why}.")
    _advance(cluster, attempt, Cause.CHECKPOINTED, ending)
    workload = _owner_of_live(cluster, attempt)
    policy_of(cluster, workload).handlers.on_checkpointed(cluster, workload, attempt, report.snapshot)
    cluster.save(workload)


def _checkpoint_failed(cluster: Cluster, attempt: Attempt, cause: Cause, error: str | None) -> None:
    attempt.want, attempt.draining = Want.RUN, attempt.draining and error is None
    attempt.unsavable, attempt.giving_way = error is not None, False
    _advance(cluster, attempt, cause)
    workload = _owner_of_live(cluster, attempt)
    if ending := policy_of(cluster, workload).handlers.on_not_saved(cluster, workload, attempt, error):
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
    policy_of(cluster, workload).handlers.on_settled(cluster, workload, attempt, ending)
    account = cluster.ledger.accounts.get(attempt.queue or "")
    if account and ending.reason in (Reason.COMPLETED, Reason.STOPPED):
        account.tree.reclaimers, account.tree.barred = set(), set()
    if attempt.phase is Phase.LOST and attempt.launch.single_writer:
        # The node may not have heard yet; by the end of its lease it has, or has frozen.
        attempt.fenced_at = cluster.nodes[attempt.node].lease_until
    cluster.save(workload)


def _remember(cluster: Cluster, workload: Workload, attempt: Attempt, ending: Ending) -> None:
    history = workload.slot(attempt.slot).history
    history.append(
        AttemptSummary(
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
    cluster.record_event(workload.key, ending.reason, ending.message, attempt.id)


def forget(cluster: Cluster, summary: AttemptSummary) -> None:
    """Drop an attempt from history. A lost one may still be writing its log, which then goes when it ends."""
    if summary.attempt not in cluster.attempts:
        cluster.discard(summary.node, Artifact(LOG, summary.attempt))


def _release_files(cluster: Cluster, attempt: Attempt) -> None:
    """Discard what an ended attempt may have left that no record refers to."""
    suspended = attempt.ending and attempt.ending.reason is Reason.SUSPENDED
    if attempt.launch.can_checkpoint and not suspended:
        cluster.discard(attempt.node, Artifact(SNAPSHOT, attempt.id))
    if attempt.launch.is_saved_unasked and (attempt.reconnected or not suspended):
        cluster.discard(attempt.node, saves.unreported(attempt))
    workload = cluster.owner(attempt)
    slot = workload.slots.get(attempt.slot) if workload else None
    if not (slot and any(summary.attempt == attempt.id for summary in slot.history)):
        cluster.discard(attempt.node, Artifact(LOG, attempt.id))

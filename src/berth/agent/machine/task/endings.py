"""Why an attempt ended: the reason, which decides whose fault it was, and the message for the user."""

from berth.agent.machine.entries import Entry
from berth.agent.machine.events import ActionCancelled, Exited, LivenessFailed
from berth.model.api.status import Reason
from berth.model.attempts import Address, Ending, Launch, Progress
from berth.model.quantities import MEMORY, show_amount, show_seconds
from berth.model.spec.tasks import Task

SUSPENDED = Ending(Reason.SUSPENDED, "Suspended.")
SUSPENDED_FOR_MEMORY = Ending(Reason.SUSPENDED, "Suspended, since its node needed the memory that it had not reserved.")
UNKNOWN_HERE = Ending(Reason.NODE_LOST, "Its node had no record of it, and removed what was left.")


def exited(entry: Entry, event: Exited) -> Ending:
    assert entry.launch
    if event.failed_volume:
        text = f'It was stopped so that its volume "{event.failed_volume}" can be repaired.'
        return Ending(Reason.HOST_ERROR, f"{text} Its node's disk may be full or failing.")
    if event.exceeded in (Reason.TOO_MANY_PROCESSES, Reason.OUT_OF_DISK):
        limits = entry.launch.task.limits
        bound = f"its {limits.processes} processes" if limits.processes else "the processes that any sandbox may have"
        bound = f"its {limits.disk} of disk" if event.exceeded is Reason.OUT_OF_DISK else bound
        return Ending(event.exceeded, f"It was stopped for using more than {bound}.", event.code)
    if event.gave_way:
        request = entry.launch.task.resources.get(MEMORY)
        cause = f"held more than the {request} that it reserves" if request else "reserves none"
        text = f"It was killed because its node ran short of memory, and it {cause}. Raise resources.memory."
        return Ending(Reason.OUT_OF_MEMORY, _with_output(text, event.output), event.code)
    if event.exceeded:
        return Ending(Reason.OUT_OF_MEMORY, _with_output(_out_of_memory(entry.launch.task), event.output), event.code)
    if event.code is None:
        return Ending(Reason.HOST_ERROR, "It was killed from outside, or its machine restarted.")
    if event.code == 0 and not entry.launch.evictable:
        return Ending(Reason.COMPLETED, "It exited with code 0.", 0)
    text = f"It exited with code {event.code}"
    if 128 < event.code < 192:
        text += f" (signal {event.code - 128})"
    if entry.started:
        return Ending(Reason.EXITED, _with_output(f"{text}.", event.output), event.code)
    return Ending(Reason.START_FAILED, _with_output(f"{text} before it was ready.", event.output), event.code)


def _out_of_memory(task: Task) -> str:
    if ceiling_bytes := task.ceilings.get(MEMORY):
        mend = "`limits.memory`" if task.limits.memory else "`resources.memory`, or `berth run --memory`"
        return (
            f"It was killed for using more than {show_amount(MEMORY, ceiling_bytes)} of memory, the limit that its "
            f"namespace's Quota gives it since it states none of its own. Ask for more with {mend}."
        )
    limit = task.memory_limit
    return f"It was killed for using more than its {limit} of memory." if limit else "The host ran out of memory."


def stalled(launch: Launch, progress: Progress) -> Ending:
    waited = show_seconds(launch.start_timeout_s)
    return Ending(progress.if_stalled, f"{progress.activity} made no progress for {waited}, at {progress.amount}.")


def start_timed_out(launch: Launch, address: Address | None, event: ActionCancelled) -> Ending:
    waited, output = show_seconds(launch.start_timeout_s), event.output
    if address:
        return Ending(Reason.START_FAILED, _with_output(f"It was not ready within {waited}.", output))
    if launch.restores_memory:
        return Ending(Reason.RESTORE_FAILED, f"The restore did not finish within {waited}.")
    if launch.task.init and not launch.restore:
        # The node may have been the slow one. But blaming it would retry a program that hangs for ever, at no cost.
        text = f"It had not got past its init programs within {waited}."
        return Ending(Reason.START_FAILED, _with_output(text, output))
    return Ending(Reason.HOST_ERROR, f"Its node could not launch it within {waited}.")


def unhealthy(launch: Launch, event: LivenessFailed) -> Ending:
    if event.heartbeat and launch.heartbeat:
        text = f"It is hung: it gave no heartbeat for {launch.heartbeat.timeout}."
    else:
        assert launch.task.live
        text = f"Its liveness probe failed {launch.task.live.failures} times."
    return Ending(Reason.UNHEALTHY, _with_output(text, event.output))


def interrupted(entry: Entry) -> Ending:
    if entry.started:
        return Ending(Reason.HOST_ERROR, "It was gone when its node's agent started again.")
    return Ending(Reason.NODE_LEFT, "Its node's agent was restarted while it was starting.")


def _with_output(text: str, output: str) -> str:
    return f"{text} Its last output:\n{output}" if output else text

"""What nodes and users say of a stream's workers, one by one."""

from berth.core import attempts
from berth.core.admission.apply import require
from berth.core.kinds import runs
from berth.core.readings import MIN_FRESH_S, Reading
from berth.core.records import StreamRecord
from berth.core.state import Cluster, Node
from berth.model.api.status import Reason
from berth.model.api.streams import Sample
from berth.model.attempts import Ending
from berth.model.errors import Conflict, NotFound
from berth.model.names import Key
from berth.model.quantities import seconds


def take_samples(cluster: Cluster, node: Node, samples: list[Sample]) -> None:
    for sample in samples:
        if (attempt := node.attempts.get(sample.attempt)) and (worker := attempt.launch.worker):
            fresh_s = MIN_FRESH_S + (2 * seconds(worker.heartbeat.every) if worker.heartbeat else 0)
            cluster.readings.latest[attempt.id] = Reading(sample, cluster.now + fresh_s)
            if sample.figures.subscribers and cluster.owner(attempt):
                cluster.readings.watched_at[attempt.owner] = cluster.now
            cluster.show(attempt.launch.workload)


def resubmit(cluster: Cluster, key: Key, stage_name: str | None, index: int, by: str | None) -> None:
    stream = require(cluster, key)
    assert isinstance(stream, StreamRecord)
    if stream.deleting or not stream.runs:
        raise Conflict(f"{key} has no workers. `berth why` says why.")
    run = stream.runs[0]
    stage = runs.stage_named(key, run.spec, stage_name)
    if index >= run.sizes[stage.name]:
        raise NotFound(f'Stage "{stage.name}" has no index {index}: it has {run.sizes[stage.name]}, counted from 0.')
    slot = runs.places(run, stage)[index].slot
    stream.slot(slot).start_over()
    stream.resubmits += 1
    cluster.save(stream)
    cluster.announce(key, "ResubmitAsked", f'Worker {index} of stage "{stage.name}" is to be replaced.', by=by)
    for attempt in cluster.live(stream):
        if attempt.slot == slot:
            attempts.stop(cluster, attempt, Ending(Reason.RESUBMITTED, "Stopped: it was resubmitted."))

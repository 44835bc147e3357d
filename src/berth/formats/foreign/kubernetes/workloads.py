"""Pods, Deployments, StatefulSets, Jobs and CronJobs, with the labels and annotations by which Kueue queues them."""

import re
from dataclasses import replace
from typing import Any

from berth.formats.foreign.context import Converted
from berth.formats.foreign.cursor import Cursor
from berth.formats.foreign.kubernetes.claims import claim_templates, require_one_writer
from berth.formats.foreign.kubernetes.containers import INDEX, Scope
from berth.formats.foreign.kubernetes.metadata import (
    KUEUE,
    Identity,
    Siblings,
    berth_name,
    duration,
    identify,
    labels_of,
    present,
    reference,
)
from berth.formats.foreign.kubernetes.placement import read_spread
from berth.formats.foreign.kubernetes.pods import Pod, read_pod
from berth.formats.foreign.kubernetes.services import node_port
from berth.kinds.job.validation import MAX_CRON_NAME_CHARS
from berth.model.errors import FieldPath
from berth.model.names import HOSTNAME_LABEL

_GROUP_NAME = f"{KUEUE}pod-group-name"
_MAX_FAILURES = 1000
_RESTARTS = {word: word for word in ("Always", "OnFailure", "Never")}
_BUILT_IN_PRIORITIES = {"system-cluster-critical": 2_000_000_000, "system-node-critical": 2_000_001_000}
_OVERLAPS = {"Allow": "allow", "Forbid": "skip", "Replace": "replace"}
_SCHEDULES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_RETENTION = {"whenDeleted": "`berth delete service --volumes`", "whenScaled": "`berth delete volume`"}
_FOR_JOBS_THAT_WRITE = "give each an ephemeral volume"
_ZONED = re.compile(r"(?:CRON_)?TZ=(\S+)\s+(.*)")


class _Workload:
    """A Pod or a template of Pods, and the metadata around it, outermost first."""

    def __init__(self, siblings: Siblings, identity: Identity, *holders: Cursor) -> None:
        self.siblings, self.identity = siblings, identity
        self.namespace = siblings.namespace_of(identity.document)
        self.template = holders[-1]
        self.spec = self.template["spec"]
        self._metadata = [each["metadata"] for each in holders]
        self.labels = labels_of(self.template["metadata"])

    def label(self, name: str) -> Cursor:
        cursors = [each["labels"][KUEUE + name] for each in self._metadata]
        chosen = next(filter(None, cursors), cursors[0])
        for cursor in cursors:
            if cursor.value == chosen.value:
                cursor.skip()
        return chosen

    def pod(
        self, name: str, *, serves: bool, env: dict[str, str] | None = None, claims: dict[str, Cursor] | None = None
    ) -> Pod:
        annotations = self.template["metadata"]["annotations"].entries()
        scope = Scope(self.siblings, name, self.namespace, self.labels, annotations, env or {}, claims or {})
        return read_pod(self.spec, scope, serves=serves)

    def queueing(self) -> dict[str, Any]:
        """Its queue and its priority. Kueue's class beats the Pod's."""
        queue = reference(self.label("queue-name"))
        if not queue and self.siblings.find("LocalQueue", "default", self.namespace):
            queue = "default"
        name = reference(self.label("priority-class")) or reference(self.spec["priorityClassName"])
        if name in _BUILT_IN_PRIORITIES:
            return {"queue": queue, "priority": _BUILT_IN_PRIORITIES[name]}
        return {"queue": queue, "priorityClass": name, "priority": self.spec["priority"].integer(None)}

    def time_limit(self, deadline: Cursor) -> str | None:
        limits = [each.integer() for each in (deadline, self.label("max-exec-time-seconds")) if each]
        return f"{min(limits)}s" if limits else None

    def topology(self) -> dict[str, Any] | None:
        notes = self.template["metadata"]["annotations"]
        if layers := notes[f"{KUEUE}podset-slice-required-topology-constraints"]:
            layers.refuse("Berth has one layer of slices. Use podset-slice-required-topology and podset-slice-size.")
        closeness: dict[str, Any] = {
            way: notes[f"{KUEUE}podset-{way}-topology"].text(None) for way in ("required", "preferred")
        }
        closeness["unconstrained"] = notes[f"{KUEUE}podset-unconstrained-topology"].boolean() or None
        if level := notes[f"{KUEUE}podset-slice-required-topology"]:
            closeness["slices"] = {"label": level.text(), "size": notes[f"{KUEUE}podset-slice-size"].integer()}
        return present(closeness) or None

    def converted(self, kind: str, spec: dict[str, Any], pod: Pod, within: FieldPath = ("spec",)) -> Converted:
        fields = {(*within, "task", *path): cursor for path, cursor in pod.origins.items()}
        fields[*within, "topology"] = self.template["metadata"]["annotations"]
        fields[*within, "queue"] = self.label("queue-name")
        # A selector goes by the Pod's labels, so those outrank its holder's.
        return replace(self.identity, labels=self.identity.labels | self.labels).converted(kind, present(spec), fields)


def read_bare_pod(document: Cursor, siblings: Siblings) -> Converted:
    """A Pod that is always restarted is a Service. One that may end is a Job."""
    workload = _Workload(siblings, identify(document, siblings), document)
    restart = workload.spec["restartPolicy"].choice(_RESTARTS, "Always")
    pod = workload.pod(workload.identity.name, serves=restart == "Always")
    if restart == "Always":
        for limit in (workload.spec["activeDeadlineSeconds"], workload.label("max-exec-time-seconds")):
            if limit:
                limit.refuse("a Pod that always restarts has no time limit in Berth. Write `restartPolicy: OnFailure`.")
        return workload.converted("Service", _service(workload, pod), pod)
    spec = {"task": pod.task, **pod.placement, **workload.queueing(), "topology": workload.topology()}
    spec["timeLimit"] = workload.time_limit(workload.spec["activeDeadlineSeconds"])
    spec["recovery"] = _recovery(pod, 1 if restart == "Never" else _MAX_FAILURES)
    return workload.converted("Job", spec, pod)


def pod_group_of(document: Cursor) -> str | None:
    return reference(document["metadata"]["labels"][_GROUP_NAME]) if document["kind"].value == "Pod" else None


def read_pod_group(documents: list[Cursor], siblings: Siblings) -> Converted:
    """Pods that Kueue admits together are one Job, in which those that are alike make a group."""
    name = berth_name(documents[0]["metadata"]["labels"][_GROUP_NAME].text())
    members, groups, restarts = [], list[dict[str, Any]](), set[str]()
    for document in documents:
        metadata = document["metadata"]
        metadata.skip("name", "generateName")
        if (total := metadata["annotations"][f"{KUEUE}pod-group-total-count"]).integer() != len(documents):
            total.refuse(f"these files have {len(documents)} of the group's Pods. Apply all of them together.")
        member = _Workload(siblings, Identity(document, name, metadata["namespace"].text(None), {}), document)
        pod = member.pod(f"{name}-{INDEX}", serves=False)
        restarts.add(member.spec["restartPolicy"].choice(_RESTARTS, "Always"))
        if member.spec["restartPolicy"].value == "Always":
            member.spec["restartPolicy"].warn("a group's Pods start again only if they fail.")
        group = present({"task": pod.task, **pod.placement, "topology": member.topology()})
        if alike := next((each for each in groups if each["shape"] == group), None):
            alike["count"] += 1
        else:
            groups.append({"shape": group, "count": 1})
        shared = member.queueing() | {"timeLimit": member.time_limit(member.spec["activeDeadlineSeconds"])}
        members.append((member, pod, shared))
        if shared != members[0][2]:
            metadata.refuse("the Pods of a group have one queue, priority and time limit. Make them agree.")
    require_one_writer([pod.claims for _, pod, _ in members], _FOR_JOBS_THAT_WRITE)
    first, pod, shared = members[0]
    listed = [{"name": f"pods-{index}", "count": each["count"], **each["shape"]} for index, each in enumerate(groups)]
    spec = {"groups": listed, **shared, "recovery": _recovery(pod, 1 if restarts == {"Never"} else _MAX_FAILURES)}
    return first.converted("Job", spec, pod)


def read_deployment(document: Cursor, siblings: Siblings) -> Converted:
    outer = document["spec"]
    workload = _Workload(siblings, identify(document, siblings), document, outer["template"])
    outer.skip("selector")
    workload.spec["restartPolicy"].choice({"Always": None}, None)
    if outer["paused"].boolean():
        outer["paused"].refuse("Berth cannot pause a rollout. Remove this, and apply the file when it is to start.")
    pod = workload.pod(f"{workload.identity.name}-{INDEX}", serves=True)
    update = outer["strategy"]["type"].choice({"RollingUpdate": "rolling", "Recreate": "replace"}, "rolling")
    outer["strategy"]["rollingUpdate"].warn("a rolling update adds one replica at a time.")
    return _replicated(workload, pod, update, 'write a StatefulSet with "volumeClaimTemplates"')


def read_stateful_set(document: Cursor, siblings: Siblings) -> Converted:
    """A service's replica has a lasting index, a name and volumes of its own, but no turn to start."""
    outer = document["spec"]
    workload = _Workload(siblings, identify(document, siblings), document, outer["template"])
    outer.skip("selector")
    workload.spec["restartPolicy"].choice({"Always": None}, None)
    _check_updates(outer["updateStrategy"])
    if (start := outer["ordinals"]["start"]).integer(0):
        start.refuse("Berth numbers replicas from 0. Remove this.")
    for event, mend in _RETENTION.items():
        policy = outer["persistentVolumeClaimRetentionPolicy"][event]
        if policy.choice({"Retain": False, "Delete": True}, False):
            policy.warn(f"Berth keeps the volumes. To be rid of them, use {mend}.")
    name, templates = f"{workload.identity.name}-{INDEX}", claim_templates(document, siblings)
    pod = workload.pod(name, serves=True, env={"HOSTNAME": name}, claims=templates)
    ordered = outer["podManagementPolicy"].choice({"OrderedReady": True, "Parallel": False}, True)
    if ordered and outer["replicas"].integer(1) > 1:
        outer["podManagementPolicy"].note("in Berth the replicas start together, as with Parallel.")
    if not pod.claims.writes:
        outer["updateStrategy"].note("with no volume to write to, a new replica starts before the old one has ended.")
    subdomain = reference(outer["serviceName"]) or workload.identity.name
    return _replicated(workload, pod, "rolling", 'claim it in "volumeClaimTemplates"', subdomain)


def _check_updates(strategy: Cursor) -> None:
    cause = "Berth updates every replica when the file is applied"
    if strategy["type"].choice({"RollingUpdate": False, "OnDelete": True}, False):
        strategy["type"].refuse(f"{cause}. Write RollingUpdate, and apply a change when it is to start.")
    if (partition := strategy["rollingUpdate"]["partition"]).integer(0):
        partition.refuse(f"{cause}. Remove this.")
    if (most := strategy["rollingUpdate"]["maxUnavailable"]).text("1") != "1":
        most.warn("a rolling update replaces one replica at a time.")


def _replicated(
    workload: _Workload, pod: Pod, update: str, for_several_writers: str, subdomain: str | None = None
) -> Converted:
    replicas = workload.identity.document["spec"]["replicas"].integer(1)
    require_one_writer([pod.claims] * min(replicas, 2), for_several_writers)
    # A new replica could not start beside an old one that has its port of the node.
    if "ports" in pod.task or workload.spec["hostNetwork"].boolean():
        update = "replace"
    spec = {"replicas": replicas, "update": update, "spreadBy": read_spread(workload.spec), "subdomain": subdomain}
    return workload.converted("Service", _service(workload, pod) | spec, pod)


def _service(workload: _Workload, pod: Pod) -> dict[str, Any]:
    for path in pod.written_host_paths if HOSTNAME_LABEL not in pod.placement.get("nodeSelector", {}) else ():
        hint = "To let it move, mount this read-only, or convert the file and add `shared: true`."
        path.warn(f"in Berth a replica that can write here stays on the node where it first ran. {hint}")
    spec = {"task": pod.task, **pod.placement, **workload.queueing(), "recovery": _recovery(pod, None)}
    return spec | {
        "tcpPort": node_port(workload.siblings, workload.namespace, workload.labels),
        "portNames": pod.port_names,
    }


def _recovery(pod: Pod, max_failures: int | None) -> dict[str, Any]:
    return present({"maxFailures": max_failures, "startTimeout": pod.start_timeout})


def read_job(document: Cursor, siblings: Siblings) -> Converted:
    workload = _Workload(siblings, identify(document, siblings), document, document["spec"]["template"])
    return workload.converted("Job", *_job(workload, document))


def read_cron_job(document: Cursor, siblings: Siblings) -> Converted:
    outer, identity = document["spec"], identify(document, siblings, MAX_CRON_NAME_CHARS)
    job = outer["jobTemplate"]
    identity = replace(identity, labels=labels_of(job["metadata"]) | identity.labels)
    workload = _Workload(siblings, identity, job, document, job["spec"]["template"])
    schedule, zone = outer["schedule"].text().strip(), outer["timeZone"].text(None)
    if zoned := _ZONED.fullmatch(schedule):
        zone, schedule = zoned.groups()
    inner, pod = _job(workload, job)
    kept = outer["successfulJobsHistoryLimit"].integer(3) + outer["failedJobsHistoryLimit"].integer(1)
    spec = {
        "schedule": _SCHEDULES.get(schedule, schedule.replace("?", "*")),
        "timeZone": zone,
        "overlap": outer["concurrencyPolicy"].choice(_OVERLAPS, "allow"),
        "suspend": outer["suspend"].boolean(),
        "keep": min(kept, 100),
        "job": present(inner),
    }
    converted = workload.converted("CronJob", spec, pod, ("spec", "job"))
    converted.fields |= {("spec", name): outer[name] for name in ("schedule", "timeZone")}
    return converted


def _job(workload: _Workload, job: Cursor) -> tuple[dict[str, Any], Pod]:
    outer, queueing = job["spec"], workload.queueing()
    hint = 'Remove it: a job succeeds when all its members have, and fails at "backoffLimit".'
    for name in ("podFailurePolicy", "successPolicy", "maxFailedIndexes"):
        if outer[name]:
            outer[name].refuse(f"Berth has no such rule for when a job ends. {hint}")
    if outer["managedBy"].text("kubernetes.io/job-controller") != "kubernetes.io/job-controller":
        outer["managedBy"].refuse("Berth runs every job itself, on its own nodes. Remove this.")
    outer.skip("selector", "manualSelector")
    workload.spec["restartPolicy"].choice({"Never": None, "OnFailure": None}, None)
    indexed = outer["completionMode"].choice({"Indexed": True, "NonIndexed": False}, False)
    if indexed:
        workload.spec.skip("subdomain")  # A gang's members answer under the name of any alias.
    env = {"JOB_COMPLETION_INDEX": INDEX} if indexed else {}
    pod = workload.pod(f"{workload.identity.name}-{INDEX}", serves=False, env=env)
    retries = outer["backoffLimitPerIndex"] or outer["backoffLimit"]
    if retries.integer(0) < 0:
        retries.refuse("this is negative. Write zero or more.")
    # Kueue lifts `suspend` when it admits a job, so in a queue it means only that the job waits for its turn.
    suspend = (outer["suspend"].boolean() and not queueing["queue"]) or outer["parallelism"].integer(1) == 0
    counts = _counts(job)
    require_one_writer([pod.claims] * min(counts["count"] or 0, 2), _FOR_JOBS_THAT_WRITE)
    spec = {"task": pod.task, **counts, **pod.placement, **queueing, "topology": workload.topology()}
    return spec | {
        "suspend": suspend or None,
        "timeLimit": workload.time_limit(outer["activeDeadlineSeconds"]),
        "deleteAfter": duration(outer["ttlSecondsAfterFinished"]),
        "recovery": _recovery(pod, min(retries.integer(6) + 1, _MAX_FAILURES)),
    }, pod


def _counts(job: Cursor) -> dict[str, int | None]:
    notes, parallelism = job["metadata"]["annotations"], job["spec"]["parallelism"].integer(1) or 1
    completions = job["spec"]["completions"].integer(None)
    count = parallelism if completions is None else min(parallelism, completions)
    least = notes[f"{KUEUE}job-min-parallelism"].integer(None)
    # A job that is admitted in part still has all its completions to run, unless these shrink with it.
    shrinks = notes[f"{KUEUE}job-completions-equal-parallelism"].boolean()
    if completions == count and (shrinks or least is None):
        completions = None
    return {"count": count, "minCount": least and min(least, count), "completions": completions}

"""Kueue's queues, cohorts, flavors, topologies and priority classes."""

from typing import Any

from berth.formats.foreign.context import Converted
from berth.formats.foreign.cursor import Cursor
from berth.formats.foreign.kubernetes.metadata import Siblings, berth_name, identify, present, reference
from berth.formats.foreign.kubernetes.placement import meets, read_tolerations, requirements
from berth.formats.foreign.kubernetes.resources import POOL_PREFIX, STORAGE, read_amount
from berth.model.errors import FieldPath
from berth.model.quantities import CPU, MEMORY, TASKS, show_amount
from berth.validation.wording import quoted

_NAME_LABEL = "kubernetes.io/metadata.name"
_LIMITS = {"nominalQuota": "nominal", "borrowingLimit": "borrowingLimit", "lendingLimit": "lendingLimit"}
_ORDERS = {"BestEffortFIFO": "bestEffort", "StrictFIFO": "strict"}
_STOPS = {"None": "none", "Hold": "hold", "HoldAndDrain": "drain"}
_LOWER = {"Never": "never", "LowerPriority": "lowerPriority"}
_WITHIN_QUEUE = _LOWER | {"LowerOrNewerEqualPriority": "lowerOrNewerEqualPriority"}
_USUAL_FUNGIBILITY = {"whenCanBorrow": ("Borrow", "MayStopSearch"), "whenCanPreempt": ("TryNextFlavor",)}


def read_flavor(document: Cursor, siblings: Siblings) -> Converted:
    spec, taints = document["spec"], {}
    spec.entries()
    for taint in spec["nodeTaints"]:
        if taint["effect"].text("") == "PreferNoSchedule":
            taint.warn("a taint that is only a preference has no effect, as in Kueue.")
        else:
            taints[taint["key"].text()] = taint["value"].text("")
    flavor = {
        "nodeLabels": spec["nodeLabels"].text_map(),
        "taints": taints,
        "tolerations": read_tolerations(spec["tolerations"]),
        "topology": reference(spec["topologyName"]),
    }
    return identify(document, siblings).converted("Flavor", present(flavor))


def read_topology(document: Cursor, siblings: Siblings) -> Converted:
    levels = [level["nodeLabel"].text() for level in document["spec"]["levels"]]
    return identify(document, siblings).converted("Topology", present({"levels": levels}))


def read_priority_class(document: Cursor, siblings: Siblings) -> Converted:
    document.skip("description")
    if document["globalDefault"].boolean():
        document["globalDefault"].warn("work that names no class has priority 0 in Berth.")
    if document["preemptionPolicy"].text("") == "Never":
        document["preemptionPolicy"].warn("in Berth a queue says whom its work may evict, whatever the class.")
    return identify(document, siblings).converted("PriorityClass", {"value": document["value"].integer()})


def read_local_queue(document: Cursor, siblings: Siblings) -> Converted:
    spec, identity = document["spec"], identify(document, siblings)
    if spec["stopPolicy"].choice(_STOPS, "none") != "none":
        spec["stopPolicy"].refuse("Berth stops a whole queue, not one way into it. Stop the ClusterQueue instead.")
    if identity.name == "default":
        document["metadata"]["name"].warn("work without a queue's label goes here only if it is applied with this.")
    return identity.converted("QueueAlias", {"queue": berth_name(spec["clusterQueue"].text())})


def read_configuration(document: Cursor, siblings: Siblings) -> None:
    transformations = document["resources"]["transformations"]
    transformations.forbid("Berth charges work for what it asks for. Request the resulting resources directly.")
    document.warn('of Kueue\'s settings only "fairSharing" has an effect, on the queues that are applied with it.')


def read_cohort(document: Cursor, siblings: Siblings) -> Converted:
    return _queue(document, siblings, {"parent": reference(document["spec"].first("parentName", "parent"))})


def read_cluster_queue(document: Cursor, siblings: Siblings) -> Converted:
    spec = document["spec"]
    for checks in (spec["admissionChecks"], spec["admissionChecksStrategy"]["admissionChecks"]):
        if checks.items():
            checks.refuse("Berth runs no admission checks, and would start work without them. Remove them to allow it.")
    for name, choice in spec["flavorFungibility"].entries().items():
        if choice.text("") not in _USUAL_FUNGIBILITY.get(name, ()):
            choice.warn("Berth takes the first flavor that has room, even by borrowing, and evicts only if none has.")
    queue = {
        "parent": reference(spec.first("cohortName", "cohort")),
        "order": spec["queueingStrategy"].choice(_ORDERS, "bestEffort"),
        "preemption": _preemption(spec["preemption"], fair=bool(spec["fairSharing"]) or _shares_fairly(siblings)),
        "namespaces": _namespaces(spec["namespaceSelector"], siblings),
        "stop": spec["stopPolicy"].choice(_STOPS, "none"),
    }
    if not spec["namespaceSelector"] and queue["stop"] != "drain":
        hint = "Write `namespaceSelector: {}` to let all submit."
        document["kind"].warn(f'without a "namespaceSelector" it admits nothing, so it is on hold. {hint}')
        queue["stop"] = "hold"
    return _queue(document, siblings, queue)


def _shares_fairly(siblings: Siblings) -> bool:
    settings = (each["fairSharing"] for each in siblings.all("Configuration"))
    return any(each and each["enable"].boolean(default=True) for each in settings)


def _preemption(policies: Cursor, *, fair: bool) -> dict[str, Any]:
    within = policies["withinClusterQueue"].choice(_WITHIN_QUEUE, "never")
    reclaim = policies["reclaimWithinCohort"].choice(_LOWER | {"Any": "fairShare" if fair else "any"}, "never")
    borrowing = policies["borrowWithinCohort"]
    if borrowing["policy"].choice(_LOWER, "never") != "never":
        if reclaim == "never":
            borrowing.refuse('this needs a "reclaimWithinCohort" other than Never. Change one of the two.')
        borrowing.warn("in Berth, work that has to borrow evicts from other queues only under fair sharing.")
    return present({"withinQueue": within, "reclaim": reclaim})


def _namespaces(selector: Cursor, siblings: Siblings) -> list[str] | None:
    """Berth's namespaces have no labels, so a selector becomes the list of those that it selects now."""
    if not (wanted := list(requirements(selector))):
        return None
    named = [name for key, operator, names in wanted if (key, operator) == (_NAME_LABEL, "In") for name in names]
    labels = {name: dict[str, str]() for name in named}
    for each in siblings.all("Namespace"):
        labels[each["metadata"]["name"].text()] = each["metadata"]["labels"].text_map()
    chosen = [name for name, its in labels.items() if all(meets(its | {_NAME_LABEL: name}, *each) for each in wanted)]
    if not chosen:
        hint = f"Add the Namespaces' files with -f, or select them by {_NAME_LABEL}."
        selector.refuse(f"no Namespace among these files matches, and Berth's have no labels. {hint}")
    if not named:
        selector.warn(f"only the Namespaces among these files were matched: {', '.join(map(quoted, chosen))}.")
    return chosen


def _queue(document: Cursor, siblings: Siblings, queue: dict[str, Any]) -> Converted:
    spec = document["spec"]
    spec.entries()
    spec["fairSharing"].entries()
    if weight := spec["fairSharing"]["weight"]:
        whole, thousandths = divmod(read_amount(CPU, weight)[1], 1000)
        queue["weight"] = f"{whole}.{thousandths:03}".rstrip("0").rstrip(".")
    origins: dict[FieldPath, Cursor] = {}
    quota: list[dict[str, Any]] = []
    covered: set[str] = set()
    for group in spec["resourceGroups"]:
        resources = set(group["coveredResources"].texts())
        if twice := covered & resources:
            group["coveredResources"].refuse(f"an earlier group covers {quoted(min(twice))} too. Keep it in one.")
        covered |= resources
        for flavor in group["flavors"]:
            if sorted(each["name"].text() for each in flavor["resources"]) != sorted(resources):
                flavor["resources"].refuse('these differ from "coveredResources". List each of those once.')
            origins["spec", "quota", len(quota)] = flavor
            limits = dict(_limits(each) for each in flavor["resources"])
            quota.append({"flavor": berth_name(flavor["name"].text()), "resources": limits})
    return identify(document, siblings).converted("Queue", present(queue | {"quota": quota}), origins)


def _limits(entry: Cursor) -> tuple[str, dict[str, str]]:
    written = name = entry["name"].text()
    if name == STORAGE:
        entry["name"].warn("Berth sets no disk aside, so nothing is charged to this.")
    elif name not in (CPU, MEMORY, "pods") and "/" not in name and not name.startswith("hugepages-"):
        entry["name"].warn("Berth transforms no resources, so this limits only work that requests it by name.")
    entry["nominalQuota"].text()
    limits = {}
    for theirs, ours in _LIMITS.items():
        if entry[theirs]:
            name, count = read_amount(written, entry[theirs])
            limits[ours] = show_amount(name, count) if written.startswith(POOL_PREFIX) else entry[theirs].text()
    return TASKS if name == "pods" else name, limits

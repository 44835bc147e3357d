"""One stage of a Mantis job: its size, its machine, its constraints and its scaling policy."""

import math
from decimal import Decimal
from typing import Any

from berth.formats.foreign.cursor import Cursor
from berth.model.names import HOSTNAME_LABEL
from berth.validation.wording import quoted

ZONE_LABEL = "topology.kubernetes.io/zone"
USER_METRIC = "mantis.jobmaster.autoscale.metric"
"""The parameter that says what `UserDefined` measures, as `group::name::aggregation`."""

_MEASURED = {"cpu": "cpu", "memory": "memory", "jvmmemory": "memory"}
_REPORTED = {"rps": "rate", "datadrop": "dropRate"}
_CUSTOM = ("userdefined", "kafkalag", "kafkaprocessed", "sourcejobdrop")


def read_stage(cursor: Cursor, parameters: dict[str, str]) -> dict[str, Any]:
    """All of a Berth stage but its name and its program."""
    asked = cursor["numberOfInstances"].integer(1)
    stage = {"workers": asked, "task": _task(cursor["machineDefinition"])}
    stage |= _constraints(cursor)
    if not cursor["containerAttributes"].value:
        cursor.skip("containerAttributes")
    policy = cursor["scalingPolicy"]
    if not cursor["scalable"].boolean(True):
        cursor["scalable"].warn("`berth scale` can resize any stage.")
        policy.warn('the stage is not "scalable", so it keeps its size.')
    elif policy and (autoscale := _autoscale(policy, parameters)):
        stage["autoscale"] = autoscale
        if (workers := min(max(asked, autoscale["min"]), autoscale["max"])) != asked:
            cursor["numberOfInstances"].warn(f"this is outside the scaling policy, so the stage starts at {workers}.")
            stage["workers"] = workers
        if any(rule["metric"] not in _MEASURED.values() for rule in autoscale["rules"]):
            stage["heartbeat"] = {}
    return stage


def _task(machine: Cursor) -> dict[str, Any]:
    cores, megabytes = machine["cpuCores"].number(0), machine["memoryMB"].number(0)
    millicores = math.ceil(cores * 1000)
    resources = {
        "cpu": millicores and (f"{millicores}m" if millicores % 1000 else str(millicores // 1000)),
        "memory": megabytes and f"{math.ceil(megabytes)}Mi",
    }
    if machine["numPorts"].integer(1) > 1:
        machine["numPorts"].warn("a worker is given one port, in $PORT.")
    return {"resources": {name: quantity for name, quantity in resources.items() if quantity}}


def _constraints(cursor: Cursor) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for hard, constraints in ((True, cursor["hardConstraints"]), (False, cursor["softConstraints"])):
        for each in constraints:
            match each.text().strip().lower():
                case "uniquehost" if hard:
                    fields["onePerNode"] = True
                case "uniquehost":
                    fields.setdefault("spreadBy", HOSTNAME_LABEL)
                case "zonebalance":
                    fields["spreadBy"] = ZONE_LABEL
                    if hard:
                        each.warn(f"workers are spread over {ZONE_LABEL}, but do not wait for a zone that is full.")
                case _ if hard:
                    each.refuse(
                        f"Berth cannot enforce {quoted(each.text())}. Remove it, convert the file, and give the stage "
                        "a `nodeSelector` for nodes that are set aside for it."
                    )
                case _:
                    each.warn(f"the preference {quoted(each.text())} has no effect in Berth.")
    return fields


def _autoscale(policy: Cursor, parameters: dict[str, str]) -> dict[str, Any] | None:
    least, most = policy["min"].integer(1), policy["max"].integer(0)
    strategies = policy["strategies"].entries()
    if least == most or not strategies or not policy["enabled"].boolean(True):
        policy.warn("this policy is disabled, has no strategy or allows one size, so the stage keeps its size.")
        return None
    policy.skip("stage")
    if policy["allowAutoScaleManager"].boolean():
        policy["allowAutoScaleManager"].warn()
    if least == 0:
        policy["min"].warn("a stage keeps at least one worker.")
    rules = [rule for reason, each in strategies.items() if (rule := _rule(reason, each, parameters))]
    autoscale = {
        "min": least or 1,
        "max": policy["max"].integer(),
        "stepUp": policy["increment"].integer(1) or 1,
        "stepDown": policy["decrement"].integer(1) or 1,
        "coolDown": f"{policy['coolDownSecs'].integer(0) or 1}s",
        "rules": rules,
    }
    return autoscale if rules else None


def _rule(key: str, strategy: Cursor, parameters: dict[str, str]) -> dict[str, Any] | None:
    reason = strategy["reason"].text(key)
    folded = reason.lower()
    if folded == "autoscalermanagerevent":
        strategy.warn()
        return None
    if folded in _MEASURED:
        rule: dict[str, Any] = {"metric": _MEASURED[folded]}
        if folded == "jvmmemory":
            strategy.warn("Berth measures all of a worker's memory, against what it asked for.")
    elif folded in _REPORTED or folded in _CUSTOM:
        named = parameters.get(USER_METRIC, "").split("::")[1:2] if folded == "userdefined" else []
        name = named[0] if named else reason
        rule = {"metric": _REPORTED[folded]} if folded in _REPORTED else {"metric": "custom", "name": name}
        what = "its counters" if folded in _REPORTED else f"the metric {quoted(name)}"
        strategy.warn(f"the program must answer GET /berth/heartbeat with {what}, or it is replaced as hung.")
    else:
        strategy.refuse(f"Berth cannot scale by {quoted(reason)}. Use thresholds on CPU, Memory, RPS or DataDrop.")
    return rule | _thresholds(strategy, in_per_cent=folded in _MEASURED)


def _thresholds(strategy: Cursor, *, in_per_cent: bool) -> dict[str, Any]:
    up, down = strategy["scaleUpAbovePct"], strategy["scaleDownBelowPct"]
    below = down.number(Decimal(0))
    above = max(up.number(), below)  # As Mantis does.
    if in_per_cent and 0 < above <= 1:
        up.warn(f"this is read as {above:f} per cent. For {(above * 100).normalize():f} per cent, write that.")
    if below and below == above:
        down.warn("this is not under the threshold for growing, so the rule only adds workers.")
    rolling = strategy["rollingCount"]
    return {
        "above": f"{above.normalize():f}",
        "below": f"{below.normalize():f}" if 0 < below < above else None,
        "count": rolling["count"].integer(1),
        "of": rolling["of"].integer(1),
    }

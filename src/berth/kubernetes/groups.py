"""A node group as it is written, a PodTemplate with annotations, and the pods that are made from it."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from berth.kubernetes.sizing import UNKNOWN, Group
from berth.model.errors import Invalid
from berth.model.names import check_name, suggestion
from berth.model.quantities import CPU, DEFAULT_TASKS, MEMORY, TASKS, amounts, is_gpu, seconds, show_amounts
from berth.model.runtimes import RuntimeName
from berth.validation.labels import check_capacity, check_labels

Json = dict[str, Any]
T = TypeVar("T")

PREFIX = "berth/"
GROUP = "berth/group"
"""A label of a group's PodTemplate, of its pods and of their nodes."""
CONTROLLER = "berth/controller"
"""A label of nodes, so that no controller removes another's."""
SETTINGS = ("min", "max", "margin", "idle", "capacity", "labels", "taints", "runtimes")
MAX_NAME_CHARS = 57
"""A pod's name is six longer, and is its node's."""


def read_group(template: Json, controller: str, carried: Sequence[str]) -> Group:
    name, pod = template["metadata"]["name"], template["template"]["spec"]
    annotations = template["metadata"].get("annotations", {})
    given = {key.removeprefix(PREFIX): text for key, text in annotations.items() if key.startswith(PREFIX)}
    if len(check_name(name)) > MAX_NAME_CHARS:
        raise Invalid(f"Its name is too long for its nodes' names. Use at most {MAX_NAME_CHARS} characters.")
    if unknown := sorted(given.keys() - set(SETTINGS)):
        raise Invalid(f'"{PREFIX}{unknown[0]}" is not a setting. {suggestion(unknown[0], list(SETTINGS))}')

    def setting(key: str, default: str, read: Callable[[str], T]) -> T:
        try:
            return read(given.get(key, default))
        except Invalid as error:
            raise Invalid(f"{PREFIX}{key}: {error.message}") from None

    if (low := setting("min", "0", _count)) > (high := setting("max", "", _count)):
        raise Invalid(f"{PREFIX}min is {low}, which is more than {PREFIX}max, {high}.")
    resources = pod["containers"][0].get("resources", {})
    asked = resources.get("limits", {}) | resources.get("requests", {})
    capacity = {TASKS: DEFAULT_TASKS} | amounts({k: v for k, v in asked.items() if k in (CPU, MEMORY) or is_gpu(k)})
    capacity |= setting("capacity", "", lambda text: amounts(check_capacity(_pairs(text))))
    if not (capacity.get(CPU) and capacity.get(MEMORY)):
        raise Invalid(
            f"Its nodes have no size. Request cpu and memory in its first container, or set {PREFIX}capacity."
        )
    fixed = pod.get("nodeSelector", {})
    labels = {label: fixed.get(label, UNKNOWN) for label in carried}
    labels |= setting("labels", "", lambda text: check_labels(_pairs(text)))
    return Group(
        name=name,
        min=low,
        max=high,
        margin=setting("margin", "0", _count),
        idle_s=setting("idle", "5m", seconds),
        capacity=capacity,
        runtimes=setting("runtimes", RuntimeName.PROCESS, _runtimes),
        labels=labels | {GROUP: name, CONTROLLER: controller},
        taints=setting("taints", "", lambda text: check_labels(_pairs(text))),
    )


def _count(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) <= 4):
        raise Invalid(f'"{text[:20]}" is not a number of nodes. Write one from "0" to "9999".')
    return int(text)


def _pairs(text: str) -> dict[str, str]:
    terms = (term.partition("=") for term in text.split(",") if term.strip())
    return {key.strip(): value.strip() for key, _, value in terms}


def _runtimes(text: str) -> frozenset[str]:
    names = frozenset(map(str.strip, text.split(",")))
    if unknown := sorted(names - set(RuntimeName)):
        raise Invalid(f'"{unknown[0]}" is not a runtime. {suggestion(unknown[0], list(RuntimeName))}')
    return names


def new_pod(template: Json) -> Json:
    """It is never restarted in place: an agent whose node has been deleted would join again, and take work."""
    name, metadata = template["metadata"]["name"], template["template"].get("metadata", {})
    owner = {"apiVersion": "v1", "kind": "PodTemplate", "name": name, "uid": template["metadata"]["uid"]}
    return {
        "metadata": {
            "generateName": f"{name}-",
            "labels": metadata.get("labels", {}) | {GROUP: name},
            "annotations": metadata.get("annotations", {}),
            "ownerReferences": [owner | {"controller": True}],
        },
        "spec": template["template"]["spec"] | {"restartPolicy": "Never"},
    }


def node_labels(group: Group, machine: Mapping[str, str]) -> dict[str, str]:
    """A label that is to be carried over and that the machine lacks is left out."""
    known = {label: value for label, value in group.labels.items() if value != UNKNOWN}
    return {label: machine[label] for label in group.labels if label in machine} | known


def agent_options(group: Group, name: str, labels: Mapping[str, str]) -> str:
    """What `berth kubernetes agent` waits for."""
    pairs = {"label": labels, "taint": group.taints, "capacity": show_amounts(group.capacity)}
    flags = [f"--{flag}={key}={value}" for flag, each in pairs.items() for key, value in each.items()]
    return json.dumps([f"--name={name}", *flags])


def labels_in(options: str) -> dict[str, str]:
    return _pairs(
        ",".join(each.removeprefix("--label=") for each in json.loads(options) if each.startswith("--label="))
    )

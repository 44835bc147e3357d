"""Where a Pod may run: label selectors, affinity and tolerations."""

from collections.abc import Iterator
from typing import Any

from berth.formats.foreign.cursor import Cursor
from berth.formats.foreign.kubernetes.metadata import present
from berth.model.names import HOSTNAME_LABEL
from berth.validation.wording import quoted

OPERATORS = {word: word for word in ("In", "NotIn", "Exists", "DoesNotExist")}

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_SYSTEM_LABELS = ("kubernetes.io/os", "beta.kubernetes.io/os")


def read_placement(pod: Cursor) -> dict[str, Any]:
    """`nodeSelector` and `tolerations`."""
    pod["schedulingGates"].forbid("nothing in Berth would lift these. Remove them, and use `berth job suspend`.")
    pod["resourceClaims"].forbid("Berth has no device claims. Ask for a resource such as nvidia.com/gpu.")
    hint = "Prefer it instead: replicas spread over nodes, and Kueue's topology annotations keep a job together."
    for sort in ("podAffinity", "podAntiAffinity"):
        pod["affinity"][sort][_REQUIRED].forbid(f"Berth places no Pod by the labels of others. {hint}")
    wanted = [(key, value.text(""), value) for key, value in pod["nodeSelector"].entries().items()]
    wanted += _node_affinity(pod["affinity"]["nodeAffinity"][_REQUIRED]["nodeSelectorTerms"])
    if node := pod["nodeName"]:
        wanted.append((HOSTNAME_LABEL, node.text().partition(".")[0], node))
    if system := pod["os"]["name"]:
        wanted.append((_SYSTEM_LABELS[0], system.text(), system))
    selector: dict[str, str] = {}
    for key, value, origin in wanted:
        if key in _SYSTEM_LABELS:
            if value != "linux":
                origin.refuse("Berth's nodes run Linux. Remove this.")
        elif selector.setdefault(key, value) != value:
            origin.refuse(f"{quoted(key)} must also be {quoted(selector[key])}, and no node has both. Remove one.")
    return present({"nodeSelector": selector, "tolerations": read_tolerations(pod["tolerations"])})


def _node_affinity(terms: Cursor) -> list[tuple[str, str, Cursor]]:
    hint = "Give the nodes one label in common, and select that."
    if len(terms.items()) > 1:
        terms.refuse(f"Berth selects nodes by one set of labels, with no alternatives. {hint}")
    wanted = []
    for term in terms:
        for each in (*term["matchExpressions"], *term["matchFields"]):
            key, values = each["key"].text(), each["values"].texts()
            if each["operator"].text() != "In" or len(values) != 1:
                each.refuse(f'Berth selects nodes only by "In" with one value. {hint}')
            wanted.append((HOSTNAME_LABEL if key == "metadata.name" else key, values[0], each))
    return wanted


def read_tolerations(listed: Cursor) -> list[str]:
    tolerations = []
    for each in listed:
        each.skip("effect")
        key, any_value = each["key"].text(""), each["operator"].choice({"Equal": False, "Exists": True}, False)
        if key:
            tolerations.append(key if any_value else f"{key}={each['value'].text('')}")
        else:
            each.warn("Berth tolerates a taint only by its key.")
    return tolerations


def read_spread(pod: Cursor) -> str | None:
    """The label over whose values replicas are spread. They are spread over nodes in any case."""
    preferences = [(each, each) for each in pod["topologySpreadConstraints"]]
    preferences += [(each, each["podAffinityTerm"]) for each in pod["affinity"]["podAntiAffinity"][_PREFERRED]]
    chosen = None
    for preference, term in preferences:
        if (label := term["topologyKey"].text()) != HOSTNAME_LABEL:
            chosen = chosen or label
        if label not in (chosen, HOSTNAME_LABEL):
            preference.warn("replicas are spread by one label only.")
        elif term["whenUnsatisfiable"].value == "DoNotSchedule":
            term["whenUnsatisfiable"].warn("replicas are spread as far as there is room, and do not wait for more.")
        preference.skip()
    return chosen


def requirements(selector: Cursor) -> Iterator[tuple[str, str, list[str]]]:
    """Each key, operator and values of a label selector."""
    selector.entries()
    for key, value in selector["matchLabels"].text_map().items():
        yield key, "In", [value]
    for each in selector["matchExpressions"]:
        operator = each["operator"].choice(OPERATORS)
        yield each["key"].text(), operator, each["values"].texts()


def meets(labels: dict[str, str], key: str, operator: str, values: list[str]) -> bool:
    found = labels.get(key) in values if operator.endswith("In") else key in labels
    return found == (operator in ("In", "Exists"))

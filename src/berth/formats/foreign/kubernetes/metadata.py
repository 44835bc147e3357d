"""Names, labels and annotations, and the way from one document to the others of its command."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import Any

from berth.formats.foreign.context import Context, Converted, manifest
from berth.formats.foreign.view import View
from berth.model.names import DEFAULT_NAMESPACE
from berth.validation.wording import quoted

KUEUE = "kueue.x-k8s.io/"
MAX_NAME_CHARS = 63

_SERVERS_OWN = ("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields", "selfLink")
_BOOKKEEPING = ("kubectl.kubernetes.io/last-applied-configuration", "deployment.kubernetes.io/revision")
_GATES = (f"{KUEUE}admission-gated-by", f"{KUEUE}prebuilt-workload-name")


@dataclass
class Siblings:
    """The documents that one may refer to: those that came with it, and then the rest of the command's."""

    context: Context
    documents: list[View] = field(default_factory=list)

    def namespace_of(self, document: View) -> str:
        return str(document["metadata"]["namespace"].value or self.context.namespace or DEFAULT_NAMESPACE)

    def all(self, kind: str) -> list[View]:
        return self._by_kind.get(kind, [])

    def find(self, kind: str, name: str, namespace: str) -> View | None:
        named = (each for each in self.all(kind) if each["metadata"]["name"].value == name)
        return next((each for each in named if self.namespace_of(each) == namespace), None)

    @cached_property
    def _by_kind(self) -> dict[str, list[View]]:
        found: dict[str, list[View]] = {}
        for document in dict.fromkeys((*self.documents, *self.context.bundle)):
            if isinstance(document.value, dict):
                found.setdefault(str(document.value.get("kind")), []).append(document)
        return found


@dataclass(frozen=True)
class Identity:
    name: str
    namespace: str | None
    labels: dict[str, str]

    def converted(self, kind: str, spec: dict[str, Any], origin: View) -> Converted:
        return Converted(manifest(kind, self.name, present(spec), namespace=self.namespace, labels=self.labels), origin)


def present(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value not in (None, [], {})}


def berth_name(name: str, most_chars: int = MAX_NAME_CHARS) -> str:
    """No Kubernetes name has "_", so that can stand for a dot without making two names one."""
    plain = name.replace(".", "_")
    if len(plain) <= most_chars:
        return plain
    return f"{plain[: most_chars - 9]}-{sha256(name.encode(errors='replace')).hexdigest()[:8]}"


def reference(view: View) -> str | None:
    """The Berth name of the object that this field names, if it names one."""
    return berth_name(view.text("")) or None


def identify(document: View, context: Context, most_chars: int = MAX_NAME_CHARS) -> Identity:
    metadata = document["metadata"]
    metadata.skip(*_SERVERS_OWN)
    if metadata["name"] or not metadata["generateName"]:
        metadata.skip("generateName")
        name = berth_name(metadata["name"].text(), most_chars)
        if name != metadata["name"].value:
            rule = f"a name has no dots, and {most_chars} characters at most"
            metadata["name"].warn(f"in Berth it is {quoted(name)}, since {rule}.")
    else:
        generated = context.generated_name(metadata["generateName"]).replace(".", "_")
        name = generated[:-5][: most_chars - 5] + generated[-5:]
    return Identity(name, metadata["namespace"].text(None), labels_of(metadata))


def labels_of(metadata: View) -> dict[str, str]:
    """Kueue's are instructions, and are left for whoever follows them."""
    metadata.skip("creationTimestamp")
    labels, annotations = metadata["labels"].entries(), metadata["annotations"].entries()
    metadata["annotations"].skip(*_BOOKKEEPING)
    for key in _GATES:
        if gate := labels.get(key) or annotations.get(key):
            gate.refuse("no controller in Berth would let this work in. Remove it, and use `berth job suspend`.")
    return {key: label.text("") for key, label in labels.items() if not key.startswith(KUEUE)}


def requirements(selector: View) -> Iterator[tuple[str, str, list[str]]]:
    """Each key, operator and values of a label selector."""
    selector.entries()
    for key, value in selector["matchLabels"].text_map().items():
        yield key, "In", [value]
    for each in selector["matchExpressions"]:
        operator = each["operator"].choice({word: word for word in ("In", "NotIn", "Exists", "DoesNotExist")})
        yield each["key"].text(), operator, each["values"].texts()


def meets(labels: dict[str, str], key: str, operator: str, values: list[str]) -> bool:
    found = labels.get(key) in values if operator.endswith("In") else key in labels
    return found == (operator in ("In", "Exists"))


def duration(view: View) -> str | None:
    """Of a field that counts seconds."""
    count = view.whole(None)
    return None if count is None else f"{count}s"


def plain_name(text: str) -> str:
    return berth_name(re.sub(r"[^A-Za-z0-9_-]", "-", text))

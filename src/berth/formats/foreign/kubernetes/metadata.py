"""Names, labels and annotations, and the lookup of the other documents of a command."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import Any

from berth.formats.foreign.context import Converted, ReadContext, manifest
from berth.formats.foreign.cursor import Cursor
from berth.model.errors import FieldPath
from berth.model.names import DEFAULT_NAMESPACE
from berth.validation.wording import quoted

KUEUE = "kueue.x-k8s.io/"
MAX_NAME_CHARS = 63


_SUFFIX_LETTERS = "bcdfghjklmnpqrstvwxz2456789"
_SERVER_FIELDS = ("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields", "selfLink")
_BOOKKEEPING = ("kubectl.kubernetes.io/last-applied-configuration", "deployment.kubernetes.io/revision")
_GATES = (f"{KUEUE}admission-gated-by", f"{KUEUE}prebuilt-workload-name")


@dataclass
class Siblings:
    """The documents that one may refer to: those that came with it, and then the rest of the command's."""

    context: ReadContext
    documents: list[Cursor]
    claim_uses: dict[tuple[str, str], list[Any]] = field(default_factory=dict)
    """The mounts that have been read so far, by namespace and claim."""

    def namespace_of(self, document: Cursor) -> str:
        return str(document["metadata"]["namespace"].value or self.context.namespace or DEFAULT_NAMESPACE)

    def all(self, kind: str) -> list[Cursor]:
        return self._by_kind.get(kind, [])

    def find(self, kind: str, name: str, namespace: str) -> Cursor | None:
        named = (each for each in self.all(kind) if each["metadata"]["name"].value == name)
        return next((each for each in named if self.namespace_of(each) == namespace), None)

    @cached_property
    def _by_kind(self) -> dict[str, list[Cursor]]:
        found: dict[str, list[Cursor]] = {}
        for document in dict.fromkeys((*self.documents, *self.context.bundle)):
            if isinstance(document.value, dict):
                found.setdefault(str(document.value.get("kind")), []).append(document)
        return found


@dataclass(frozen=True)
class Identity:
    """The metadata of the Berth object that a document becomes."""

    document: Cursor
    name: str
    namespace: str | None
    labels: dict[str, str]

    def converted(self, kind: str, spec: dict[str, Any], fields: dict[FieldPath, Cursor] | None = None) -> Converted:
        document = manifest(kind, self.name, spec, namespace=self.namespace, labels=self.labels)
        return Converted(document, self.document, fields or {})


def present(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value not in (None, [], {})}


def berth_name(name: str, most_chars: int = MAX_NAME_CHARS) -> str:
    """No Kubernetes name has "_", so that can stand for a dot without making two names one."""
    plain = name.replace(".", "_")
    if len(plain) <= most_chars:
        return plain
    return f"{plain[: most_chars - 9]}-{sha256(name.encode(errors='replace')).hexdigest()[:8]}"


def reference(cursor: Cursor) -> str | None:
    """The Berth name of the object that this field names, if it names one."""
    return berth_name(cursor.text("")) or None


def identify(document: Cursor, siblings: Siblings, most_chars: int = MAX_NAME_CHARS) -> Identity:
    metadata = document["metadata"]
    metadata.skip(*_SERVER_FIELDS)
    if metadata["name"] or not metadata["generateName"]:
        metadata.skip("generateName")
        name = berth_name(metadata["name"].text(), most_chars)
        if name != metadata["name"].value:
            rule = f"a name has no dots, and {most_chars} characters at most"
            metadata["name"].warn(f"in Berth it is {quoted(name)}, since {rule}.")
    else:
        prefix = metadata["generateName"]
        if siblings.context.verb == "delete":
            prefix.refuse("each apply made up a name from this. Find it with `berth get`, and delete it by name.")
        suffix = "".join(_SUFFIX_LETTERS[byte % len(_SUFFIX_LETTERS)] for byte in os.urandom(5))
        name = prefix.text().replace(".", "_")[: most_chars - len(suffix)] + suffix
    return Identity(document, name, metadata["namespace"].text(None), labels_of(metadata))


def labels_of(metadata: Cursor) -> dict[str, str]:
    """Kueue's are instructions, and are left for whoever follows them."""
    metadata.skip("creationTimestamp")
    labels, annotations = metadata["labels"].entries(), metadata["annotations"].entries()
    metadata["annotations"].skip(*_BOOKKEEPING)
    for key in _GATES:
        if gate := labels.get(key) or annotations.get(key):
            gate.refuse("no controller in Berth would let this work in. Remove it, and use `berth job suspend`.")
    return {key: label.text("") for key, label in labels.items() if not key.startswith(KUEUE)}


def duration(cursor: Cursor) -> str | None:
    """Of a field that counts seconds."""
    count = cursor.integer(None)
    return None if count is None else f"{count}s"

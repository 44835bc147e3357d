"""Persistent volume claims. One with a name is a Volume, and a template of one is a slot's own volume.

Kubernetes lets several Pods write to one claim, and mount any path in it. A volume in Berth has one writer, and only
the folders at its top can be mounted, so each mount is held against the others of its claim.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import PurePosixPath
from typing import Any

from berth.formats.foreign.context import Converted
from berth.formats.foreign.cursor import Cursor
from berth.formats.foreign.kubernetes.metadata import Siblings, berth_name, identify
from berth.formats.foreign.kubernetes.resources import read_amount
from berth.model.quantities import MEMORY
from berth.validation.wording import quoted

CLAIM = "PersistentVolumeClaim"
NO_CLASSES = "Every volume is on its node's own disk, and is copied to the store."

_MODES = {mode: mode for mode in ("ReadWriteOnce", "ReadWriteOncePod", "ReadOnlyMany", "ReadWriteMany")}
_FOLDER = re.compile("[A-Za-z0-9_-]{1,63}")


def read_claim(document: Cursor, siblings: Siblings) -> Converted:
    identity, spec = identify(document, siblings), document["spec"]
    for mode in spec["accessModes"]:
        if mode.value == "ReadWriteMany":
            mode.warn("a Volume has one writer at a time, and any number of readers.")
    return identity.converted("Volume", {"size": _size(spec)}, {("spec", "size"): spec["resources"]})


def _size(claim: Cursor) -> str:
    """Of a claim's spec, which must ask for a new and empty folder."""
    for name in ("volumeName", "selector", "dataSource", "dataSourceRef"):
        hint = "Remove this, and bring the files with `berth volume cp`."
        claim[name].forbid(f"this asks for data that exists already, and in Berth the volume would be empty. {hint}")
        claim.skip(name)
    if claim["volumeMode"].choice({"Filesystem": False, "Block": True}, False):
        claim["volumeMode"].refuse("a volume in Berth is a folder, and not a device. Write Filesystem.")
    for mode in claim["accessModes"]:
        mode.choice(_MODES)
    if (storage_class := claim["storageClassName"]).value == "":
        storage_class.warn("Berth binds a claim to no existing volume, and makes an empty one.")
    storage_class.warn(f"Berth has no storage classes. {NO_CLASSES}")
    size = claim["resources"]["requests"]["storage"]
    read_amount(MEMORY, size)
    return size.text().strip()


@dataclass(frozen=True)
class Use:
    """One mount of a claim."""

    mount: Cursor
    claim: str
    writes: bool
    pod: "PodClaims"

    @property
    def part(self) -> PurePosixPath:
        return PurePosixPath(self.mount["subPath"].text(""))

    @property
    def is_moved(self) -> bool:
        return bool(self.part.parts) and not _FOLDER.fullmatch(str(self.part))

    @property
    def folder(self) -> str:
        """What stands for its part in Berth. It is empty for the whole."""
        if not self.is_moved:
            return self.part.name
        words = "-".join(re.findall("[A-Za-z0-9]+", str(self.part)))
        return f"{words[:50]}_{sha256(str(self.part).encode(errors='replace')).hexdigest()[:8]}"


class PodClaims:
    """The claims that the containers of one Pod's spec mount. `lasts` says that the Pod never ends by itself."""

    def __init__(self, siblings: Siblings, namespace: str, *, lasts: bool) -> None:
        self._siblings, self._namespace, self._lasts = siblings, namespace, lasts
        self._own: list[Use] = []
        self._named: list[Use] = []

    def __bool__(self) -> bool:
        return bool(self._own or self._named)

    @property
    def writes(self) -> bool:
        return any(use.writes for use in (*self._own, *self._named))

    def mount_template(self, mount: Cursor, template: Cursor) -> dict[str, Any]:
        use = Use(mount, mount["name"].text(), not mount["readOnly"].boolean(), self)
        entry = _entry(use, [each for each in self._own if each.claim == use.claim])
        self._own.append(use)
        return entry | {"name": berth_name(use.claim), "size": _size(template["spec"])}

    def mount_ephemeral(self, mount: Cursor, source: Cursor) -> dict[str, Any]:
        if self._lasts:
            source["volumeClaimTemplate"].note("in Berth these files outlive the Pod, until its Volume is deleted.")
        else:
            source["volumeClaimTemplate"].note("in Berth these files stay through retries, until the job is deleted.")
        return self.mount_template(mount, source["volumeClaimTemplate"])

    def mount_claim(self, mount: Cursor, source: Cursor) -> dict[str, Any]:
        read_only = [source["readOnly"].boolean(), mount["readOnly"].boolean()]
        use = Use(mount, source["claimName"].text(), not any(read_only), self)
        earlier = self._siblings.claim_uses.setdefault((self._namespace, use.claim), [])
        for other in (each for each in earlier if use.writes and each.writes and each.pod is not self):
            where = f"{quoted(use.claim)} at {other.mount.place}"
            cause = f"a Volume has one writer at a time, and another Pod writes to {where}"
            if self._lasts or other.pod._lasts:
                mount.refuse(f"{cause}. Add `readOnly: true` to one, or give each a claim of its own.")
            mount.note(f"{cause}, so they take turns.")
        entry = _entry(use, earlier)
        earlier.append(use)
        self._named.append(use)
        return entry | {"volume": berth_name(use.claim)}

    @property
    def written(self) -> dict[str, Cursor]:
        """The named claims that it writes to, each with a mount."""
        return {use.claim: use.mount for use in self._named if use.writes}


def _entry(use: Use, others: list[Use]) -> dict[str, Any]:
    """What any entry of `volumes` has. `others` are the earlier mounts of its claim."""
    for other in others:
        outer, inner = sorted((use, other), key=lambda each: len(each.part.parts))
        if inner.is_moved and inner.part != outer.part and inner.part.is_relative_to(outer.part):
            cause = f"in Berth {quoted(str(inner.part))} would not lie inside the mount at {outer.mount.place}"
            inner.mount["subPath"].refuse(f'{cause}. Write one folder\'s name, of letters, digits, "-" and "_".')
    if use.is_moved:
        cause = "Berth mounts only a plainly named folder at the top of a volume"
        use.mount["subPath"].warn(f"{cause}, so this is the folder {quoted(use.folder)}.")
    return {"subPath": use.folder or None, "readOnly": not use.writes}


def require_one_writer(pods: Sequence[PodClaims], hint: str) -> None:
    """Of Pods that run at once."""
    for claim, count in Counter(claim for pod in pods for claim in pod.written).items():
        if count > 1:
            mount = next(pod.written[claim] for pod in pods if claim in pod.written)
            cause = f"several Pods would write to {quoted(claim)} at once, and a Volume has one writer"
            mount.refuse(f"{cause}. Add `readOnly: true`, or {hint}.")


def claim_templates(stateful_set: Cursor, siblings: Siblings) -> dict[str, Cursor]:
    """By name. Kubernetes gives replica 0 the claim `TEMPLATE-SET-0`, and takes one of that name if it exists."""
    templates = {each["metadata"]["name"].text(): each for each in stateful_set["spec"]["volumeClaimTemplates"]}
    namespace = siblings.namespace_of(stateful_set)
    for name, template in templates.items():
        template.skip("apiVersion", "kind", "status")
        template["metadata"].skip("creationTimestamp")
        pattern = re.escape(f"{name}-{stateful_set['metadata']['name'].value}-") + "[0-9]+"
        for claim in siblings.all(CLAIM):
            named = claim["metadata"]["name"]
            if re.fullmatch(pattern, str(named.value)) and siblings.namespace_of(claim) == namespace:
                hint = "Take it out of the file, and bring its files with `berth volume cp`."
                named.refuse(f"in Berth a StatefulSet's replica would not take this claim, but make its own. {hint}")
    return templates

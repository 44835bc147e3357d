"""One container of a Pod: its program, its environment and its volumes."""

import json
import re
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from berth.formats.foreign.cursor import Cursor
from berth.formats.foreign.kubernetes.claims import PodClaims
from berth.formats.foreign.kubernetes.data import contents
from berth.formats.foreign.kubernetes.metadata import Siblings, berth_name, present
from berth.formats.foreign.kubernetes.resources import amounts_of, requests_of
from berth.model.errors import Invalid
from berth.model.quantities import CPU, MEMORY, amount
from berth.model.spec.tasks import SHARED_MEMORY
from berth.validation.wording import quoted

Value = str | dict[str, str]
"""A text, or a reference to one."""

INDEX = "$(BERTH_INDEX)"

_HOST = "$(BERTH_HOST)"
_OWN_ADDRESS = "10.0.2.100"  # What slirp4netns gives every container.
_EXPANSION = re.compile(r"\$\$|\$\(([^()]+)\)")
_SUBSCRIPT = re.compile(r"metadata\.(labels|annotations)\[['\"](.+)['\"]\]")
_INDEX_KEYS = ("batch.kubernetes.io/job-completion-index", "apps.kubernetes.io/pod-index")
_NAME_KEY = "statefulset.kubernetes.io/pod-name"
_WITHOUT_DATA = ("Socket", "CharDevice")
_SOURCES = {"configMap": "config", "secret": "secret"}


@dataclass
class Scope:
    """What a Pod's containers can know of it."""

    siblings: Siblings
    name: str
    """The Pod's. Where there are several, it has `INDEX` in it."""
    namespace: str
    labels: dict[str, str]
    annotations: dict[str, Cursor]
    env: dict[str, str] = field(default_factory=dict)
    """What its controller sets in every container."""
    claim_templates: dict[str, Cursor] = field(default_factory=dict)
    """A StatefulSet's. Each hides a volume of the Pod that has its name."""


class Container:
    def __init__(self, cursor: Cursor, pod: Cursor, scope: Scope, claims: PodClaims) -> None:
        self._cursor, self._pod, self._scope, self._claims = cursor, pod, scope, claims
        self._env: dict[str, Value] = dict(scope.env)
        self._files: dict[str, Value] = {}
        self._binary_files: dict[str, str] = {}
        self._scratch: dict[str, str] = {}
        self._mounts: list[dict[str, Any]] = []
        self._volumes: list[dict[str, Any]] = []
        self.written_host_paths: list[Cursor] = []
        self.shared_memory: Cursor | None = None
        """The emptyDir that it has at /dev/shm, which every runtime provides by itself."""

    def read(self) -> dict[str, Any]:
        """The fields that a task and its companions have alike."""
        cursor = self._cursor
        cursor.skip("name", "terminationMessagePath", "terminationMessagePolicy")
        cursor["volumeDevices"].forbid('a volume in Berth is a folder, and not a device. Use "volumeMounts".')
        for hook in cursor["lifecycle"].entries().values():
            if hook.path[-1] == "postStart":
                hook.refuse("Berth runs no hooks. Put this in the container's command, or in an init container.")
            hook.warn("Berth runs no hooks. A task gets 5 s to finish its requests, and then SIGTERM.")
        for source in cursor["envFrom"]:
            self._env_from(source)
        for variable in cursor["env"]:
            self._variable(variable)
        for mount in cursor["volumeMounts"]:
            self._mount(mount)
        self._require_no_files_in_volumes()
        program = {
            "image": self._scope.siblings.context.image(cursor["image"]),
            "command": cursor["command"].texts(),
            "args": cursor["args"].texts(),
            "workingFolder": cursor["workingDir"].text(None),
        }
        files = {"files": self._files, "binaryFiles": self._binary_files, "scratch": self._scratch}
        return present(program | {"env": self._env} | files | {"mounts": self._mounts, "volumes": self._volumes})

    def _keys(self, source: str, name: Cursor, optional: Cursor) -> dict[str, str | None]:
        """Berth refers to one value at a time, so it takes the document to refer to all."""
        needed = not optional.boolean()
        if (found := self._contents(source, name)) is not None:
            return found
        cause = f"{quoted(name.text())} is not among these files, so its keys are not known"
        if needed:
            self._scope.siblings.context.incomplete(name, f"{cause}. Add its file with -f, or name each key.")
        else:
            name.warn(f"{cause}, and it is left out.")
        return {}

    def _contents(self, source: str, name: Cursor) -> dict[str, str | None] | None:
        return contents(self._scope.siblings, source, name.text(), self._scope.namespace)

    def _env_from(self, entry: Cursor) -> None:
        prefix = entry["prefix"].text("")
        for kind, source in _SOURCES.items():
            if origin := entry[f"{kind}Ref"]:
                for key, binary in self._keys(source, origin["name"], origin["optional"]).items():
                    if binary is None:
                        self._set(prefix + key, source, origin["name"], key)

    def _set(self, variable: str, source: str, name: Cursor, key: str) -> None:
        self._env[variable] = {source: berth_name(name.text()), "key": key}
        if variable == "PORT":  # Berth must know it to place the task.
            self._env[variable] = self._literal(variable) or self._env[variable]

    def _variable(self, variable: Cursor) -> None:
        name, origin = variable["name"].text(), variable["valueFrom"]
        for kind, source in _SOURCES.items():
            if chosen := origin[f"{kind}KeyRef"]:
                key, known = chosen["key"].text(), self._contents(source, chosen["name"])
                optional = chosen["optional"].boolean()
                if optional and known is None:
                    chosen["optional"].warn("its source is not among these files, so the variable is left out.")
                elif not optional or key in (known or ()):
                    self._set(name, source, chosen["name"], key)
                return
        self._env[name] = self._downward(origin) if origin else self._expanded(variable["value"])

    def _expanded(self, value: Cursor) -> str:
        def replacement(match: re.Match[str]) -> str:
            if match[1] not in self._env:
                return match[0] if match[1] else "$"
            if (text := self._literal(match[1])) is None:
                cause = f"{quoted(match[1])} comes from a Secret, or from a ConfigMap that is not among these files"
                value.refuse(f"{cause}. Put the whole value there, or have the program join the parts.")
            return text

        return _EXPANSION.sub(replacement, value.text(""))

    def _literal(self, variable: str) -> str | None:
        if isinstance(value := self._env[variable], str):
            return value
        siblings = self._scope.siblings
        for each in siblings.all("ConfigMap"):
            named = berth_name(each["metadata"]["name"].text("")) == value.get("config")
            if named and siblings.namespace_of(each) == self._scope.namespace:
                return each["data"][value["key"]].text(None)
        return None

    def _downward(self, origin: Cursor) -> str:
        if origin["resourceFieldRef"]:
            return self._resource_field(origin["resourceFieldRef"])
        if not origin["fieldRef"]:
            origin.refuse("Berth has no such source. Use a ConfigMap, a Secret or a field of the Pod.")
        origin["fieldRef"].skip("apiVersion")
        path, scope = origin["fieldRef"]["fieldPath"], self._scope
        annotations = {key: str(each.value) for key, each in scope.annotations.items()}
        maps = {"labels": scope.labels, "annotations": annotations}
        if match := _SUBSCRIPT.fullmatch(path.text()):
            added = dict.fromkeys(_INDEX_KEYS, INDEX) | {_NAME_KEY: scope.name}
            return (maps[match[1]] | added).get(match[2], "")
        address = _HOST
        if path.text().startswith("status.podIP") and not self._pod["hostNetwork"].boolean():
            address = _OWN_ADDRESS
            path.warn("the Pod can listen on this address, but others reach it only through a router or a hostPort.")
        known = {
            "metadata.name": scope.name,
            "metadata.namespace": scope.namespace,
            "metadata.uid": "$(BERTH_ATTEMPT)",
            **{f"metadata.{name}": _listing(entries) for name, entries in maps.items()},
            "spec.nodeName": "$(BERTH_NODE)",
            "spec.serviceAccountName": str(self._pod["serviceAccountName"].value or "default"),
            **dict.fromkeys(("status.hostIP", "status.hostIPs"), _HOST),
            **dict.fromkeys(("status.podIP", "status.podIPs"), address),
        }
        return path.choice(known)

    def _resource_field(self, chosen: Cursor) -> str:
        name = chosen["containerName"].text(self._cursor["name"].value)
        container = next((each for each in self._pod["containers"] if each["name"].value == name), self._cursor)
        choices = {f"{side}.{each}": (side, each) for side in ("requests", "limits") for each in (CPU, MEMORY)}
        side, resource = chosen["resource"].choice(choices)
        count = requests_of(container)[resource] if side == "requests" else amounts_of(container, side).get(resource)
        if count is None:
            chosen["resource"].refuse("the container has no such limit, and its node is not known yet. Set the limit.")
        try:
            divisor = amount(resource, chosen["divisor"].text("1")) or amount(resource, "1")
        except Invalid as error:
            chosen["divisor"].refuse(error.message)
        return str(-(-count // divisor))

    def _mount(self, mount: Cursor) -> None:
        name, path, part = mount["name"].text(), mount["mountPath"].text(), mount["subPath"].text("")
        path = str(PurePosixPath("/", path))
        if mount["subPathExpr"]:
            mount["subPathExpr"].refuse('Berth expands no variables in paths. Write "subPath".')
        if template := self._scope.claim_templates.get(name):
            self._volumes.append({"path": path} | self._claims.mount_template(mount, template))
            return
        volume = next((each for each in self._pod["volumes"] if each["name"].value == name), None)
        if volume is None:
            mount["name"].refuse(f'the Pod has no volume {quoted(name)}. Add it to "volumes".')
        volume.skip("name")
        sort = next((key for key in volume.entries() if key != "name"), "emptyDir")
        source, read_only = volume[sort], mount["readOnly"].boolean()
        if sort == "hostPath":
            self._host_path(source, path, part, read_only=read_only)
        elif sort == "persistentVolumeClaim":
            self._volumes.append({"path": path} | self._claims.mount_claim(mount, source))
        elif sort == "ephemeral":
            self._volumes.append({"path": path} | self._claims.mount_ephemeral(mount, source))
        elif sort == "emptyDir":
            self._empty_folder(mount, source, path)
        elif sort == "projected":
            for each in source["sources"]:
                for inner, projected in each.entries().items():
                    self._project(inner, projected, path, part)
        else:
            self._project(sort, source, path, part)

    def _require_no_files_in_volumes(self) -> None:
        """They would be its first contents, and so go stale, and a Secret would be in its copies."""
        for path in (*self._files, *self._binary_files):
            if any(PurePosixPath(path).is_relative_to(volume["path"]) for volume in self._volumes):
                cause = f"{quoted(path)} lies in a claim, where Berth could not keep it up to date"
                self._cursor["volumeMounts"].refuse(f"{cause}. Mount it elsewhere, and link to it or copy it.")

    def _host_path(self, source: Cursor, path: str, part: str, *, read_only: bool) -> None:
        if source["type"].text("").endswith("OrCreate"):
            source["type"].warn("Berth does not create the path, so it must be on the node already.")
        host, shared = str(PurePosixPath(source["path"].text(), part)), source["type"].value in _WITHOUT_DATA
        self._mounts.append({"host": host, "path": path, "readOnly": read_only, "shared": shared})
        if not (read_only or shared):
            self.written_host_paths.append(source["path"])

    def _empty_folder(self, mount: Cursor, source: Cursor, path: str) -> None:
        source.entries()
        if path == SHARED_MEMORY:
            source.skip("medium")
            self.shared_memory = source
            return
        name = mount["name"].text()
        if part := mount["subPath"].text(""):
            mount["subPath"].warn("this is a folder of its own, shared only with mounts of the same subPath.")
            name = berth_name(f"{name}_{re.sub(r'[^A-Za-z0-9-]', '_', part)}")
        if mount["readOnly"].boolean():
            mount["readOnly"].warn("every container that has an emptyDir can write to it.")
        if self._scratch.setdefault(name, path) != path:
            mount.refuse("a container has an emptyDir at one path only. Use two volumes.")

    def _project(self, sort: str, source: Cursor, folder: str, part: str) -> None:
        """Add a volume's files, or only those at or below `part`."""
        for name, (value, binary) in self._projected(sort, source).items():
            if (inner := PurePosixPath(name)).is_relative_to(part):
                path = str(folder / inner.relative_to(part))
                if binary is None:
                    self._files[path] = value
                else:
                    self._binary_files[path] = binary

    def _projected(self, sort: str, source: Cursor) -> dict[str, tuple[Value, str | None]]:
        if source["defaultMode"].value in ("420", "0644"):
            source.skip("defaultMode")
        if sort == "downwardAPI":
            files = {item["path"].text(): self._downward(item) for item in source["items"]}
            if any("$(BERTH_" in text for text in files.values()):
                source.refuse("a file cannot hold what is known only once the Pod is placed. Use a variable.")
            return {name: (text, None) for name, text in files.items()}
        if sort not in _SOURCES:
            source.refuse("Berth has no such volume. Use a claim, a hostPath, an emptyDir, a ConfigMap or a Secret.")
        origin, name = _SOURCES[sort], source["secretName"] or source["name"]
        paths = {item["path"].text(): item["key"].text() for item in source["items"]}
        if paths and not source["optional"].boolean():
            known = self._contents(origin, name) or {}
        else:
            known = self._keys(origin, name, source["optional"])
            paths = {path: key for path, key in paths.items() if key in known} if paths else {key: key for key in known}
        return {path: ({origin: berth_name(name.text()), "key": key}, known.get(key)) for path, key in paths.items()}


def _listing(entries: dict[str, str]) -> str:
    return "\n".join(f"{key}={json.dumps(value)}" for key, value in sorted(entries.items()))

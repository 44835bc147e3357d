"""ActorTemplates, in either format. The task is set up as Substrate sets up a sandbox: root, port 80, and a way out."""

import re
from typing import Any

from berth.formats.foreign.context import Converted, ReadContext, literal, manifest
from berth.formats.foreign.cursor import Cursor
from berth.formats.foreign.kubernetes.claims import NO_CLASSES
from berth.formats.foreign.kubernetes.metadata import berth_name
from berth.formats.foreign.substrate.fields import at, check_class, identity
from berth.formats.foreign.substrate.pools import Pool, choose_pool
from berth.formats.foreign.substrate.variables import PLACEHOLDER, is_unset, needed
from berth.model.errors import FieldPath
from berth.model.names import DEFAULT_NAMESPACE
from berth.validation.wording import quoted

ACTOR_FILE = "/run/ate/actor-id"
PORT = "80"

_FULL = ("", "unspecified", "full", "memory")
_DATA = ("data", "volumes")
_NETWORK_RULES = re.compile("egress|network", re.IGNORECASE)


def read_template(document: Cursor, pools: list[Pool], context: ReadContext) -> Converted:
    spec = document["spec"] if document["kind"] else document
    if not document["kind"]:
        document.set_subject(f"ActorTemplate {quoted(str(document['metadata']['name'].value or ''))}")
    name, labels = identity(document, context)
    namespace = needed(at(document["metadata"], "namespace", "atespace"), context, "") or None
    _check_isolation(spec, context)
    main, *rest = containers = _main_first(spec["containers"])
    volumes = _Volumes(spec["volumes"], namespace or context.namespace or DEFAULT_NAMESPACE, context)
    task, *others = (_container(each, context) | volumes.mounted_in(each) for each in containers)
    task["companions"] = [{"name": each["name"].text(), **other} for each, other in zip(rest, others, strict=True)]
    task |= {"runtime": "gvisor", "outbound": "allow", "actorFile": volumes.actor_file or ACTOR_FILE}
    task["env"].setdefault("PORT", PORT)
    if task["env"]["PORT"] != PORT:
        variable = next(each for each in main["env"] if each["name"].value == "PORT")
        variable.warn(f"the router sends requests to this port, where Substrate's sends them to {PORT}.")
    task["resources"] = _resources(spec["resources"] or (spec if others else main)["resources"], context)
    _keep(at(spec, "snapshotsConfig", "snapshotConfig"), task, context)
    # Substrate never suspends an actor by itself, so one may work without being asked.
    native: dict[str, Any] = {"task": task, "idle": {"freezeAfter": "never", "suspendAfter": "never"}}
    native |= _readiness(containers, task, context)
    if pool := choose_pool(spec, namespace, pools, context):
        native["pool"] = pool.name
        if pool.memory_limit and "memory" not in task["resources"]:
            task["limits"] = {"memory": pool.memory_limit}
    fields: dict[FieldPath, Cursor] = {("spec", "task"): main, ("spec", "task", "resources"): spec["resources"]}
    fields |= {("spec", "task", "companions", index): cursor for index, cursor in enumerate(rest)}
    return Converted(manifest("ActorTemplate", name, native, namespace=namespace, labels=labels), document, fields)


def _check_isolation(spec: Cursor, context: ReadContext) -> None:
    check_class(at(spec, "sandboxClass"), context)
    check_class(at(at(spec, "sandboxConfig"), "sandboxClass"), context)
    for key, cursor in spec.entries().items():
        if cursor and _NETWORK_RULES.search(key):
            cursor.refuse('Berth does not read these rules. Remove them, convert the file, and set "outbound".')


def _probe(container: Cursor) -> Cursor:
    return at(container, "readyz", "wakeupProbe")


def _main_first(containers: Cursor) -> list[Cursor]:
    """The task's own program is the one that the router's requests are most likely for."""

    def rank(container: Cursor) -> tuple[bool, bool]:
        named = any((each["name"].value, each["value"].value) == ("PORT", PORT) for each in container["env"])
        return at(_probe(container), "httpGet")["port"].value != PORT, not named

    if not (cursors := containers.items()):
        containers.refuse("a template needs a container. Add one.")
    main = min(cursors, key=rank)
    return [main, *(cursor for cursor in cursors if cursor is not main)]


def _container(container: Cursor, context: ReadContext) -> dict[str, Any]:
    container.skip("name")
    at(container, "securityContext").forbid("Berth cannot change a sandbox's privileges. Remove this.")
    container["envFrom"].forbid('Berth takes variables one at a time. List them in "env".')
    image = context.image(container["image"])
    if PLACEHOLDER.search(image):
        is_unset(container["image"], context)
    words = {key: literal(needed(word, context, "") for word in container[key]) for key in ("command", "args")}
    env = {needed(each["name"], context): _variable(each, context) for each in container["env"]}
    return {"image": image, "user": "0", "env": env, **words}


def _variable(variable: Cursor, context: ReadContext) -> str | dict[str, str]:
    if not (source := at(variable, "valueFrom")):
        return needed(variable["value"], context, "")
    secret = at(source, "secretKeyRef")
    if not (reference := secret or at(source, "configMapKeyRef")):
        source.refuse('Berth has no such source. Write "value", or a secretKeyRef.')
    if reference["optional"].boolean():
        reference["optional"].warn("this has no effect: in Berth the value must exist when it is applied.")
    name = berth_name(needed(reference["name"], context))
    return {"secret" if secret else "config": name, "key": needed(reference["key"], context)}


def _readiness(containers: list[Cursor], task: dict[str, Any], context: ReadContext) -> dict[str, Any]:
    """Gives the task its probe, and returns what that adds to the template."""
    for other in containers[1:]:
        _probe(other).warn("only the container that takes requests is probed, so this has no effect.")
    if not (probe := _probe(containers[0])):
        return {}
    request = at(probe, "httpGet")
    if needed(request["port"], context, PORT) != task["env"]["PORT"]:
        probe.warn("Berth probes only the port that takes requests. The template is ready when that opens, or in 5 s.")
        return {}
    task["ready"] = {"http": needed(request["path"], context, "") or "/readyz"}
    timeout = needed(at(probe, "timeoutSeconds"), context, "0")
    timeout_s = int(timeout) if re.fullmatch("[0-9]{1,9}", timeout) else 0
    return {} if timeout == "0" else {"recovery": {"startTimeout": f"{max(timeout_s, 120)}s"}}


def _resources(resources: Cursor, context: ReadContext) -> dict[str, str]:
    limits = resources["limits"]
    if isinstance(limits.value, list):
        amounts = {each["name"].text(): each["quantity"] for each in limits}
    else:
        amounts = limits.entries()
    found = {}
    for name, amount in amounts.items():
        match name.replace("_", "").lower():
            case "cpu":
                found["cpu"] = needed(amount, context)
            case "cpumillicores":
                found["cpu"] = f"{needed(amount, context)}m"
            case "memory" | "memorybytes":
                found["memory"] = needed(amount, context)
            case _:
                amount.refuse(f"a sandbox can have CPU and memory, but not {quoted(name)}. Remove it.")
    return {name: amount for name, amount in found.items() if amount not in ("0", "0m")}


def _scope(cursor: Cursor) -> str:
    return cursor.text("").lower().rpartition("_")[2]


def _keep(snapshots: Cursor, task: dict[str, Any], context: ReadContext) -> None:
    """A suspend in Berth is Substrate's, whose scope is `onCommit`. Berth has no pause."""
    commit, pause = at(snapshots, "onCommit", "preferredFidelity"), at(snapshots, "onPause")
    scope = "" if is_unset(commit, context) else _scope(commit)
    if scope not in _FULL + _DATA:
        commit.refuse("Berth keeps all of an actor, or one durable folder. Write the scope Full or Data.")
    if (_scope(pause) in _DATA) != (scope in _DATA):
        pause.warn("this has no effect: Berth has one kind of suspend, which follows onCommit.")
    if scope in _FULL:
        return
    if task["companions"] or len(task["scratch"]) != 1:
        cause = "Berth keeps just the data of an actor only if it has one container and one durableDir"
        commit.refuse(f"{cause}. Write the scope Full, which keeps its memory and every file.")
    (task["durable"],) = task.pop("scratch").values()


class _Volumes:
    """Under the scope Full every file is kept, so a durableDir is just a folder that containers share.

    An external volume is made for one actor and deleted with it, as an actor's own volume is.
    """

    def __init__(self, volumes: Cursor, namespace: str, context: ReadContext) -> None:
        self._cursors = {volume["name"].text(): volume for volume in volumes}
        self._namespace, self._context = namespace, context
        self.actor_file: str | None = None

    def mounted_in(self, container: Cursor) -> dict[str, Any]:
        scratch: dict[str, str] = {}
        files: dict[str, str] = {}
        volumes: list[dict[str, Any]] = []
        for mount in at(container, "volumeMounts"):
            name, path = mount["name"].text(), needed(at(mount, "mountPath"), self._context)
            if (volume := self._cursors.get(name)) is None:
                mount["name"].refuse(f'there is no volume {quoted(name)}. Add it to "volumes".')
            written_type = volume["type"].text("")
            if information := at(volume, "systemInfo"):
                files |= self._information(information, path)
            elif external := at(volume, "externalVolumeTemplate"):
                volumes.append({"path": path, "name": berth_name(name)} | self._external(external, mount))
            elif not (at(volume, "durableDir") or "durable" in written_type.lower() or "durableDir" in volume.value):
                volume.refuse("Berth has no such volume. Use a durableDir or an externalVolumeTemplate, or the image.")
            elif name in scratch or at(mount, "subPath") or at(mount, "readOnly").boolean():
                mount.refuse("Berth mounts a durableDir once in a container, whole and writable. Mount it so.")
            else:
                at(volume, "durableDir").skip()
                scratch[name] = path
        return {"scratch": scratch, "files": files, "volumes": volumes}

    def _external(self, template: Cursor, mount: Cursor) -> dict[str, Any]:
        at(mount, "subPath").forbid("Substrate mounts a volume whole. Remove this.")
        at(template, "storageClassName").warn(f"Berth has no storage classes. {NO_CLASSES}")
        return {"size": needed(template["capacity"], self._context), "readOnly": at(mount, "readOnly").boolean()}

    def _information(self, information: Cursor, folder: str) -> dict[str, str]:
        files = {}
        for source in at(information, "dataSources"):
            if not at(source, "actorMetadata"):
                source.refuse("Berth has no such source. Remove it, and put the file in the image.")
            for item in at(source, "actorMetadata")["items"]:
                path, field = f"{folder.rstrip('/')}/{item['path'].text()}", _scope(item["field"])
                if field == "atespace":
                    files[path] = self._namespace
                elif field == "name" and self.actor_file in (None, path):
                    self.actor_file = path
                else:
                    item.refuse("Berth tells an actor only its atespace and, at one path, its name. Remove this.")
        return files

"""Eclipse Ankaios manifests. Each workload becomes a Service, with its configs rendered into it."""

import re
from collections.abc import Callable
from graphlib import CycleError, TopologicalSorter
from typing import Any

from berth.formats.foreign.ankaios.containers import read_container
from berth.formats.foreign.ankaios.kube import read_pods
from berth.formats.foreign.ankaios.templates import Budget, render
from berth.formats.foreign.context import Converted, ReadContext, manifest
from berth.formats.foreign.cursor import Cursor
from berth.model.errors import Invalid
from berth.model.names import check_name
from berth.validation.labels import check_labels
from berth.validation.wording import quoted

_VERSIONS = ("v0.1", "v1")
_RUNTIMES = {"podman": False, "containerd": False, "podman-kube": True}
_RESTARTS = {"NEVER": "never", "ON_FAILURE": "onFailure", "ALWAYS": "always"}
_CONDITIONS = {"ADD_COND_RUNNING": "running", "ADD_COND_SUCCEEDED": "succeeded", "ADD_COND_FAILED": "failed"}


def owns(document: dict[str, Any]) -> bool:
    if "kind" in document:
        return False
    if document.keys() == {"apiVersion"}:
        return document["apiVersion"] in _VERSIONS
    return not document.keys().isdisjoint(("workloads", "configs", "desiredState", "currentState"))


def read(documents: list[Cursor], context: ReadContext) -> list[Converted]:
    states = [_desired_state(document) for document in documents]
    workloads, configs = _merged(states, "workloads"), _Configs(_merged(states, "configs"))
    _check_no_cycle(workloads)
    converted = {name: _workload(name, cursor, configs, context) for name, cursor in workloads.items()}
    configs.warn_of_unused()
    # A workload with several pods is several services, and whoever waits for it waits for them all.
    parts = {name: [each.document["metadata"]["name"] for each in _services(its)] for name, its in converted.items()}
    for name, cursor in workloads.items():
        waits = {other: each.choice(_CONDITIONS) for other, each in cursor["dependencies"].entries().items()}
        for service in _services(converted[name]):
            depends_on = {part: state for other, state in waits.items() for part in parts.get(other, [other])}
            service.document["spec"]["dependsOn"] = depends_on
            service.fields["spec", "dependsOn"] = cursor["dependencies"]
    # Several workloads may bring the same ConfigMap. Berth's reader refuses those that only share a name.
    return list({repr(each.document): each for its in converted.values() for each in its}.values())


def _services(converted: list[Converted]) -> list[Converted]:
    return [each for each in converted if each.document["kind"] == "Service"]


def _desired_state(document: Cursor) -> Cursor:
    document.set_subject("Ankaios manifest")
    if document["currentState"]:
        document["currentState"].refuse('this is the format before Ankaios 0.3. Write "apiVersion" and "workloads".')
    state = document["desiredState"] or document
    if (version := state["apiVersion"].text(None)) not in _VERSIONS:
        cause = "the version is missing" if version is None else f"Berth does not read the version {quoted(version)}"
        state["apiVersion"].refuse(f"{cause}. Write `apiVersion: v1`, or v0.1.")
    return state


def _merged(states: list[Cursor], section: str) -> dict[str, Cursor]:
    merged: dict[str, Cursor] = {}
    for state in states:
        for name, cursor in state[section].entries().items():
            _check_name(name, cursor)
            if (first := merged.setdefault(name, cursor)) is cursor:
                continue
            if section != "configs" or first.value != cursor.value:
                cursor.refuse(f"this name is also at {first.place}. Rename or remove one.")
            cursor.skip()
    return merged


def _check_name(name: str, cursor: Cursor) -> str:
    try:
        return check_name(name)
    except Invalid:
        cursor.refuse(f'{quoted(name)} is not a name. Use 1 to 63 letters, digits, "-" or "_".')


def _check_no_cycle(workloads: dict[str, Cursor]) -> None:
    try:
        TopologicalSorter({name: cursor["dependencies"].entries() for name, cursor in workloads.items()}).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        chain = " -> ".join(cycle)
        workloads[cycle[0]]["dependencies"][cycle[1]].refuse(f"the dependencies form a cycle: {chain}. Remove one.")


class _Configs:
    """Those of all the command's files."""

    def __init__(self, cursors: dict[str, Cursor]) -> None:
        self._cursors, self._budget = cursors, Budget()
        self._used: dict[str, Any] = {}

    def renderer(self, aliases: Cursor) -> Callable[[Cursor], str]:
        """What gives the text of a templated field, for the workload with these aliases."""
        values = {_check_name(alias, cursor): self._value(cursor) for alias, cursor in aliases.entries().items()}

        def rendered(field: Cursor) -> str:
            template = field.text()
            try:
                return render(template, values, self._budget) if values else template
            except Invalid as error:
                field.refuse(error.message)

        return rendered

    def warn_of_unused(self) -> None:
        for name, cursor in self._cursors.items():
            if name not in self._used:
                cursor.warn("no workload in these files uses this config, and Berth does not store it.")

    def _value(self, reference: Cursor) -> Any:
        if (name := reference.text()) not in self._cursors:
            hint = "Add it, or name its file with another -f: Berth keeps no Ankaios configs between applies."
            reference.refuse(f"there is no config {quoted(name)} in these files. {hint}")
        if name not in self._used:
            self._used[name] = _plain(self._cursors[name].consume())
        return self._used[name]


def _plain(value: Any) -> Any:
    """Ankaios goes through a map in the order of its keys."""
    if isinstance(value, dict):
        return {key: _plain(value[key]) for key in sorted(value)}
    return [_plain(item) for item in value] if isinstance(value, list) else value or ""


def _workload(name: str, workload: Cursor, configs: _Configs, context: ReadContext) -> list[Converted]:
    rendered = configs.renderer(workload["configs"])
    is_kube = workload["runtime"].choice(_RUNTIMES)
    spec = _placement(workload["agent"], rendered, context)
    spec["restart"] = workload["restartPolicy"].choice(_RESTARTS, "never")
    _check_control_interface(workload["controlInterfaceAccess"], context)
    files, labels = _files(workload["files"], rendered), _labels(workload["tags"])
    config = _runtime_config(workload["runtimeConfig"], rendered)
    if is_kube:
        return read_pods(config, workload, manifest("Service", name, spec, labels=labels), files, context)
    spec["task"] = read_container(config, context) | files
    origins = {"image": config["image"], "files": workload["files"], "binaryFiles": workload["files"]}
    origins |= dict.fromkeys(("ports", "env", "podmanOptions"), config["commandOptions"])
    fields: dict[Any, Cursor] = {("spec", "task", key): cursor for key, cursor in origins.items()}
    return [Converted(manifest("Service", name, spec, labels=labels), workload, fields)]


def _placement(agent: Cursor, rendered: Callable[[Cursor], str], context: ReadContext) -> dict[str, Any]:
    if context.node or not agent:
        agent.skip()
        return {"node": context.node}
    if node := rendered(agent):
        return {"node": _check_name(node, agent)}
    agent.warn("a workload with an empty agent is not scheduled, so it has 0 replicas. To run it, add --node.")
    return {"replicas": 0}


def _runtime_config(field: Cursor, rendered: Callable[[Cursor], str]) -> Cursor:
    if isinstance(field.value, dict):
        field.refuse("this must be text that holds YAML. Write `runtimeConfig: |` above its lines.")
    documents = field.embedded(rendered(field))
    if len(documents) != 1:
        field.refuse('this must hold one YAML map. Give it "image", or for podman-kube "manifest".')
    return documents[0]


def _check_control_interface(access: Cursor, context: ReadContext) -> None:
    granted = [rule for rule in access["allowRules"] if rule["operation"].value != "Nothing"]
    if granted and context.verb != "delete":
        context.incomplete(
            access,
            "Berth has no Ankaios control interface, so a program that opens its pipes would fail. If this one does "
            "not, remove the field. If it does, convert the file, which leaves the field out, and port the program to "
            "Berth's API, which `api: {role: viewer}` or `editor` opens to a task.",
        )
    else:
        access.warn("this has no effect, as Berth has no Ankaios control interface.")


def _files(files: Cursor, rendered: Callable[[Cursor], str]) -> dict[str, dict[str, str]]:
    texts: dict[str, str] = {}
    binaries: dict[str, str] = {}
    for file in files:
        path = file["mountPoint"].text()
        if not path.startswith("/") or path in texts or path in binaries:
            file["mountPoint"].refuse(f"{quoted(path)} must be absolute, and no other file's. Write another path.")
        if bool(file["data"]) == bool(file["binaryData"]):
            file.refuse('a file has one content. Write either "data" or "binaryData".')
        if file["data"]:
            texts[path] = rendered(file["data"])
        else:
            binaries[path] = re.sub(r"\s", "", rendered(file["binaryData"]))
    return {"files": texts, "binaryFiles": binaries}


def _labels(tags: Cursor) -> dict[str, str]:
    if isinstance(tags.value, list):
        pairs = [(tag["key"].text(), tag["value"].text(""), tag) for tag in tags]
    else:
        pairs = [(key, tag.text(""), tag) for key, tag in tags.entries().items()]
    labels: dict[str, str] = {}
    for key, value, tag in pairs:
        try:
            check_labels({key: value})
        except Invalid as error:
            tag.warn(f"this tag is left out, since {error.message}")
        else:
            if labels.setdefault(key, value) != value:
                tag.warn("this tag is left out, since an earlier one has its key.")
    return labels

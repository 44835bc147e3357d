"""CPU-Pooler's pool configs, and the annotation that divides a container's CPUs between processes."""

import re
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any

from berth.formats.foreign.context import Converted, manifest
from berth.formats.foreign.cursor import Cursor
from berth.formats.foreign.kubernetes import resources
from berth.formats.foreign.kubernetes.metadata import berth_name, present
from berth.model.errors import FieldPath
from berth.model.quantities import CPU, CPU_POOL, show_amount
from berth.model.spec.cluster_objects import CpuPoolType
from berth.validation.wording import quoted

ANNOTATION = f"{resources.POOL_PREFIX}cpus"

_FILE_NAMES = "poolconfig-*"
_POLICIES = {policy: policy for policy in ("singleThreaded", "multiThreaded")}


def is_pool_config(document: dict[str, Any]) -> bool:
    return "pools" in document and "kind" not in document and "apiVersion" not in document


def configs_in(document: Cursor) -> list[tuple[str, Cursor]]:
    """Each pool config that the document is or holds, with its file's name."""
    if is_pool_config(document.value):
        document.set_subject("Pool config")
        return [("pools" if document.file.startswith("<") else PurePath(document.file).name, document)]
    if document["kind"].value != "ConfigMap":
        return []
    files = {name: text for name, text in document["data"].entries().items() if fnmatchcase(name, _FILE_NAMES)}
    if files:
        document.skip("metadata")
    for text in files.values():
        if not text.text("").strip():
            text.refuse('this pool config is empty. Give it "pools", or remove it.')
    return [(name, config) for name, text in files.items() for config in text.embedded()]


def read_pool_configs(configs: list[tuple[str, Cursor]]) -> list[Converted]:
    """CPU-Pooler takes the first file by name that has any one label of the node.

    Berth wants all of a selector's labels, and settles a tie by name. So each label gets a CpuPools of its own.
    """
    converted = []
    files: Counter[str] = Counter()
    for file, config in sorted(configs, key=lambda each: each[0]):
        stem = PurePath(file).stem.removeprefix("poolconfig-") or "pools"
        files[stem] += 1
        stem += f"-{files[stem]}" if files[stem] > 1 else ""
        config.skip("resourceBaseName")
        entries = config["pools"].entries()
        misplaced = entries.pop("nodeSelector", None)  # As CPU-Pooler's own README shows it.
        selector = (misplaced.text_map() if misplaced else {}) | config["nodeSelector"].text_map()
        pools = {_pool_name(name): _pool(name, pool) for name, pool in entries.items()}
        origins: dict[FieldPath, Cursor] = {("spec", "pools", _pool_name(name)): pool for name, pool in entries.items()}
        for number, labels in enumerate([{key: value} for key, value in selector.items()] or [{}], 1):
            name = berth_name(re.sub(r"[^A-Za-z0-9_-]", "-", f"{stem}--{number}" if number > 1 else stem))
            spec = present({"nodeSelector": labels, "pools": pools})
            converted.append(Converted(manifest("CpuPools", name, spec), config, origins))
    return converted


def _pool_name(name: str) -> str:
    return resources.pool_resource(name).removeprefix(CPU_POOL)


def _pool(name: str, pool: Cursor) -> dict[str, str]:
    pool.skip("pooltype")
    fields = {"type": resources.pool_type(name).value, "cpus": pool["cpus"].text()}
    policy = pool["hyperThreadingPolicy"].choice(_POLICIES, "singleThreaded")
    if resources.pool_type(name) is CpuPoolType.EXCLUSIVE:
        fields["policy"] = policy
    elif policy == "multiThreaded":
        pool["hyperThreadingPolicy"].warn("only an exclusive pool has a policy.")
    return fields


def read_processes(annotation: Cursor, containers: dict[str, Cursor]) -> dict[str, list[dict[str, Any]]]:
    """The processes that take the place of each annotated container's command."""
    found: dict[str, list[dict[str, Any]]] = {}
    if not annotation:
        return found
    for entry in annotation.embedded():
        name = entry["container"].text()
        if name not in containers:
            entry["container"].refuse(f"the Pod has no container {quoted(name)}. Use one of: {', '.join(containers)}.")
        if name in found:
            entry["container"].refuse("an earlier entry is for this container too. Merge the two.")
        found[name] = _processes(entry["processes"], resources.requests_of(containers[name]))
    if not found:
        annotation.refuse('this names no container. Write [{"container": NAME, "processes": [...]}], or remove it.')
    return found


def _processes(listed: Cursor, requests: Counter[str]) -> list[dict[str, Any]]:
    if not listed.items():
        listed.refuse("there is no process. List one, or remove the container's entry.")
    processes = []
    taken: Counter[str] = Counter()
    for process in listed:
        pool, cpus = process["pool"].text(), process["cpus"].integer()
        if not process["process"].text().strip():
            process["process"].refuse("this is empty. Write the program's path.")
        if cpus <= 0:
            process["cpus"].refuse("a process needs some CPU. Write whole cores, or thousandths of a shared pool.")
        if _pool_name(pool) not in resources.pools_in(requests):
            hint = f"Add {quoted(resources.POOL_PREFIX + pool)} to its resources."
            process["pool"].refuse(f"the container does not ask for this pool. {hint}")
        taken[pool] += cpus
        command = [process["process"].text(), *process["args"].texts()]
        share = show_amount(CPU, cpus * resources.pool_unit(pool))
        processes.append({"command": command, "pool": _pool_name(pool), "cpus": share})
    for pool, cpus in taken.items():
        requested = requests[resources.pool_resource(pool)] // resources.pool_unit(pool)
        cause = f"the processes take {cpus} of {quoted(pool)}, and the container asks for {requested}"
        if resources.pool_type(pool) is CpuPoolType.SHARED and cpus != requested:
            listed.refuse(f"{cause}. Make the two equal.")
        if cpus > requested:
            listed.refuse(f"{cause}. Count whole cores: in a multiThreaded pool each comes with all its threads.")
    return processes

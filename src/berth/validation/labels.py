"""Labels, taints and resources: the names by which work and nodes are matched, and the amounts that go with them."""

import re

from berth.model.errors import FieldPath, Invalid
from berth.model.quantities import CPU, CPU_POOL, MEMORY, TASKS, amount
from berth.validation.wording import excerpt, quoted, within

MAX_ANNOTATION_BYTES = 256 * 1024

_KEY = re.compile(r"[A-Za-z0-9][A-Za-z0-9._/-]{0,252}")
_VALUE = re.compile(r"[^,=]{0,253}")  # A selector is split at these two.

# Any other name is a countable resource, so a slip here would wait for ever for a node that has some.
_MEANT_RESOURCE = {"cpus": CPU, "cores": CPU, "mem": MEMORY, "ram": MEMORY} | {n: n for n in (CPU, MEMORY, TASKS)}


def check_key(key: str, what: str, path: FieldPath) -> None:
    if not _KEY.fullmatch(key):
        hint = 'Use 1 to 253 letters, digits, ".", "/", "-" or "_", starting with a letter or a digit.'
        raise Invalid(f"{quoted(key)} is not the name of a {what}. {hint}", path=path)


def _check_pair(key: str, value: str, what: str, path: FieldPath) -> None:
    check_key(key, what, path)
    if not (_VALUE.fullmatch(value) and value.isprintable()):
        hint = 'Use at most 253 printable characters, without "," or "=".'
        raise Invalid(f"{quoted(value)} is not a {what}'s value. {hint}", path=path)


def check_labels(labels: dict[str, str]) -> dict[str, str]:
    for key, value in labels.items():
        _check_pair(key, value, "label", (key,))
    return labels


def check_annotations(annotations: dict[str, str]) -> dict[str, str]:
    for key in annotations:
        check_key(key, "label or an annotation", (key,))
    if sum(len(key) + len(value.encode()) for key, value in annotations.items()) > MAX_ANNOTATION_BYTES:
        raise Invalid(f"they hold more than {MAX_ANNOTATION_BYTES >> 10} KiB. Keep large values in a Config.")
    return annotations


def check_tolerations(tolerations: tuple[str, ...]) -> tuple[str, ...]:
    for index, toleration in enumerate(tolerations):
        key, _, value = toleration.partition("=")
        _check_pair(key, value, "taint", (index,))
    return tuple(sorted(set(tolerations)))


def check_resources(resources: dict[str, str]) -> dict[str, str]:
    for name in resources:
        if name.lower() == TASKS:
            raise Invalid(f'"{TASKS}" is counted by Berth, one for each task. Remove it.', path=(name,))
        if names_a_pool(name):
            hint = f"Write `cpuPools: {{{excerpt(name[len(CPU_POOL) :])}: QUANTITY}}` in the task."
            raise Invalid(f'a CPU pool is not asked for in "resources". {hint}', path=(name,))
    return check_capacity(resources)


def check_capacity(resources: dict[str, str]) -> dict[str, str]:
    for name, text in resources.items():
        check_resource_name(name, (name,))
        check_offered(name)
        checked_amount(name, text, (name,))
    return resources


def names_a_pool(resource: str) -> bool:
    return resource.lower().startswith(CPU_POOL)


def check_offered(resource: str) -> None:
    if names_a_pool(resource):
        cause = f"a node's {quoted(resource)} comes from the CpuPools that it follows"
        raise Invalid(f"{cause}. Remove it, and list the pool's CPUs there.", path=(resource,))


def check_resource_name(name: str, path: FieldPath) -> None:
    check_key(name, "resource", path)
    if (meant := _MEANT_RESOURCE.get(name.lower(), name)) != name:
        raise Invalid(f'"{name}" is not a resource. Did you mean "{meant}"?', path=path)


def checked_amount(resource: str, text: str, path: FieldPath) -> int:
    check_not_negative(text, path)
    with within(path):
        return amount(resource, excerpt(text))


def check_not_negative(text: str, path: FieldPath) -> None:
    if re.match(r"-[0-9.]", text):
        raise Invalid(f"{quoted(text)} is negative. Write zero or more.", path=path)

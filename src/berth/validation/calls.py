"""What a task lists that it calls, and how a callee names its ports and its callers."""

import re

from berth.model.errors import FieldPath, Invalid
from berth.validation.wording import quoted

MAX_CALLS = MAX_NAMESPACES = 256
MAX_PORTS = 100

_CALLEE = re.compile(r"[A-Za-z0-9_-]{1,63}(\.[A-Za-z0-9_-]{1,63})?")
_PORT_NAME = re.compile(r"(?![0-9]+$)[A-Za-z0-9_-]{1,63}")


def check_calls(calls: tuple[str, ...]) -> tuple[str, ...]:
    if len(calls) > MAX_CALLS:
        raise Invalid(f"there are {len(calls)} names. List {MAX_CALLS} at most.")
    for index, name in enumerate(calls):
        if not _CALLEE.fullmatch(name):
            hint = "Write NAME, or NAME.NAMESPACE, with no port. A host outside belongs in `outbound`."
            raise Invalid(f"{quoted(name)} is not a workload's name. {hint}", path=(index,))
    return tuple(sorted({name.lower() for name in calls}))


def check_namespaces(namespaces: tuple[str, ...]) -> tuple[str, ...]:
    if len(namespaces) > MAX_NAMESPACES:
        raise Invalid(f"there are {len(namespaces)} namespaces. List {MAX_NAMESPACES} at most.")
    return tuple(sorted({name.lower() for name in namespaces}))


def check_port_name(name: str, path: FieldPath) -> None:
    if not _PORT_NAME.fullmatch(name):
        hint = 'Use 1 to 63 letters, digits, "-" or "_", and not only digits.'
        raise Invalid(f"{quoted(name)} is not a port's name. {hint}", path=path)


def check_port_or_name(port: str, path: FieldPath) -> None:
    if not (port.isascii() and port.isdecimal()):
        check_port_name(port, path)
    elif len(port) > 5 or not 0 < int(port) < 2**16:
        raise Invalid(f"{quoted(port)} is not a port. Write 1 to 65535, or a name.", path=path)


def check_port_names(ports: dict[str, int]) -> dict[str, int]:
    if len(ports) > MAX_PORTS:
        raise Invalid(f"there are {len(ports)} ports. Name {MAX_PORTS} at most.")
    for name in ports:
        check_port_name(name, (name,))
    return ports

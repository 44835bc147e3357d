"""What a manifest must obey beyond its types. A rule returns the value in its normal form, or refuses it.

`TITLE_RULES` holds a rule for each `Meta(title=...)`. `Rules` span the fields of one struct, and each kind adds its
own to `SHARED_RULES`. The path in a refusal is relative to the value that the rule was given.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from berth.model.errors import FieldPath, Invalid
from berth.model.names import check_name, variable_prefix
from berth.model.quantities import NEVER, seconds
from berth.model.spec.manifests import Manifest, Metadata
from berth.model.spec.tasks import Bounds, Outbound, Probe, Reference
from berth.model.spec.workloads import Condition, Recovery
from berth.validation.calls import check_calls, check_namespaces, check_port_names
from berth.validation.cpus import check_cpu_list, check_requests
from berth.validation.labels import check_annotations, check_capacity, check_labels, check_resources, check_tolerations
from berth.validation.outbound import check_outbound, check_private_networks, spell_out_outbound
from berth.validation.sandboxes import check_bounds
from berth.validation.tasks import check_above_zero, check_probe
from berth.validation.wording import excerpt, quoted


class Raw(NamedTuple):
    """Names a rule that takes the plain data from which a struct is about to be read."""

    struct: type


Rules = dict[type | Raw, Callable[[Any], Any]]

DATA_KEY = re.compile(r"[A-Za-z0-9._-]{1,253}")
DATA_KEY_RULE = 'Use 1 to 253 letters, digits, ".", "-" or "_".'


def _name(text: str) -> str:
    check_name(excerpt(text))
    return text


def _duration(text: str) -> str:
    seconds(excerpt(text))
    return text


def _duration_or_never(text: str) -> str:
    if text.lower() == NEVER:
        return NEVER
    try:
        return _duration(text)
    except Invalid as error:
        raise Invalid(f'{error.message} "{NEVER}" turns it off.') from None


def _check_data_key(key: str, path: FieldPath) -> None:
    if not DATA_KEY.fullmatch(key):
        raise Invalid(f"{quoted(key)} is not a key. {DATA_KEY_RULE}", path=path)


def _data(data: dict[str, str]) -> dict[str, str]:
    for key in data:
        _check_data_key(key, (key,))
    return data


def _dependencies(dependencies: dict[str, Condition]) -> dict[str, Condition]:
    by_prefix: dict[str, str] = {}
    for name in dependencies:
        try:
            prefix = variable_prefix(_name(name))
        except Invalid as error:
            raise Invalid(f"{error.message} A dependency is in the same namespace.", path=(name,)) from None
        if (other := by_prefix.setdefault(prefix, name)) != name:
            raise Invalid(f'"{other}" and "{name}" would both set {prefix}_ADDR. Rename one.', path=(name,))
    return dependencies


def _metadata(metadata: Metadata) -> Metadata:
    return replace(metadata, namespace=metadata.namespace.lower())


def _recovery(recovery: Recovery) -> Recovery:
    check_above_zero({"acceptTimeout": recovery.accept_timeout, "startTimeout": recovery.start_timeout})
    return recovery


def _reference(reference: Reference) -> Reference:
    if (reference.config is None) == (reference.secret is None):
        raise Invalid("a value comes from one place. Write {config: NAME, key: KEY} or {secret: NAME, key: KEY}.")
    _check_data_key(reference.key, ("key",))
    return reference


def check_dependencies(workload: Manifest) -> Manifest:
    for name in workload.depends_on:
        if name.lower() == workload.key.name:
            raise Invalid("a workload cannot wait for itself. Remove this.", path=("spec", "dependsOn", name))
    return workload


TITLE_RULES: dict[str, Callable[[Any], Any]] = {
    "name": _name,
    "duration": _duration,
    "duration or never": _duration_or_never,
    "labels": check_labels,
    "annotations": check_annotations,
    "resources": check_resources,
    "capacity": check_capacity,
    "tolerations": check_tolerations,
    "data": _data,
    "dependencies": _dependencies,
    "calls": check_calls,
    "namespaces": check_namespaces,
    "port names": check_port_names,
    "private networks": check_private_networks,
    "CPU list": check_cpu_list,
    "CPU pool requests": check_requests,
}

SHARED_RULES: Rules = {
    Metadata: _metadata,
    Probe: check_probe,
    Reference: _reference,
    Recovery: _recovery,
    Raw(Outbound): spell_out_outbound,
    Outbound: check_outbound,
    Bounds: check_bounds,
}

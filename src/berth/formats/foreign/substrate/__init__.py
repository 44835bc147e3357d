"""Agent Substrate's objects: its Kubernetes resources, and the templates of its later API, which have no `kind`.

The Namespaces, Secrets and roles beside them are the Kubernetes reader's.
"""

from typing import Any

from berth.formats.foreign.context import Converted, ReadContext
from berth.formats.foreign.cursor import Cursor
from berth.formats.foreign.substrate.fields import check_class
from berth.formats.foreign.substrate.pools import read_pools
from berth.formats.foreign.substrate.templates import read_template
from berth.formats.foreign.substrate.variables import is_unset
from berth.validation.wording import quoted

_VERSION = "ate.dev/v1alpha1"
_KINDS = ("SandboxConfig", "WorkerPool", "ActorTemplate")


def owns(document: dict[str, Any]) -> bool:
    if "kind" not in document and "apiVersion" not in document:
        return "metadata" in document and "containers" in document
    return str(document.get("apiVersion")).startswith("ate.dev/")


def read(documents: list[Cursor], context: ReadContext) -> list[Converted]:
    by_kind: dict[str, list[Cursor]] = {kind: [] for kind in _KINDS}
    for document in documents:
        by_kind[_kind(document)].append(document)
    for config in by_kind["SandboxConfig"]:
        check_class(config["spec"]["sandboxClass"], context)
        config.warn("this has no effect: Berth runs the gVisor that `berth setup` installs.")
    _check_data_beside({document.file for document in documents}, context)
    pools = read_pools(by_kind["WorkerPool"], context)
    templates = [read_template(each, pools, context) for each in by_kind["ActorTemplate"]]
    return [pool.converted for pool in pools] + templates


def _kind(document: Cursor) -> str:
    if not document["apiVersion"]:
        return "ActorTemplate"
    if (version := document["apiVersion"].text()) != _VERSION:
        document["apiVersion"].refuse(f"Berth does not read {quoted(version)}. Write `apiVersion: {_VERSION}`.")
    if (kind := document["kind"].text()) not in _KINDS:
        cause = f"of Substrate's kinds Berth reads {', '.join(_KINDS)}, and nothing would act on {quoted(kind)}"
        document["kind"].refuse(f"{cause}. Take it out of the file.")
    return kind


def _check_data_beside(files: set[str], context: ReadContext) -> None:
    """Or a Secret would be stored with a placeholder for its value."""
    for document in context.bundle:
        match document.value:
            case {"apiVersion": "v1", "kind": "Secret" | "ConfigMap"} if document.file in files:
                for section in ("data", "stringData"):
                    for value in document[section].entries().values():
                        is_unset(value, context)

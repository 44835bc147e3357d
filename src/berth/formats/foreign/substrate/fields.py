"""What the two spellings of Substrate's objects, as Kubernetes resources and as protobuf JSON, have in common."""

import re

from berth.formats.foreign.context import Context
from berth.formats.foreign.kubernetes.metadata import berth_name
from berth.formats.foreign.substrate.variables import is_unset, needed
from berth.formats.foreign.view import View
from berth.validation.wording import quoted

_BOOKKEEPING = ("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields", "version")


def at(view: View, *names: str) -> View:
    """The field by the first of these names that is there. Protobuf's JSON also takes each in snake case."""
    spellings = (each for name in names for each in (name, re.sub("[A-Z]", r"_\g<0>", name).lower()))
    return next((view[each] for each in spellings if view[each]), view[names[0]])


def identity(document: View, context: Context) -> tuple[str, dict[str, str]]:
    """Its name and labels."""
    metadata = document["metadata"]
    metadata.skip(*_BOOKKEEPING, "createTime", "updateTime")
    document.skip("apiVersion", "kind", "status")
    if (name := berth_name(needed(metadata["name"], context))) != metadata["name"].value:
        metadata["name"].warn(f"in Berth it is {quoted(name)}, since a name has no dots, and 63 characters at most.")
    return name, needed_map(metadata["labels"], context)


def needed_map(view: View, context: Context) -> dict[str, str]:
    return {key: needed(each, context, "") for key, each in view.entries().items()}


def check_class(view: View, context: Context) -> None:
    if is_unset(view, context):
        return
    if (written := view.text("")).lower().removeprefix("sandbox_class_") not in ("", "gvisor", "unspecified"):
        cause = (
            f"Berth has no microVM or other sandbox class than gVisor, so {quoted(written)} would lose its isolation"
        )
        view.refuse(f"{cause}. If gVisor is enough, write gvisor here, or remove the document.")

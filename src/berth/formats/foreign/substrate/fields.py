"""What the two spellings of Substrate's objects, as Kubernetes resources and as protobuf JSON, have in common."""

import re

from berth.formats.foreign.context import ReadContext
from berth.formats.foreign.cursor import Cursor
from berth.formats.foreign.kubernetes.metadata import berth_name
from berth.formats.foreign.substrate.variables import is_unset, needed
from berth.validation.wording import quoted

_BOOKKEEPING = ("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields", "version")


def at(cursor: Cursor, *names: str) -> Cursor:
    """The field by the first of these names that is there. Protobuf's JSON also takes each in snake case."""
    return cursor.first(*(each for name in names for each in (name, re.sub("[A-Z]", r"_\g<0>", name).lower())))


def identity(document: Cursor, context: ReadContext) -> tuple[str, dict[str, str]]:
    """Its name and labels."""
    metadata = document["metadata"]
    metadata.skip(*_BOOKKEEPING, "createTime", "updateTime")
    document.skip("apiVersion", "kind", "status")
    if (name := berth_name(needed(metadata["name"], context))) != metadata["name"].value:
        metadata["name"].warn(f"in Berth it is {quoted(name)}, since a name has no dots, and 63 characters at most.")
    return name, needed_map(metadata["labels"], context)


def needed_map(cursor: Cursor, context: ReadContext) -> dict[str, str]:
    return {key: needed(each, context, "") for key, each in cursor.entries().items()}


def check_class(cursor: Cursor, context: ReadContext) -> None:
    written = "" if is_unset(cursor, context) else cursor.text("")
    if written.lower().removeprefix("sandbox_class_") not in ("", "gvisor", "unspecified"):
        cursor.refuse(
            f"Berth has no microVM or other sandbox class than gVisor, so {quoted(written)} would lose its isolation. "
            "If gVisor is enough, write gvisor here, or remove the document."
        )

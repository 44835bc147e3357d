"""What an apply would change, field by field."""

from collections.abc import Iterator
from typing import Any

import msgspec

from berth.model.api.status import Difference
from berth.model.spec.manifests import Manifest

HIDDEN = "(secret)"


def differences(old: Manifest, new: Manifest) -> list[Difference]:
    found = list(_compare("", msgspec.to_builtins(old), msgspec.to_builtins(new)))
    for difference in found:
        if new.confidential and difference.path.startswith("spec."):
            difference.old, difference.new = difference.old and HIDDEN, difference.new and HIDDEN
    return found


def _compare(path: str, old: Any, new: Any) -> Iterator[Difference]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _compare(f"{path}.{key}" if path else key, old.get(key), new.get(key))
    elif old != new:
        yield Difference(path=path, old=old, new=new)

"""Built images: how a task names one, and what a node is told of it.

An image is a **base**, which is the host's files or an OCI image, under one **layer** with all that builds have
changed. Each build step that writes files makes a **version**, which never changes. An Image names one of them.
"""

import re
from typing import NamedTuple, Self

from msgspec import Struct

BUILT = "built:"

_REFERENCE = re.compile(rf"{BUILT}([A-Za-z0-9_-]{{1,63}})(?:@([A-Za-z0-9]{{1,64}}))?")


class ImageReference(NamedTuple):
    """`built:NAME` follows the name, and `built:NAME@VERSION` stays with one version."""

    name: str
    version: str = ""

    @classmethod
    def parse(cls, image: str | None) -> Self | None:
        return cls(match[1].lower(), match[2] or "") if (match := _REFERENCE.fullmatch(image or "")) else None

    def __str__(self) -> str:
        return f"{BUILT}{self.name}@{self.version}" if self.version else f"{BUILT}{self.name}"


def is_built(image: str | None) -> bool:
    return image is not None and image.startswith(BUILT)


class ImageSettings(Struct, frozen=True, kw_only=True, omit_defaults=True, rename="camel"):
    env: dict[str, str] = {}
    """Added to the base's."""
    working_folder: str | None = None
    user: str | None = None
    """Unless they are set, these two are the base's."""
    entrypoint: tuple[str, ...] = ()
    command: tuple[str, ...] = ()


class BuiltImage(Struct, frozen=True, kw_only=True, omit_defaults=True):
    version: str
    base: str
    digest: str = ""
    """Of the base, if that is an OCI image."""
    layer: str = ""
    """The id of the snapshot that holds it. Empty if no file has been changed."""
    settings: ImageSettings = ImageSettings()

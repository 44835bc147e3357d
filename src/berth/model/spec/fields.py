"""What all parts of a manifest are made of: their base class, and the sorts of value that they share."""

from typing import Annotated

from msgspec import Meta, Struct

# The titles tell the manifest reader which rule a text must follow, and name the type in the OpenAPI document.
Name = Annotated[str, Meta(title="name")]
Duration = Annotated[str, Meta(title="duration")]
DurationOrNever = Annotated[str, Meta(title="duration or never")]
Labels = Annotated[dict[str, str], Meta(title="labels")]
Annotations = Annotated[dict[str, str], Meta(title="annotations")]
Resources = Annotated[dict[str, str], Meta(title="resources")]
Port = Annotated[int, Meta(ge=1, le=65535)]
Priority = Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)]
Members = Annotated[int, Meta(ge=1, le=10_000)]
Tolerations = Annotated[tuple[str, ...], Meta(title="tolerations")]
"""Each is `key`, for a taint with any value, or `key=value`."""
Namespaces = Annotated[tuple[Name, ...], Meta(title="namespaces")]
Data = Annotated[dict[str, str], Meta(title="data")]


class Spec(Struct, frozen=True, kw_only=True, rename="camel"):
    """A part of a manifest."""

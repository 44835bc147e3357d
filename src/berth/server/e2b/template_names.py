"""A template's name and tags, and the ActorTemplate that each pair stands for."""

import hashlib
import re
from typing import NamedTuple, Self

from berth.model.errors import Invalid
from berth.model.names import Key, Kind, check_name

DEFAULT_TAG = "default"
MAX_TAGS = 16
"""In one request."""

LABEL = "e2b/template"
"""On all that were built under a name, which is its value."""
TAG, BUILD = "e2b/tag", "e2b/build"
"""Annotations."""

_TAG = re.compile(r"[A-Za-z0-9_.-]{1,128}")


class Tagged(NamedTuple):
    name: str
    tag: str = DEFAULT_TAG

    @classmethod
    def parse(cls, text: str) -> Self:
        name, colon, tag = text.partition(":")
        return cls(check_name(name).lower(), check_tag(tag) if colon else DEFAULT_TAG)

    @property
    def template(self) -> str:
        """A tag may have dots, and be longer than a name."""
        if self.tag == DEFAULT_TAG:
            return self.name
        digest = hashlib.sha256(f"{self.name}:{self.tag}".encode(errors="replace")).hexdigest()[:8]
        return f"{self.name[:36]}-{self.tag.replace('.', '-')[:16]}-{digest}"

    def key(self, namespace: str) -> Key:
        return Key.of(Kind.ACTOR_TEMPLATE, self.template, namespace)


def check_tag(text: str) -> str:
    if not _TAG.fullmatch(text):
        raise Invalid(f'"{text[:80]}" is not a tag. Use 1 to 128 letters, digits, ".", "-" or "_".')
    return text.lower()


def check_tags(texts: list[str]) -> list[str]:
    if len(texts) > MAX_TAGS:
        raise Invalid(f"A request can name {MAX_TAGS} tags.")
    return list(dict.fromkeys(map(check_tag, texts)))


def secret_for(name: str) -> str:
    """The one that has the login for a template's registry."""
    return Tagged(name, "e2b.registry.login").template

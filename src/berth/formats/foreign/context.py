"""What a reader is given besides its documents, and what it gives back."""

import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from berth.formats.foreign.cursor import Cursor
from berth.model.errors import FieldPath, Invalid
from berth.model.names import API_VERSION
from berth.validation.wording import quoted

Verb = Literal["apply", "convert", "delete", "plan"]

COMMAND_MARK = "REPLACE-WITH-YOUR-COMMAND"
"""What `convert` writes where a program is still to be named."""

_TARGETED_COMMAND = re.compile(r"(?:([\w-]+(?:/[\w-]+)?)=)?(.*)", re.DOTALL)
_VARIABLE_REFERENCE = re.compile(r"\$\([A-Za-z_][A-Za-z0-9_.-]*\)")


@dataclass
class ReadContext:
    """One command's options, and all its documents."""

    verb: Verb = "convert"
    namespace: str | None = None
    """`-n`, or the token's. A reader leaves it out of a document that names none, and it is filled in later."""
    node: str | None = None
    images: Mapping[str, str] = field(default_factory=dict)
    commands: tuple[str, ...] = ()
    """Each `--command`, as it was typed."""
    environment: Mapping[str, str] = field(default_factory=dict)
    bundle: list[Cursor] = field(default_factory=list)
    """Every document of the command, Berth's own among them. It is empty while files are being prepared."""
    warnings: list[str] = field(default_factory=list)
    """Whole lines. A reader adds only those that are about no one field."""
    used_images: set[str] = field(default_factory=set)
    """The keys of `images` that have been used."""
    used_commands: set[str] = field(default_factory=set)

    def incomplete(self, cursor: Cursor, message: str) -> None:
        """`apply` refuses the field in these words. The other commands warn, and the reader leaves it as it is."""
        if self.verb == "apply":
            cursor.refuse(message)
        cursor.mark_incomplete(message)

    def command(self, stream: str, stage: str) -> list[str] | None:
        """The `--command` that names this stage most closely: `STREAM/N=`, `N=`, `STREAM=`, or nothing."""
        given = {(match[1] or "").lower(): match for each in self.commands if (match := _TARGETED_COMMAND.match(each))}
        number = stage.removeprefix("stage-")
        targets = (f"{stream}/{number}", f"{stream}/{stage}", number, stage, stream, "")
        if not (found := [given[target.lower()] for target in targets if target.lower() in given]):
            return None
        self.used_commands.update(match[0] for match in found)
        try:
            words = shlex.split(found[0][2])
        except ValueError as error:
            raise Invalid(f"--command {quoted(found[0][0])}: {error}. Check its quotes.") from None
        if not words:
            raise Invalid('--command is empty. Write one such as --command "python3 /srv/job.py".')
        return words

    def override_image(self, image: str) -> str:
        """The image after `--image`, whose OLD may leave out the tag or the digest."""
        undigested = image.partition("@")[0]
        head, colon, tag = undigested.rpartition(":")
        for old in (image, undigested, head if colon and "/" not in tag else image):
            if old in self.images:
                self.used_images.add(old)
                return self.images[old]
        return image

    def image(self, cursor: Cursor, written: str | None = None) -> str:
        """The image to run for this field, or for `written` if that was found inside it."""
        image = self.override_image(cursor.text() if written is None else written)
        if image.startswith("ko://"):
            hint = f"Build it, and add `--image {image}=IMAGE`."
            self.incomplete(cursor, f"{quoted(image)} is Go source for ko to build, not an image. {hint}")
        return image


@dataclass
class Converted:
    """A plain Berth document, and where it came from."""

    document: dict[str, Any]
    origin: Cursor
    fields: dict[FieldPath, Cursor] = field(default_factory=dict)
    """Closer origins, by paths in `document`. A later refusal points at the longest one that leads to its field."""

    def place(self, path: FieldPath) -> str:
        for length in range(len(path), 0, -1):
            if (cursor := self.fields.get(path[:length])) is not None:
                return cursor.place
        return self.origin.place


def manifest(
    kind: str, name: str, spec: dict[str, Any], *, namespace: str | None = None, labels: dict[str, str] | None = None
) -> dict[str, Any]:
    """A Berth document. In `spec`, a field that is None counts as left out."""
    metadata = {"name": name, "namespace": namespace, "labels": labels}
    metadata = {key: value for key, value in metadata.items() if value or key == "name"}
    return {"apiVersion": API_VERSION, "kind": kind, "metadata": metadata, "spec": spec}


def literal(words: Iterable[str]) -> list[str]:
    """Escape `$(VAR)` in a command line from a system that, unlike Berth, does not expand it."""
    return [_VARIABLE_REFERENCE.sub(r"$\g<0>", word) for word in words]

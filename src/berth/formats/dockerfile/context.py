"""Which of a folder's files a build is sent: those that its Dockerfile may copy, and .dockerignore does not exclude."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from berth.formats.dockerfile.recipe import decode
from berth.formats.dockerfile.syntax import BadLine
from berth.model.errors import Invalid

IGNORE_FILE = ".dockerignore"

Names = tuple[str, ...]


class Ignored:
    """The last pattern that matches a path, or a folder above it, decides."""

    def __init__(self, text: str) -> None:
        lines = (line.strip() for line in re.split(r"\r\n?|\n", text) if not line.startswith("#"))
        rules = ((_names(line.removeprefix("!").strip()), line.startswith("!")) for line in lines if line)
        self._rules = [(pattern, is_exception) for pattern, is_exception in rules if pattern]

    @classmethod
    def read(cls, folder: Path, dockerfile: Path) -> "Ignored":
        for path in (dockerfile.with_name(dockerfile.name + IGNORE_FILE), folder / IGNORE_FILE):
            if path.is_file():
                try:
                    return cls(decode(path.read_bytes()))
                except BadLine as error:
                    raise Invalid(f"{path}:{error.line}: {error.message}") from None
        return cls("")

    def has(self, path: Names) -> bool:
        return next((not is_exception for it, is_exception in reversed(self._rules) if _covers(it, path)), False)

    def has_all_in(self, folder: Names) -> bool:
        return self.has(folder) and not any(is_exception and _leads_to(folder, it) for it, is_exception in self._rules)


def files_for(folder: Path, sources: Sequence[str], ignored: Ignored) -> Iterator[tuple[str, Path]]:
    """Each name, and where it is. A link that a source names stands for its target, if that is in the folder too."""
    patterns, top = [_names(each) for each in sources], folder.resolve()

    def walk(place: Path, above: Names, followed: frozenset[Path]) -> Iterator[tuple[str, Path]]:
        for path in sorted(place.iterdir()):
            names, is_named = (*above, path.name), any(_leads_to((*above, path.name), it) for it in patterns)
            if is_named and path.is_symlink() and path.exists() and (real := path.resolve()).is_relative_to(top):
                path = path if real in followed or ignored.has(real.relative_to(top).parts) else real
            is_wanted, is_folder = any(_covers(it, names) for it in patterns), path.is_dir() and not path.is_symlink()
            if is_wanted and not ignored.has(names):
                yield "/".join(names), path
            if is_folder and (is_wanted or is_named) and not ignored.has_all_in(names):
                yield from walk(path, names, followed | {path})

    return walk(top, (), frozenset([top]))


def _names(path: str) -> Names:
    return tuple(filter(None, posixpath.normpath(f"/{path}").split("/")))


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, re.sub(r"\\(.)", r"[\1]", pattern.replace("[^", "[!")))


def _covers(pattern: Names, path: Names) -> bool:
    """Whether it matches the path, or a folder above that."""
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_covers(pattern[1:], path[skipped:]) for skipped in range(len(path)))
    return bool(path) and _matches(path[0], pattern[0]) and _covers(pattern[1:], path[1:])


def _leads_to(path: Names, pattern: Names) -> bool:
    """Whether the pattern may match this path, or something below it."""
    for depth, name in enumerate(path):
        if depth == len(pattern) or not _matches(name, pattern[depth]):
            return False
        if pattern[depth] == "**":
            return True
    return True

"""A built image: its base under its layer, as an overlay shows them.

A sandbox has chosen every name and link in the layer. So a path is looked up one name at a time, and no link is
followed on the host.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path, PurePosixPath

from msgspec.structs import replace

from berth.agent.host import HostError
from berth.agent.linux.disk import names_in
from berth.agent.runtimes.gvisor.images.store import Image
from berth.agent.volumes.disk import copy_into
from berth.system import files

MAX_NAMES = 200_000
"""In a folder that a build changes. They must fit in one message to the server."""


def with_layer(base: Image, layer: Path) -> Image:
    """Without the parts of the base that the layer hides."""

    def shows(path: str, *, is_folder: bool = False) -> bool:
        found, hides = _look_up(layer, PurePosixPath(path))
        return not hides and (found is None or is_folder)

    return replace(
        base,
        layer=str(layer),
        host_paths={path: it for path, it in base.host_paths.items() if shows(path, is_folder=Path(it).is_dir())},
        links={path: target for path, target in base.links.items() if shows(path)},
        files={path: text for path, text in base.files.items() if shows(path)},
    )


def in_layer(image: Image, inside: PurePosixPath) -> Path | None:
    return _look_up(Path(image.layer), inside)[0] if image.layer else None


def is_hidden(image: Image, inside: PurePosixPath) -> bool:
    """Whether the layer hides what the base has at this path."""
    return bool(image.layer) and _look_up(Path(image.layer), inside)[1]


def in_base(image: Image, inside: PurePosixPath) -> Path | None:
    """It need not exist. With no layer, the caller must have followed the links in the path."""
    for target, source in reversed(image.host_paths.items()):
        if inside.is_relative_to(target):
            below = inside.relative_to(target)
            if image.layer and (is_hidden(image, inside) or not _are_folders(Path(source), below.parent)):
                return None
            return Path(source, below)
    return None


def names_in_base(base: Image, folder: PurePosixPath) -> list[bytes]:
    names = set[str]()
    for path in map(PurePosixPath, (*base.host_paths, *base.links, *base.files)):
        if folder in path.parents:
            names.add(path.parts[len(folder.parts)])
    for target, source in reversed(base.host_paths.items()):
        if folder.is_relative_to(target):
            if Path(source).is_dir() and _are_folders(Path(source), below := folder.relative_to(target)):
                names |= names_in(Path(source, below))
            break
    if len(names) > MAX_NAMES:
        raise HostError(f"a folder of the image's base has more than {MAX_NAMES:,} names")
    return sorted(map(os.fsencode, names))


def copy_over(layer: Path, target: Path) -> None:
    """Make a folder what an overlay would show with this layer above it. Nothing is written through a link."""
    whiteouts = []
    for folder, folders, others in os.walk(layer):
        for source in (Path(folder, name) for name in (*folders, *others)):
            covered, status = target / source.relative_to(layer), source.lstat()
            if _is_folder(covered) and not stat.S_ISDIR(status.st_mode):
                files.remove_tree(covered)
            elif not _is_folder(covered):
                covered.unlink(missing_ok=True)
            if _is_whiteout(status):
                whiteouts.append(covered)
    copy_into(layer, target)
    for path in whiteouts:
        path.unlink()


def _look_up(layer: Path, inside: PurePosixPath) -> tuple[Path | None, bool]:
    """What the layer has at a path, and whether it hides the base's."""
    path = layer
    for depth, name in enumerate(inside.parts[1:], start=2):
        try:
            status = (path := path / name).lstat()
        except FileNotFoundError:
            return None, False
        if not stat.S_ISDIR(status.st_mode):
            return None if depth < len(inside.parts) or _is_whiteout(status) else path, True
    return path, False


def _are_folders(top: Path, path: PurePosixPath) -> bool:
    return all(_is_folder(top / each) for each in reversed((path, *path.parents)) if each.parts)


def _is_folder(path: Path) -> bool:
    with suppress(OSError):
        return stat.S_ISDIR(path.lstat().st_mode)
    return False


def _is_whiteout(status: os.stat_result) -> bool:
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == 0

"""A sandbox's root as the host sees it: the few files that are the task's own, over those of its image."""

import errno
import os
import stat
from contextlib import suppress
from pathlib import Path, PurePosixPath

from berth.agent.runtimes.common import tasks
from berth.agent.runtimes.gvisor.images import layered
from berth.agent.runtimes.gvisor.images.host_files import Substitutes
from berth.agent.runtimes.gvisor.images.store import Image

_ROOT = PurePosixPath("/")
_MAX_LINK_HOPS = 40
# A task's files are written anew for each restore, and must not seem to it to have been edited.
_FILE_TIME_S = 1_000_000_000


def is_placed(root_folder: Path, path: str, status: os.stat_result) -> bool:
    """Whether a file that a sandbox has open at this path is one that Berth wrote for it, and not its image's."""
    return status.st_mtime == _FILE_TIME_S and os.path.lexists(f"{root_folder}{path}")


class Root:
    """The task's layer over its image. Paths are resolved as they are inside, so no link can lead a write out."""

    def __init__(self, folder: Path, image: Image) -> None:
        self._folder = folder
        self._image = image

    def create(self) -> None:
        self._folder.mkdir()
        self._folder.chmod(0o755)
        for target, source in self._image.host_paths.items():
            if Path(source).is_dir():
                self.add_folder(PurePosixPath(target))
            else:
                self.add_file(PurePosixPath(target), "")
        for name, target in self._image.links.items():
            link = PurePosixPath(name)
            (self.add_folder(link.parent) / link.name).symlink_to(target)

    def add_file(self, path: PurePosixPath, text: str | bytes) -> None:
        file = self.add_folder(path.parent) / path.name
        file.unlink(missing_ok=True)
        tasks.write_task_file(file, text)
        os.chown(file, self._image.uid, self._image.gid)
        os.utime(file, (_FILE_TIME_S, _FILE_TIME_S))

    def add_link(self, path: PurePosixPath, target: PurePosixPath) -> None:
        link = self.add_folder(path.parent) / path.name
        link.unlink(missing_ok=True)
        link.symlink_to(target)
        os.utime(link, (_FILE_TIME_S, _FILE_TIME_S), follow_symlinks=False)

    def add_folder(self, path: PurePosixPath, mode: int = 0o755) -> Path:
        inside = _ROOT
        for part in self.resolve(path).parts[1:]:
            inside /= part
            if not self._own(inside).is_dir():
                self._make_folder(inside, mode)
        return self._own(inside)

    def make_room_for(self, substitutes: Substitutes) -> None:
        """Put back these folders, whatever the image now has at their paths, and give each file a mount point."""
        for folder in substitutes.folders:
            (own := self.add_folder(folder.parent) / folder.name).mkdir(exist_ok=True)
            own.chmod(0o755)
        for path, _ in substitutes.files:
            self.add_file(path, "")

    def file(self, path: PurePosixPath) -> Path | None:
        """Where on the host the file is that a new sandbox sees at this path."""
        with suppress(OSError):
            inside = self.resolve(path)
            return next((each for each in (self._own(inside), self._original(inside)) if each and each.is_file()), None)
        return None

    def program(self, name: str, search_path: str, working_folder: PurePosixPath) -> PurePosixPath | None:
        return next(filter(self.is_program, self.candidates(name, search_path, working_folder)), None)

    @staticmethod
    def candidates(name: str, search_path: str, working_folder: PurePosixPath) -> list[PurePosixPath]:
        return [working_folder / folder / name for folder in ([""] if "/" in name else search_path.split(":"))]

    def is_program(self, path: PurePosixPath) -> bool:
        return bool((file := self.file(path)) and file.stat().st_mode & 0o111)

    def layers(self, path: PurePosixPath) -> list[Path]:
        """The host's folders that make up this one, the lowest first. The host's own files are not among them."""
        inside = self.resolve(path)
        base = layered.in_base(self._image, inside) if self._image.digest else None
        layers = (base, layered.in_layer(self._image, inside), self._own(inside))
        return [layer for layer in layers if layer and layer.is_dir() and not layer.is_symlink()]

    def _make_folder(self, inside: PurePosixPath, mode: int) -> None:
        """A folder here hides the mode and owner of the image's, so it takes them over."""
        owner = (self._image.uid, self._image.gid)
        if (original := self._original(inside)) and original.exists():
            status = original.stat()
            if not stat.S_ISDIR(status.st_mode):
                raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
            mode, owner = stat.S_IMODE(status.st_mode), (status.st_uid, status.st_gid)
        folder = self._own(inside)
        folder.mkdir()
        os.chown(folder, *owner)
        folder.chmod(mode)

    def resolve(self, path: PurePosixPath) -> PurePosixPath:
        resolved, ahead, hops = _ROOT, list(reversed(path.parts)), 0
        while ahead:
            part = ahead.pop()
            step = _ROOT if part.startswith("/") else resolved.parent if part == ".." else resolved / part
            visible = self._own(step) if os.path.lexists(self._own(step)) else self._original(step)
            if not (visible and visible.is_symlink()):
                resolved = step
            elif (hops := hops + 1) > _MAX_LINK_HOPS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
            else:
                ahead.extend(reversed(visible.readlink().parts))
        return resolved

    def _own(self, inside: PurePosixPath) -> Path:
        return self._folder / inside.relative_to(_ROOT)

    def _original(self, inside: PurePosixPath) -> Path | None:
        return layered.in_layer(self._image, inside) or layered.in_base(self._image, inside)

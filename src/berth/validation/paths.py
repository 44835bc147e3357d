"""Where a task's files, mounts and volumes may go. Each path is brought to its one spelling, and no two may clash."""

import base64
import re
from itertools import pairwise
from posixpath import basename

from msgspec.structs import replace

from berth.model.errors import FieldPath, Invalid
from berth.model.spec.tasks import SCRATCH_STORE, SHARED_MEMORY, Mount, TaskSpec, VolumeMount
from berth.validation.wording import quoted

_RESERVED_FOLDERS = ("/dev/", "/proc/", "/sys/", "/run/berth/")

# Within Linux's own bounds, with room for the folder that a path is joined to.
_MAX_PATH_BYTES = 1024
_MAX_FILE_NAME_BYTES = 255

_MAX_SCRATCH = 64
_SCRATCH_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,62}")


def check_paths(task: TaskSpec) -> TaskSpec:
    own_root = task.runtime_can.own_root
    written: list[FieldPath] = [("files", name) for name in task.files]
    written += [("binaryFiles", name) for name in task.binary_files]
    files = {field: _file_path(str(field[-1]), own_root, field) for field in written}
    if task.actor_file is not None:
        files["actorFile",] = _file_path(task.actor_file, own_root, ("actorFile",))
    _check_files_apart(files)
    mounts = tuple(_mount(mount, own_root, ("mounts", index)) for index, mount in enumerate(task.mounts))
    scratch = _scratch(task.scratch, own_root)
    points: dict[FieldPath, str] = {("mounts", index, "path"): mount.path for index, mount in enumerate(mounts)}
    points |= {("scratch", name): path for name, path in scratch.items()}
    _check_mounts_apart(points, files, own_root)
    volumes = tuple(_volume(mount, own_root, ("volumes", index)) for index, mount in enumerate(task.volumes))
    _check_volumes_apart(volumes, points | ({("durable",): task.durable} if task.durable else {}), files)
    return replace(
        task,
        files={files["files", name]: text for name, text in task.files.items()},
        binary_files={files["binaryFiles", name]: _base64(name, text) for name, text in task.binary_files.items()},
        actor_file=files.get(("actorFile",)),
        mounts=mounts,
        volumes=volumes,
        scratch=scratch,
        working_folder=None if task.working_folder is None else _working_folder(task.working_folder, own_root),
    )


def _base64(name: str, text: str) -> str:
    try:
        return base64.b64encode(base64.b64decode("".join(text.split()), validate=True)).decode()
    except ValueError:
        hint = 'Encode it with `base64`, or put plain text in "files".'
        raise Invalid(f"this is not Base64. {hint}", path=("binaryFiles", name)) from None


def _working_folder(written: str, own_root: bool) -> str | None:
    field = ("workingFolder",)
    path = _plain(written, field)
    return (_absolute(written, path, field) if own_root and path else path) or None


def _scratch(folders: dict[str, str], own_root: bool) -> dict[str, str]:
    if len(folders) > _MAX_SCRATCH:
        raise Invalid(f"there are {len(folders)} folders. Use {_MAX_SCRATCH} at most.", path=("scratch",))
    paths = {}
    for name, written in folders.items():
        field = ("scratch", name)
        if not _SCRATCH_NAME.fullmatch(name):
            hint = 'Use up to 63 small letters, digits, "-" and "_".'
            raise Invalid(f"{quoted(name)} cannot name a scratch folder. {hint}", path=field)
        if not own_root:
            paths[name] = _inner_path(written, own_root, field)
        elif _plain(written, field) == SHARED_MEMORY:
            paths[name] = SHARED_MEMORY
        else:
            paths[name] = _absolute(written, _inner_path(written, own_root, field), field)
    return paths


def _absolute(written: str, path: str, field: FieldPath) -> str:
    if not path.startswith("/"):
        raise Invalid(f"{quoted(written)} is not absolute. Write {quoted(f'/{path}')}.", path=field)
    return path


def durable_path(written: str, field: FieldPath = ("durable",)) -> str:
    path = _absolute(written, _inner_path(written, True, field), field)
    if any(reserved.startswith(f"{path}/") for reserved in _RESERVED_FOLDERS):
        hint = "Choose another, such as /workspace."
        raise Invalid(f"{quoted(written)} holds a folder that the sandbox provides. {hint}", path=field)
    return path


def _plain(written: str, field: FieldPath) -> str:
    parts = [part for part in written.split("/") if part not in ("", ".")]
    path = "/" * written.startswith("/") + "/".join(parts)
    if ".." in parts:
        problem = 'has ".." in it. Write the path without it.'
    elif not written.isprintable():
        problem = "has a control character in it. Remove it."
    elif len(path.encode()) > _MAX_PATH_BYTES or any(len(p.encode()) > _MAX_FILE_NAME_BYTES for p in parts):
        problem = f"is too long. Use {_MAX_PATH_BYTES} bytes at most, and {_MAX_FILE_NAME_BYTES} for a part."
    else:
        return path
    raise Invalid(f"{quoted(written)} {problem}", path=field)


def _inner_path(written: str, own_root: bool, field: FieldPath) -> str:
    """A path as the task sees it."""
    path = _plain(written, field)
    if path in ("", "/"):
        problem = "is all that the task has. Name something in it."
    elif not own_root and path.startswith("/"):
        problem = f"is absolute, but a process has only its working folder. Write {quoted(basename(path))}."
    elif not own_root and path.partition("/")[0] == SCRATCH_STORE:
        problem = "is where Berth keeps scratch folders. Choose another."
    elif f"{path}/".startswith(_RESERVED_FOLDERS):
        problem = "is in a folder that the sandbox provides. Choose another, such as /app."
    else:
        return path
    raise Invalid(f"{quoted(written)} {problem}", path=field)


def _file_path(written: str, own_root: bool, field: FieldPath) -> str:
    if written.rpartition("/")[2] in ("", "."):
        raise Invalid(f"{quoted(written)} names no file. End it with the file's name.", path=field)
    return _inner_path(written, own_root, field)


def _mount(mount: Mount, own_root: bool, field: FieldPath) -> Mount:
    host = _plain(mount.host, (*field, "host"))
    if not host.startswith("/"):
        raise Invalid(f"{quoted(mount.host)} is not absolute. Write the whole path on the node.", path=(*field, "host"))
    path = _inner_path(mount.path, own_root, (*field, "path"))
    if own_root:
        _absolute(mount.path, path, (*field, "path"))
    elif mount.read_only:
        cause = "a process gets a link to the host's path, and a link cannot be read-only"
        raise Invalid(f"{cause}. Remove this, or use gVisor or Podman.", path=(*field, "readOnly"))
    return replace(mount, host=host, path=path)


def _volume(mount: VolumeMount, own_root: bool, field: FieldPath) -> VolumeMount:
    if own_root:
        return replace(mount, path=durable_path(mount.path, (*field, "path")))
    if mount.read_only:
        cause = "a process gets a link to the volume, and a link cannot be read-only"
        raise Invalid(f"{cause}. Remove this, or use gVisor or Podman.", path=(*field, "readOnly"))
    return replace(mount, path=_inner_path(mount.path, own_root, (*field, "path")))


def _check_volumes_apart(
    volumes: tuple[VolumeMount, ...], points: dict[FieldPath, str], files: dict[FieldPath, str]
) -> None:
    """Files may lie in a slot's own volume, as its first contents. Nothing else may, nor a volume in a mount."""
    taken = list(points.values())
    for index, mount in enumerate(volumes):
        field, lineage = ("volumes", index, "path"), _lineage(mount.path)
        nested = (each for each in taken if each in lineage or mount.path in _lineage(each))
        if other := next(nested, None) or next((each for each in files.values() if each in lineage), None):
            cause = f"{quoted(mount.path)} overlaps {quoted(other)}, which is another volume, a mount or a file"
            raise Invalid(f"{cause}. Move one.", path=field)
        for file, path in files.items() if mount.volume or mount.read_only else ():
            if mount.path in _lineage(path):
                cause = f"lies in {quoted(mount.path)}, whose files are not this task's to make"
                raise Invalid(f"{_as_written(file, files)} {cause}. Move one.", path=file)
        taken.append(mount.path)


def _check_files_apart(paths: dict[FieldPath, str]) -> None:
    # In this order a path comes directly before whatever repeats it or lies below it.
    ordered = sorted(paths, key=lambda field: paths[field].split("/"))
    for before, field in pairwise(ordered):
        if f"{paths[field]}/".startswith(f"{paths[before]}/"):
            clash = "is the same file as" if paths[field] == paths[before] else "lies below the file"
            raise Invalid(f"{_as_written(field, paths)} {clash} {_as_written(before, paths)}. Rename one.", path=field)


def _check_mounts_apart(points: dict[FieldPath, str], files: dict[FieldPath, str], own_root: bool) -> None:
    """Whatever Berth created below a mount would land on the host, and stay there after the task."""
    if not points:
        return
    mounted = {path: field for field, path in points.items()}
    file_paths = set(files.values())
    for field, path in points.items():
        above = _lineage(path)[1:]
        nested = not own_root and not mounted.keys().isdisjoint(above)
        if mounted[path] != field or nested or not file_paths.isdisjoint(above):
            raise Invalid(f"{quoted(path)} overlaps another mount or a file. Move one.", path=field)
    for field, path in files.items():
        if covering := min(mounted.keys() & _lineage(path), default=None):
            if mounted[covering][0] == "scratch":
                problem = f"lies in the scratch folder {quoted(covering)}, which begins empty"
            else:
                problem = f"would be written to the host, through the mount {quoted(covering)}"
            raise Invalid(f"{_as_written(field, files)} {problem}. Move one.", path=field)


def _as_written(field: FieldPath, paths: dict[FieldPath, str]) -> str:
    return quoted(str(field[1]) if field[1:] else paths[field])


def _lineage(path: str) -> list[str]:
    """The path, and then each folder above it but the root."""
    return [path.rsplit("/", depth)[0] for depth in range(path.lstrip("/").count("/") + 1)]

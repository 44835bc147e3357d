"""What a snapshot needs of the node that restores it, and whether this node has it."""

import hashlib
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec

from berth.agent.fingerprint.cores import cpu_features
from berth.agent.host import HostError
from berth.agent.linux.disk import read_record
from berth.agent.runtimes.common.tasks import unfit
from berth.agent.runtimes.gvisor.bundle.spec import MAIN_KEY
from berth.agent.runtimes.gvisor.sandbox.sandbox import Record
from berth.model.attempts import RestoreNeeds, Snapshot
from berth.model.runtimes import RuntimeName

_Stamps = dict[str, tuple[int, int]]
_STAMPS = "host-files.json"
NO_MEMORY = "no-memory"
"""An empty file, and all that the snapshot of a task with a durable folder holds."""
LAYER_ON_DISK = "layer-on-disk"
"""An empty file, which a snapshot of release 0.1.0 lacks."""


def needs_of(record: Record) -> RestoreNeeds:
    image = " ".join((record.image_digest, *(f"{key}={digest}" for key, digest in record.other_images.items())))
    return RestoreNeeds(runtime=RuntimeName.GVISOR, runtime_version=record.runsc_version, image=image, cpu=cpu())


def images_in(needed: str) -> dict[str, str]:
    """What `RestoreNeeds.image` names, by the key of each container."""
    own, *others = needed.split(" ")
    return {MAIN_KEY: own} | dict(each.partition("=")[::2] for each in others)


def check_architecture(snapshot: Snapshot) -> None:
    """Only this is checked beforehand. Of the CPU's many features, runsc knows best which ones matter."""
    needed = snapshot.needs.cpu.partition(":")[0]
    if needed and needed != platform.machine():
        raise unfit(snapshot, f"it was taken on a CPU of type {needed}, and this is {platform.machine()}")


def blames_cpu(snapshot: Snapshot, failure: str) -> bool:
    return snapshot.needs.cpu not in ("", cpu()) and bool(re.search("feature|cpu", failure, re.IGNORECASE))


def check_stamps(snapshot: Snapshot, snapshot_folder: Path, *, on_host: bool) -> None:
    """A snapshot of release 0.1.0 has no copies of the host's files that it needs, only their sizes and times.

    `on_host`: the task's own image is the host's, and not only a companion's.
    """
    stamps = read_record(snapshot_folder / _STAMPS, _Stamps) or {}
    fingerprint = f"host:{hashlib.sha256(msgspec.json.encode(stamps)).hexdigest()[:16]}"
    if on_host and (needed := images_in(snapshot.needs.image)[MAIN_KEY]) not in ("", fingerprint):
        raise unfit(snapshot, f"it needs the image {needed}, which is not this host's")
    if paths := [path for path, stamp in stamps.items() if _stamp_of(path) != stamp]:
        raise host_has_changed(snapshot, paths)


def host_has_changed(snapshot: Snapshot, paths: Sequence[str]) -> HostError:
    others = f" and {len(paths) - 1} more of the files that it uses have" if paths[1:] else ", which it uses, has"
    return unfit(snapshot, f"{paths[0]}{others} changed on the host")


def _stamp_of(path: str) -> tuple[int, int] | None:
    with suppress(OSError):
        status = Path(path).stat()
        return status.st_size, int(status.st_mtime)
    return None


@cache
def cpu() -> str:
    return f"{platform.machine()}:{hashlib.sha256(cpu_features().encode()).hexdigest()[:12]}"

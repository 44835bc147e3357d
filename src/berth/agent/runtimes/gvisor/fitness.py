"""What a snapshot needs of the node that restores it, and whether this node has it."""

import hashlib
import platform
import re
from functools import cache
from pathlib import Path

from berth.agent.linux.disk import read_record, write_record
from berth.agent.runtimes.gvisor import host_image
from berth.agent.runtimes.gvisor.bundle import OWN_KEY
from berth.agent.runtimes.gvisor.images import OciImages
from berth.agent.runtimes.gvisor.open_files import OpenFiles
from berth.agent.runtimes.gvisor.sandbox import Sandbox
from berth.agent.runtimes.tasks import unfit
from berth.model.attempts import Needs, Snapshot
from berth.model.tasks import RuntimeName

HOST_FILES = "host-files.json"


def record_needs(sandbox: Sandbox, files: OpenFiles, snapshot_folder: Path, images: OciImages) -> Needs:
    files.record_mounted(snapshot_folder)
    image, others = sandbox.record.image_digest, sandbox.record.other_images
    if not image or sandbox.crew:
        stamps = host_image.stamps_of(files.in_root, sandbox.folder / "root")
        if sandbox.crew:  # A path does not tell which container has it open.
            roots = [
                *sandbox.folder.glob("members/*/root"),
                *map(images.root_of, filter(None, (image, *others.values()))),
            ]
            stamps = host_image.without_those_of(roots, stamps)
        write_record(snapshot_folder / HOST_FILES, stamps)
        image = image or host_image.fingerprint(stamps)
    image = " ".join((image, *(f"{key}={digest}" for key, digest in others.items())))
    return Needs(runtime=RuntimeName.GVISOR, runtime_version=sandbox.record.runsc_version, image=image, cpu=cpu())


def images_in(needed: str) -> dict[str, str]:
    """What `Needs.image` names, by the key of each container."""
    own, *others = needed.split(" ")
    return {OWN_KEY: own} | dict(each.partition("=")[::2] for each in others)


def check_architecture(snapshot: Snapshot) -> None:
    """Only this is checked beforehand. Of the CPU's many features, runsc knows best which ones matter."""
    needed = snapshot.needs.cpu.partition(":")[0]
    if needed and needed != platform.machine():
        raise unfit(snapshot, f"it was taken on a CPU of type {needed}, and this is {platform.machine()}")


def blames_cpu(snapshot: Snapshot, failure: str) -> bool:
    return snapshot.needs.cpu not in ("", cpu()) and bool(re.search("feature|cpu", failure, re.IGNORECASE))


def check_host_files(snapshot: Snapshot, snapshot_folder: Path, *, on_host: bool) -> None:
    """`on_host`: the task's own image is the host's, and not only a companion's."""
    stamps = read_record(snapshot_folder / HOST_FILES, host_image.Stamps) or {}
    if on_host and (needed := images_in(snapshot.needs.image)[OWN_KEY]) not in ("", host_image.fingerprint(stamps)):
        raise unfit(snapshot, f"it needs the image {needed}, which is not this host's")
    if paths := host_image.changed(stamps):
        others = f" and {len(paths) - 1} more of the files that it uses have" if paths[1:] else ", which it uses, has"
        raise unfit(snapshot, f"{paths[0]}{others} changed on the host. An OCI image would outlast upgrades")


@cache
def cpu() -> str:
    with Path("/proc/cpuinfo").open() as lines:
        features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return f"{platform.machine()}:{hashlib.sha256(features.encode()).hexdigest()[:12]}"

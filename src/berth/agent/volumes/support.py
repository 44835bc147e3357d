"""Whether this host can make disks of a given size. It changes nothing."""

import os
import platform
from pathlib import Path

from berth.agent.linux import loop_devices
from berth.agent.linux.processes import has_capabilities, is_linux
from berth.agent.linux.spawn import missing_tools
from berth.agent.volumes import ext4

_CAP_SYS_ADMIN = 21


def obstacle() -> tuple[str, str] | None:
    """Why it cannot, and the mend."""
    if os.geteuid() != 0:
        return "Only root can mount a volume's disk.", "Run Berth as root, as with sudo."
    in_container = "If this is a container, run it with --privileged."
    if not has_capabilities(_CAP_SYS_ADMIN):
        return "Mounting a volume's disk takes CAP_SYS_ADMIN, which this root lacks.", in_container
    if not is_linux(5, 8):
        return "This kernel is too old for volumes.", "Use Linux 5.8 or newer."
    try:
        os.close(os.open(loop_devices.CONTROL, os.O_RDWR))
    except OSError as error:
        return f"Volumes need {loop_devices.CONTROL}: {error.strerror}.", f"Run `modprobe loop`. {in_container}"
    loaded = "ext4" in Path("/proc/filesystems").read_text().split()
    if not (loaded or any(Path("/lib/modules", platform.release()).glob("kernel/fs/ext4/ext4.ko*"))):
        return "This kernel has no ext4, which volumes need.", "Run `modprobe ext4` on the host."
    if missing := missing_tools(ext4.TOOLS):
        return f"Not installed, and needed for volumes: {', '.join(missing)}.", "Run `berth setup` as root."
    return None

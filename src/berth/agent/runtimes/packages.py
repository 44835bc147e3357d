"""How `berth setup` installs the system tools of every runtime."""

import os

from berth.agent.linux.cgroups import own_cgroup
from berth.agent.linux.spawn import missing_tools
from berth.agent.runtimes.gvisor.releases import apt
from berth.agent.runtimes.gvisor.releases.install import Say
from berth.agent.runtimes.podman import tool as podman
from berth.agent.volumes import ext4

_PACKAGES = {
    "ip": "iproute2",
    "nft": "nftables",
    **dict.fromkeys(("nsenter", "setpriv", "unshare"), "util-linux"),
    **dict.fromkeys(ext4.TOOLS, "e2fsprogs"),
}
"""Any other program is in a package of its own name."""
_TOOLS = (*_PACKAGES, "mount", "skopeo", "slirp4netns", "umoci")


def install_packages(say: Say) -> None:
    """Install the missing system tools if this user may, and otherwise say which they are."""
    packages = sorted({_PACKAGES.get(tool, tool) for tool in (*missing_tools(_TOOLS), *podman.missing(own_cgroup()))})
    if not packages:
        return
    if os.geteuid() != 0 or missing_tools(["apt-get"]):
        say(f"For gVisor, OCI images, Podman and volumes, install these packages as root: {' '.join(packages)}.")
        return
    say(f"Installing {', '.join(packages)}.")
    apt.install(packages)

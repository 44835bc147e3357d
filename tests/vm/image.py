"""Builds a Debian disk image, with Berth's dependencies but not Berth, and keeps it in the user's cache folder."""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

from berth.agent.runtimes.gvisor.releases.apt import debian_mirror
from tests import packages

ROOT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "berth-vm"
CHECKOUT = Path("/srv/berth")
"""In the guest."""

SUITES = {"12": ("bookworm", "3.11"), "13": ("trixie", "3.13")}
"""With the Python that each has."""
PACKAGES = (
    *("systemd-sysv", "dbus", "dbus-user-session", "libpam-systemd", "login", "sudo", "udev", "kmod"),
    *("linux-image-amd64", "tiny-initramfs", "qemu-guest-agent"),
    *("python3", "python3-venv", "curl", "ca-certificates", "procps", "busybox-static", "tini"),
    *("iproute2", "nftables", "skopeo", "umoci", "slirp4netns", "podman", "crun", "netavark", "catatonit"),
    *("passt", "zstd", "ufw", "firewalld", "iptables", "e2fsprogs"),
)

FILES = {
    "etc/hostname": "vm\n",
    "etc/hosts": "127.0.0.1 localhost vm\n",
    "etc/resolv.conf": "nameserver 127.0.0.1\n",
    "etc/fstab": "/dev/vda / ext4 defaults 0 0\n",
    "etc/sudoers.d/user": "user ALL=(ALL) NOPASSWD:SETENV: ALL\n",
    "etc/systemd/system.conf.d/slow.conf": "[Manager]\nDefaultDeviceTimeoutSec=10min\nDefaultTimeoutStartSec=10min\n",
    **{
        f"etc/systemd/system/serial-getty@{console}.service.d/autologin.conf": (
            f"[Service]\nExecStart=\nExecStart=-/sbin/agetty --autologin {user} --noclear %I dumb\n"
        )
        for console, user in (("hvc0", "root"), ("hvc1", "user"))
    },
}
CONFIGURE = f"""
useradd --create-home --shell /bin/bash user
sed -i 's/^LOGIN_TIMEOUT.*/LOGIN_TIMEOUT 600/' /etc/login.defs
systemctl disable firewalld ufw
systemctl mask apt-daily.timer apt-daily-upgrade.timer e2scrub_all.timer fstrim.timer
systemctl enable serial-getty@hvc0 serial-getty@hvc1
python3 -m venv --without-pip {CHECKOUT}/.venv
python3 -m compileall -q {CHECKOUT}/.venv
mktirfs -o /boot/initrd -m no -M no --include-modules=virtio_pci,virtio_blk,ext4 "$(ls /lib/modules)"
"""
BERTH = f"#!{CHECKOUT}/.venv/bin/python\nfrom berth.cli import main\nmain()\n"


@dataclass(frozen=True)
class Image:
    folder: Path

    @property
    def disk(self):
        return self.folder / "disk"

    @property
    def kernel(self):
        return self.folder / "kernel"

    @property
    def initrd(self):
        return self.folder / "initrd"


def image_of(release):
    """Built again whenever what goes into it changes."""
    assert (os.geteuid(), platform.machine()) == (0, "x86_64"), "The images are built as root, on x86-64."
    assert not packages.ensure(["debian-archive-keyring", "e2fsprogs", "mmdebstrap", "qemu-system-x86", "qemu-utils"])
    recipe = hashlib.sha256(repr((PACKAGES, FILES, CONFIGURE, BERTH, _dependencies())).encode()).hexdigest()[:12]
    image = Image(CACHE / f"debian-{release}-{recipe}")
    if not image.folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE, prefix="building-") as scratch:
            draft = Image(Path(scratch, "image"))
            _pack(_make_tree(Path(scratch), release), draft)
            for outdated in CACHE.glob(f"debian-{release}-*"):
                shutil.rmtree(outdated)
            draft.folder.rename(image.folder)
    return image


def _make_tree(scratch, release):
    (suite, python), tree = SUITES[release], scratch / "tree"
    scratch.chmod(0o755)
    _bootstrap(suite, tree, "apt", PACKAGES)
    # Debian 12's own runsc is too old. That of Debian 13 is one static program.
    _bootstrap("trixie", scratch / "runsc", "extract", ["runsc"])
    shutil.copy(scratch / "runsc/usr/bin/runsc", tree / "usr/bin")
    _configure(tree, python)
    return tree


def _bootstrap(suite, tree, variant, names):
    mirror = debian_mirror()
    assert mirror, "This system's apt names no Debian mirror."
    # In a mount namespace of its own, so that an interrupted build leaves nothing mounted.
    options = (f"--variant={variant}", f"--include={','.join(names)}")
    _run("unshare", "--mount", "mmdebstrap", *options, suite, tree, mirror)


def _configure(tree, python):
    venv = tree / CHECKOUT.relative_to("/") / ".venv"
    site = venv / f"lib/python{python}/site-packages"
    platforms = [f"--platform=manylinux{tag}_x86_64" for tag in ("2014", *(f"_2_{minor}" for minor in range(17, 37)))]
    install = ["install", "--quiet", "--no-compile", "--only-binary=:all:", f"--python-version={python}", *platforms]
    places = [f"--constraint={ROOT}/requirements.lock", f"--target={site}"]
    _run(sys.executable, "-m", "pip", *install, *places, *_dependencies())
    for path, text in {**FILES, site / "berth.pth": f"{CHECKOUT}/src\n", venv / "bin/berth": BERTH}.items():
        (tree / path).parent.mkdir(parents=True, exist_ok=True)
        (tree / path).write_text(text)
    (venv / "bin/berth").chmod(0o755)
    (tree / "usr/local/bin/berth").symlink_to(CHECKOUT / ".venv/bin/berth")
    _run("chroot", tree, "env", "-i", "PATH=/usr/sbin:/usr/bin", "sh", "-ec", CONFIGURE)


def _pack(tree, image):
    image.folder.mkdir()
    shutil.copy(next(tree.glob("boot/vmlinuz-*")), image.kernel)
    shutil.copy(tree / "boot/initrd", image.initrd)
    _run("mke2fs", "-q", "-t", "ext4", "-d", tree, image.disk, "8G")


def _dependencies():
    """And E2B's SDK, with which the README begins."""
    return [*tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"], "e2b"]


def _run(*command):
    subprocess.run(["nice", *command], check=True, stdin=subprocess.DEVNULL)

"""OCI images for the tests, built from a static busybox."""

import json
import shutil
import subprocess
from secrets import token_hex


class Layout:
    def __init__(self, folder):
        self.folder = folder
        self.path = folder / "my images"
        self.reference = f"oci:{self.path}:v1"
        self.mark = token_hex(4)
        self._umoci("init", "--layout", self.path)

    def build(self, edition, padding=b""):
        """Build an image and move the tag `v1` to it."""
        root = self.folder / edition
        for folder in ("usr/bin", "srv", "etc"):
            (root / folder).mkdir(parents=True)
        shutil.copy(shutil.which("busybox"), root / "usr/bin")
        for tool in ("sh", "cat", "id", "httpd", "sleep", "wget"):
            (root / "usr/bin" / tool).symlink_to("busybox")
        (root / "bin").symlink_to("/usr/bin")
        (root / "outside").symlink_to(self.folder)
        (root / "srv/index.html").write_text(edition)
        (root / "padding").write_bytes(padding)
        (root / "etc/passwd").write_text("app:x:1234:1235::/srv:/bin/sh\n")
        (root / "etc/group").write_text("audio:x:29:app\n")
        image = ("--image", f"{self.path}:v1")
        self._umoci("new", *image)
        self._umoci("insert", *image, root, "/")
        self._umoci(
            *("config", *image, "--config.env=FROM=image", "--config.env=MODE=image"),
            *("--config.workingdir=/srv", "--config.user=1000:2000"),
            *("--config.entrypoint=sh", "--config.entrypoint=-c"),
            f"--config.label=berth.test={self.mark}",
            "--config.cmd=echo $FROM $MODE $PWD $(id -u) $(id -g)",
        )

    def add(self, folder, path, *, volume):
        """A layer on top of `v1`, and a `VOLUME` instruction."""
        self._umoci("insert", "--image", f"{self.path}:v1", folder, path)
        self._umoci("config", "--image", f"{self.path}:v1", f"--config.volume={volume}")

    @property
    def digest(self):
        return json.loads((self.path / "index.json").read_text())["manifests"][0]["digest"]

    def _umoci(self, *arguments):
        subprocess.run(["umoci", *arguments], check=True)


def remove_from_podman(mark):
    """Podman's store is the host's, and outlasts the test."""
    if shutil.which("podman"):
        listing = ["podman", "images", "--quiet", f"--filter=label=berth.test={mark}"]
        for image in set(subprocess.run(listing, capture_output=True, text=True).stdout.split()):
            subprocess.run(["podman", "rmi", "--force", image], capture_output=True)

"""A Python environment that the account `user` can install into, over the packages of Berth's own.

It lies in /home, so a volume there keeps what is installed. Writing these few files takes no time, where `venv` would
take a second for each sandbox.
"""

import os
import site
import sys
from pathlib import Path, PurePosixPath

from berth.agent.runtimes.gvisor.bundle.root import Root
from berth.agent.runtimes.gvisor.bundle.spec import VIRTUALENV
from berth.guest.provisioning import USER_ID

_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
_PIP = f"#!{VIRTUALENV}/bin/python3\nfrom pip._internal.cli.main import main\nraise SystemExit(main())\n"


def add_to(root: Root) -> None:
    python = Path(sys.executable).resolve()
    files = {
        "pyvenv.cfg": f"home = {python.parent}\ninclude-system-site-packages = false\nversion = {_VERSION}\n",
        "pip.conf": "[global]\ndisable-pip-version-check = true\n",
        f"lib/python{_VERSION}/site-packages/berth.pth": "".join(f"{each}\n" for each in site.getsitepackages()),
        **dict.fromkeys(("bin/pip", "bin/pip3"), _PIP),
    }
    links = dict.fromkeys(("bin/python", "bin/python3", f"bin/python{_VERSION}"), str(python)) | {"lib64": "lib"}
    for name, text in files.items():
        root.add_file(VIRTUALENV / name, text)
    for name, target in links.items():
        root.add_link(VIRTUALENV / name, PurePosixPath(target))
    for path in (folder := root.add_folder(VIRTUALENV), *folder.glob("**/*")):
        os.lchown(path, USER_ID, USER_ID)

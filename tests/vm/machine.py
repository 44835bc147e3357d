"""A virtual machine under QEMU's software emulation, with no network: root's commands in it, and its login shells."""

import base64
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import tarfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from tests.vm.image import CHECKOUT, ROOT

PATIENCE_S = 900
TIMEOUT_FACTOR = 10
CPU = "max,erms=off,fsrm=off,la57=off"
"""Without copying byte by byte and five levels of page tables, which cost an emulator dearly."""
CONSOLES = ("root", "user")
"""Who is logged in at hvc0 and hvc1."""


def eventually(condition):
    """Each look costs the machine dearly, so they grow further apart."""
    began = time.monotonic()
    while not (result := condition()):
        waited_s = time.monotonic() - began
        assert waited_s < PATIENCE_S, f"Still not so after {PATIENCE_S} s."
        time.sleep(min(0.3 + waited_s / 5, 5))
    return result


class Machine:
    """`folder` has its disk, its sockets and the log of its kernel's console."""

    def __init__(self, folder):
        self.folder = folder
        self._qemu = None

    def boot(self, image):
        folder = self.folder
        (folder / "share").mkdir()
        overlay = ["qemu-img", "create", "-q", "-f", "qcow2", "-F", "raw", "-b", image.disk, folder / "disk"]
        subprocess.run(overlay, check=True)
        options = [
            ("-accel", "tcg,thread=multi", "-cpu", CPU, "-smp", "2", "-m", "3G"),
            ("-nodefaults", "-no-user-config", "-nic", "none", "-display", "none"),
            ("-kernel", image.kernel, "-initrd", image.initrd, "-serial", f"file:{folder}/console.log"),
            (
                "-append",
                "root=/dev/vda rw console=ttyS0 mitigations=off init_on_alloc=0 nowatchdog no_timer_check quiet",
            ),
            ("-drive", f"file={folder}/disk,if=virtio,cache=unsafe", "-device", "virtio-rng-pci"),
            ("-virtfs", f"local,path={folder}/share,mount_tag=share,security_model=none,readonly=on"),
            ("-device", "virtio-serial-pci"),
            *(("-chardev", f"socket,id={id_},path={folder}/{id_},server=on,wait=off") for id_ in (*CONSOLES, "agent")),
            *(("-device", f"virtconsole,chardev={user}") for user in CONSOLES),
            ("-device", "virtserialport,chardev=agent,name=org.qemu.guest_agent.0"),
        ]
        words = [word for option in options for word in option]
        self._qemu = subprocess.Popen(["qemu-system-x86_64", *words], stdin=subprocess.DEVNULL)
        self._await_boot(other_than="")

    def power_off(self):
        if self._qemu:
            self._qemu.kill()
            self._qemu.wait()

    def reboot(self):
        before = self._boot_id()
        self._ask("guest-exec", path="/bin/systemctl", arg=["reboot"])
        self._await_boot(other_than=before)

    def install_berth(self):
        """This checkout, and the runsc that BERTH_RUNSC names, if it does."""
        variables = {"BERTH_TIMEOUT_FACTOR": TIMEOUT_FACTOR}
        with tarfile.open(self.folder / "share/berth.tar", "w") as archive:
            for name in ("src", "deploy", "examples"):
                archive.add(ROOT / name, name, filter=lambda member: None if "__pycache__" in member.name else member)
            if named := os.environ.get("BERTH_RUNSC"):
                runsc, variables["BERTH_RUNSC"] = Path(shutil.which(named)).resolve(), CHECKOUT / "gvisor/runsc"
                archive.add(runsc, "gvisor/runsc")
                if (helpers := runsc.with_name("gvisor-bin")).exists():
                    archive.add(helpers, "gvisor/gvisor-bin")
        self.write("/etc/environment", "".join(f"{name}={value}\n" for name, value in variables.items()))
        self.run("mount -t 9p -o trans=virtio,msize=512000 share /mnt; rm -rf src; tar -xf /mnt/berth.tar; umount /mnt")

    def run(self, script, *, check=True, given=""):
        """What a script prints, run by root outside any session. With `check`, it ends at its first failure."""
        script = f"exec 2>&1; set -a; . /etc/environment; set +a; export HOME=/root; cd {CHECKOUT}\n{script}"
        request = {"path": "/bin/bash", "arg": ["-ec" if check else "-c", script], "capture-output": True}
        pid = self._ask("guest-exec", **request, **{"input-data": base64.b64encode(given.encode()).decode()})["pid"]
        status = eventually(lambda: (status := self._ask("guest-exec-status", pid=pid))["exited"] and status)
        output = base64.b64decode(status.get("out-data", "")).decode(errors="replace").strip()
        assert status.get("exitcode") == 0 or not check, f"{script}\n\n{output}"
        return output

    def write(self, path, text):
        self.run(f"install -D -m 644 /dev/stdin {path}", given=text)

    def mounts(self):
        return self.run("findmnt --list --noheadings --output TARGET").splitlines()

    def _await_boot(self, *, other_than):
        def booted():
            assert not self._qemu or self._qemu.poll() is None, "QEMU has exited."
            with suppress(OSError):
                return self._boot_id() != other_than
            return False

        eventually(booted)
        self.run("systemctl is-system-running --wait", check=False)

    def _boot_id(self):
        handle = self._ask("guest-file-open", patience_s=5, path="/proc/sys/kernel/random/boot_id")
        return self._ask("guest-file-read", patience_s=5, handle=handle)["buf-b64"]

    def _ask(self, command, patience_s=PATIENCE_S, **arguments):
        """One call to QEMU's guest agent. Answers to calls that were given up may come first."""
        call = {"execute": command, "arguments": arguments, "id": secrets.token_hex(4)}
        with socket.socket(socket.AF_UNIX) as channel:
            channel.settimeout(patience_s)
            channel.connect(str(self.folder / "agent"))
            channel.sendall(json.dumps(call).encode() + b"\n")
            for answer in map(json.loads, channel.makefile()):
                if answer.get("id") == call["id"]:
                    if "error" in answer:
                        raise OSError(answer["error"])
                    return answer["return"]
        raise ConnectionError("QEMU has hung up.")


class Shell:
    """The login shell at a console: a real session, with a terminal and a cgroup that it shares."""

    def __init__(self, machine, user):
        self._machine = machine
        self._console = socket.socket(socket.AF_UNIX)
        self._console.connect(str(machine.folder / user))
        self._shown = b""
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def run(self, script):
        """What the terminal showed meanwhile. The script's jobs go on in the background, as the shell's own."""
        mark = secrets.token_hex(4)
        preamble = f"set -a; . /etc/environment; set +a; cd {CHECKOUT}; trap 'return 1' ERR"
        self._machine.write(f"/run/{mark}", f"{preamble}\n{script}\n")
        eventually(self._is_at_the_prompt)
        self._shown = b""
        self._console.sendall(f'. /run/{mark}; echo "{mark}=$?"; trap - ERR\n'.encode())
        end = eventually(lambda: re.search(rf"{mark}=(\d+)".encode(), self._shown))
        output = self._shown[: end.start()].decode(errors="replace").replace("\r", "")
        assert end[1] == b"0", f"{script}\n\n{output}"
        return output

    def close(self):
        self._console.shutdown(socket.SHUT_RDWR)
        self._reader.join()
        self._console.close()

    def _is_at_the_prompt(self):
        prompted, self._shown = re.search(rb"@vm:\S+[#$] ", self._shown), b""
        if not prompted:
            self._console.sendall(b"\n")
        return prompted

    def _read(self):
        while chunk := self._console.recv(1 << 16):
            self._shown += chunk

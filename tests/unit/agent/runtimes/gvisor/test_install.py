"""Finding runsc, installing it from a release server on loopback, and what the doctor says of it."""

import hashlib
import io
import os
import platform
import random
import shlex
import shutil
import tarfile
import threading
from datetime import date
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import msgspec
import pytest
from click.testing import CliRunner

from berth.agent.host import NodeHome
from berth.agent.linux.spawn import missing_tools
from berth.agent.runtimes import packages
from berth.agent.runtimes.common.cpu_assignment import CpuAssigner
from berth.agent.runtimes.doctor import examine
from berth.agent.runtimes.gvisor.releases import apt, downloads, install, risks, runsc, trial
from berth.agent.runtimes.registry import open_runtimes
from berth.agent.volumes.disks import Disks
from berth.cli.commands.cluster.host import setup
from berth.model.errors import BerthError
from berth.model.releases import how_to_get, release_of
from berth.model.runtimes import RuntimeName

PINNED, DEBIANS = f"release-{runsc.PINNED_RELEASE}", "0.0~20240729.0"


def script(version, flags="", otherwise="exit 1"):
    cases = f'flags) echo "{flags}" >&2;; --version) echo "runsc version {version}";; *) {otherwise};;'
    return f"#!/bin/sh\ncase $1 in {cases} esac".encode()


def pretend_runsc(path, version=DEBIANS, flags=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(script(version, flags))
    path.chmod(0o755)
    return path


def archive_of(members):
    """A member is its contents, or the target of a symbolic link."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:bz2") as archive:
        for name, contents in members.items():
            member = tarfile.TarInfo(name)
            member.mode = 0o4700
            if isinstance(contents, str):
                member.type, member.linkname, contents = tarfile.SYMTYPE, contents, b""
            member.size = len(contents)
            archive.addfile(member, io.BytesIO(contents))
    return packed.getvalue()


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


class Mirror:
    """Laid out as gVisor's own site is."""

    def __init__(self, folder, url):
        self.folder, self.url, self.said = folder, url, []

    def put(self, contents, number=runsc.PINNED_RELEASE, name="gvisor.tar.bz2"):
        path = self.folder / number / platform.machine() / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents)
        path.with_name(f"{name}.sha512").write_text(f"{hashlib.sha512(contents).hexdigest()}  {name}\n")
        return path

    def publish(self, program=None):
        members = {"runsc": program or script(PINNED), "containerd-shim-runsc-v1": b"shim"}
        return self.put(archive_of(members | {"./gvisor-bin/gvisor_sentry": b"kernel"}))

    def install(self):
        return install.install_runsc(self.said.append, self.url)


@pytest.fixture
def real():
    return runsc.find_runsc()


@pytest.fixture
def lib(tmp_path, monkeypatch):
    """A machine with no runsc, no Debian and no right to try one, and where one would be installed on it."""
    monkeypatch.delenv("BERTH_RUNSC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("BERTH_LIB_DIR", str(tmp_path / "berth"))
    monkeypatch.setattr(apt, "debian_mirror", lambda: None)
    monkeypatch.setattr(trial, "can_try", lambda: False)
    return tmp_path / "berth"


@pytest.fixture
def mirror(lib, tmp_path, monkeypatch):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield Mirror(tmp_path / "site", f"http://127.0.0.1:{server.server_port}")
        server.shutdown()


@pytest.fixture
def debian(mirror, monkeypatch):
    monkeypatch.setattr(apt, "debian_mirror", lambda: mirror.url)
    monkeypatch.setattr(apt, "fetch_runsc", lambda _mirror, _scratch, release: pretend_runsc(release / "runsc"))


def test_the_pinned_release_is_installed_whole_and_once_for_anyone_to_run(mirror, lib):
    archive, umask = mirror.publish(), os.umask(0o077)
    try:
        installed = mirror.install()
    finally:
        os.umask(umask)
    archive.unlink()

    assert mirror.install() == installed == runsc.find_runsc()
    assert "already installed" in mirror.said[-1]
    assert files_in(lib) == [f"gvisor/{PINNED}/gvisor-bin/gvisor_sentry", f"gvisor/{PINNED}/runsc"]
    assert {path.stat().st_mode & 0o7777 for path in (lib, *lib.rglob("*"))} == {0o755}


@pytest.mark.gvisor
def test_a_release_is_installed_only_if_it_boots_checkpoints_and_restores(real, mirror, lib, monkeypatch):
    monkeypatch.setattr(trial, "can_try", lambda: True)
    flags = "\n".join(f"  {flag[1:].partition('=')[0]}" for flag in real.flags)
    through = f'exec {shlex.quote(str(real.path))} "$@"'
    mirror.publish(script(PINNED, flags, f'case "$*" in *" restore "*) echo all is well; exit;; esac; {through}'))
    with pytest.raises(BerthError, match=r"cannot boot, checkpoint and restore.*all is well"):
        mirror.install()
    assert files_in(lib) == []

    mirror.publish(script(PINNED, flags, through))
    assert mirror.install().version == PINNED
    assert "It has booted, checkpointed and restored a sandbox." in mirror.said


def test_a_download_that_does_not_match_its_checksum_is_never_run(mirror, lib, tmp_path):
    mirror.publish().write_bytes(archive_of({"runsc": f"#!/bin/sh\n: >{tmp_path}/ran".encode()}))
    with pytest.raises(BerthError, match="does not match its checksum"):
        mirror.install()
    assert (files_in(lib), (tmp_path / "ran").exists()) == ([], False)


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"<html>", "cannot be unpacked"),
        (archive_of({"runsc": script(PINNED)})[:-20], "cannot be unpacked"),
        (archive_of({"README": b""}), "holds no runsc"),
        (archive_of({"runsc": "elsewhere"}), "not a plain file"),
        (archive_of({"runsc": script("release-20250106.0")}), "is runsc release-20250106.0"),
        (archive_of({f"gvisor-bin/p{n}": b"" for n in range(downloads.MAX_MEMBERS + 1)}), "holds too much"),
    ],
    ids=["no archive", "cut short", "no runsc", "link", "another release", "too many"],
)
def test_what_is_not_the_release_leaves_nothing(mirror, lib, contents, words):
    mirror.put(contents)
    with pytest.raises(BerthError, match=words):
        mirror.install()
    assert files_in(lib) == []


@pytest.mark.parametrize("seed", range(10))
def test_an_archive_writes_nothing_but_the_files_of_a_release(tmp_path, seed):
    rng, parts = random.Random(seed), ["..", ".", "gvisor-bin", "gvisor-bin", "runsc", "x", str(tmp_path)]
    names = ("/".join(rng.choices(parts, k=rng.randint(1, 4))) for _ in range(60))
    (tmp_path / "archive").write_bytes(archive_of({"gvisor-bin": "..", **dict.fromkeys((*names, "runsc"), b"")}))
    (release := tmp_path / "a/b/c/release").mkdir(parents=True)

    downloads.unpack(tmp_path / "archive", release)

    allowed = {"runsc", "gvisor-bin/runsc", "gvisor-bin/x", "gvisor-bin/gvisor-bin"}
    assert {"archive"} < set(files_in(tmp_path)) <= {"archive", *(f"a/b/c/release/{name}" for name in allowed)}


def test_a_failed_download_says_what_else_to_do(mirror):
    with pytest.raises(BerthError, match=r"gvisor.tar.bz2.*404.*--from.*BERTH_RUNSC"):
        mirror.install()


def test_debians_release_stands_in_until_a_later_setup_gets_the_pinned_one(mirror, debian):
    assert mirror.install().version == DEBIANS
    assert mirror.install().version == DEBIANS
    assert "stays in use" in mirror.said[-1]

    mirror.publish()

    assert mirror.install() == runsc.find_runsc()
    assert [each.version for each in runsc.installed()] == [PINNED, DEBIANS]


def test_the_bare_file_of_an_earlier_berth_stays_for_the_snapshots_that_need_it(mirror, lib, tmp_path):
    bare = pretend_runsc(lib / "runsc")
    assert mirror.install().path == bare

    mirror.publish()
    current = mirror.install()

    assert (runsc.find_runsc(), bare.read_bytes()) == (current, script(DEBIANS))
    releases = runsc.Releases(current.path, tmp_path / "kept")
    assert releases.matching("release-20240729.0").path == bare
    assert releases.matching("release-20240729.1") is None


def test_what_is_damaged_or_was_left_by_a_killed_setup_is_replaced(mirror, lib):
    mirror.publish()
    mirror.install().path.write_bytes(b"")
    pretend_runsc(lib / "gvisor/download.draft/runsc", "release-20990101.0")

    assert mirror.install() == runsc.find_runsc()
    assert [path.name for path in (lib / "gvisor").iterdir()] == [PINNED]


def test_an_unsigned_archive_of_debians_is_not_trusted(mirror, lib, monkeypatch):
    if missing_tools(["apt-get"]):
        pytest.skip("needs apt")
    suite = mirror.folder / "dists" / apt.DEBIAN_SUITE
    suite.mkdir(parents=True)
    (suite / "Release").write_text(f"Codename: {apt.DEBIAN_SUITE}\nComponents: main\n")
    monkeypatch.setattr(apt, "debian_mirror", lambda: mirror.url)
    with pytest.raises(BerthError, match="is not signed"):
        mirror.install()
    assert files_in(lib) == []


def test_setup_adds_an_older_release_without_putting_it_to_use(mirror, monkeypatch):
    monkeypatch.setattr(packages, "install_packages", lambda say: None)
    mirror.publish()
    mirror.put(script("release-20250106.0"), "20250106.0", "runsc")

    def run(*arguments):
        return CliRunner().invoke(setup, ["--from", mirror.url, *arguments])

    assert "restores epoll wrongly" in run("--release", "20250106.0").output
    assert "restores epoll wrongly" not in run().output
    shutil.rmtree(runsc.install_folder() / "release-20250106.0")
    assert f"use runsc {PINNED}" in run("--release", "20250106.0").output
    assert [each.version for each in runsc.installed()] == [PINNED, "release-20250106.0"]
    assert "is not a release" in str(run("--release", "latest").exception)
    assert "is not the URL" in str(run("--from", "mirror").exception)


def test_the_variable_comes_before_the_installed_one_and_that_before_the_path(lib, tmp_path, monkeypatch):
    assert pretend_runsc(tmp_path / "bin/runsc") == runsc.find_runsc().path
    assert pretend_runsc(lib / "gvisor" / DEBIANS / "runsc") == runsc.find_runsc().path
    monkeypatch.setenv("BERTH_RUNSC", str(tmp_path / "mine"))
    with pytest.raises(BerthError, match=r"mine cannot be run.*BERTH_RUNSC"):
        runsc.find_runsc()
    assert pretend_runsc(tmp_path / "mine") == runsc.find_runsc().path


def test_an_install_folder_that_cannot_be_listed_holds_nothing(lib):
    lib.touch()
    assert runsc.installed() == []


def test_a_flag_is_passed_only_to_a_release_that_knows_it(tmp_path):
    knowing = runsc.describe(pretend_runsc(tmp_path / "a", flags="  -restore-spec-validation value"))
    other = runsc.describe(pretend_runsc(tmp_path / "b", flags="  -network value"))
    assert set(knowing.flags) - set(other.flags) == {"--restore-spec-validation=ignore"}
    assert "--platform=systrap" in other.flags


def test_debians_build_is_upstreams_release_for_as_long_as_runsc_itself_allows():
    assert release_of(DEBIANS) == release_of("release-20240729.0")
    assert release_of("0.0~20250106.0") != release_of("release-20250106.0")
    assert "--release 20240729.0" in how_to_get(DEBIANS)
    assert "BERTH_RUNSC" in how_to_get("release-20260817.0-70-g3c5eee17d")


@pytest.mark.parametrize(
    ("version", "today", "amx", "expected"),
    [
        (DEBIANS, date(2026, 12, 1), False, ["epoll", "age"]),
        (DEBIANS, date(2026, 12, 1), True, ["epoll", "age", "amx"]),
        ("release-20260330.0", date(2026, 12, 1), True, ["amx"]),
        ("release-20260817.0", date(2027, 8, 17), True, []),
        ("release-20260817.0", date(2027, 8, 18), True, ["age"]),
        ("VERSION_MISSING", date(2030, 1, 1), True, []),
    ],
)
def test_the_risks_of_a_release(tmp_path, monkeypatch, version, today, amx, expected):
    monkeypatch.setattr(risks, "has_amx", lambda: amx)
    assert list(risks.risks_of(runsc.describe(pretend_runsc(tmp_path / "runsc", version)), today)) == expected


def test_the_doctor_refuses_an_old_runsc_with_the_reason(lib):
    pretend_runsc(lib / "runsc", "0.0~20221219.0")
    findings = msgspec.to_builtins(examine())
    (check,) = (check for check in findings["checks"] if check["name"] == "runsc")
    assert (findings["runsc"], findings["gvisor"], check["ok"]) == (None, False, False)
    assert "20221219" in check["detail"]
    assert "berth setup" in check["mend"]


def test_without_runsc_there_is_the_process_runtime_and_a_reason(lib, tmp_path):
    runtimes, reasons = open_runtimes(home := NodeHome("0123abcd", tmp_path), CpuAssigner(), Disks(home), None)
    assert runtimes.keys() - {RuntimeName.PODMAN} == {RuntimeName.PROCESS}
    assert "root" in reasons[RuntimeName.GVISOR]

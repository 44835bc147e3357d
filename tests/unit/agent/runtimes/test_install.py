"""Finding runsc, installing it from a release server on loopback, and what the doctor says of it."""

import hashlib
import platform
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import msgspec
import pytest

from berth.agent.doctor import examine
from berth.agent.runtimes.available import open_runtimes
from berth.agent.runtimes.base import Site
from berth.agent.runtimes.gvisor import install, runsc
from berth.agent.runtimes.pinner import Pinner
from berth.model.errors import BerthError
from berth.model.tasks import RuntimeName


def pretend_runsc(path, version="release-20240729.0", flags=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\ncase $1 in flags) echo "{flags}" >&2;; *) echo "runsc version {version}";; esac')
    path.chmod(0o755)
    return path


@pytest.fixture(autouse=True)
def target(tmp_path, monkeypatch):
    """A machine with no runsc, and where one would be installed on it."""
    monkeypatch.delenv("BERTH_RUNSC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setattr(runsc, "MACHINE_WIDE", tmp_path / "berth/runsc")
    return tmp_path / "berth/runsc"


@pytest.fixture
def release(tmp_path, monkeypatch):
    program = pretend_runsc(tmp_path / "release" / platform.machine() / "runsc")
    program.with_suffix(".sha512").write_text(f"{hashlib.sha512(program.read_bytes()).hexdigest()}  runsc\n")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "release")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(install, "RELEASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(install, "debian_mirror", lambda: None)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield program
        server.shutdown()


def test_a_release_is_installed_once(release, target):
    said = []
    assert install.install_runsc(said.append) == target == runsc.find_runsc().path
    release.unlink()
    assert install.install_runsc(said.append) == target
    assert "already installed" in said[-1]
    assert list(target.parent.iterdir()) == [target]


def test_a_download_that_does_not_match_its_checksum_is_never_run(release, target, tmp_path):
    release.write_text(f"#!/bin/sh\n: >{tmp_path}/ran")
    with pytest.raises(BerthError, match="does not match its checksum"):
        install.install_runsc(print)
    assert (list(target.parent.iterdir()), (tmp_path / "ran").exists()) == ([], False)


def test_a_failed_download_says_what_else_to_do(release):
    release.unlink()
    with pytest.raises(BerthError, match=r"404.*BERTH_RUNSC"):
        install.install_runsc(print)


def test_an_old_installation_is_replaced(release, target):
    pretend_runsc(target, "0.0~20221219.0")
    assert runsc.describe(install.install_runsc(print)).version == "release-20240729.0"


def test_an_unsigned_archive_is_not_trusted_and_the_release_is_used_instead(release, target, tmp_path, monkeypatch):
    if install.missing_tools(["apt-get"]):
        pytest.skip("needs apt")
    suite = tmp_path / "release/dists" / install.DEBIAN_SUITE
    suite.mkdir(parents=True)
    (suite / "Release").write_text(f"Codename: {install.DEBIAN_SUITE}\nComponents: main\n")
    monkeypatch.setattr(install, "debian_mirror", lambda: install.RELEASE_URL)
    said = []
    assert install.install_runsc(said.append).read_bytes() == release.read_bytes()
    assert "is not signed" in said[1]


def test_the_variable_comes_before_the_installed_one_and_that_before_the_path(target, tmp_path, monkeypatch):
    assert pretend_runsc(tmp_path / "bin/runsc") == runsc.find_runsc().path
    assert pretend_runsc(target) == runsc.find_runsc().path
    monkeypatch.setenv("BERTH_RUNSC", str(tmp_path / "mine"))
    with pytest.raises(BerthError, match=r"mine cannot be run.*BERTH_RUNSC"):
        runsc.find_runsc()
    assert pretend_runsc(tmp_path / "mine") == runsc.find_runsc().path


def test_a_flag_is_passed_only_to_a_release_that_knows_it(tmp_path):
    knowing = runsc.describe(pretend_runsc(tmp_path / "a", flags="  -net-disconnect-ok"))
    other = runsc.describe(pretend_runsc(tmp_path / "b", flags="  -network value"))
    assert set(knowing.flags) - set(other.flags) == {"--net-disconnect-ok=true"}
    assert "--platform=systrap" in other.flags


def test_the_doctor_refuses_an_old_runsc_with_the_reason(target):
    pretend_runsc(target, "0.0~20221219.0")
    findings = msgspec.to_builtins(examine())
    (check,) = (check for check in findings["checks"] if check["name"] == "runsc")
    assert (findings["runsc"], findings["gvisor"], check["ok"]) == (None, False, False)
    assert "20221219" in check["detail"]
    assert "berth setup" in check["mend"]


def test_without_runsc_there_is_the_process_runtime_and_a_reason(tmp_path):
    runtimes, reasons = open_runtimes(Site("0123abcd", tmp_path), Pinner())
    assert runtimes.keys() - {RuntimeName.PODMAN} == {RuntimeName.PROCESS}
    assert "root" in reasons[RuntimeName.GVISOR]

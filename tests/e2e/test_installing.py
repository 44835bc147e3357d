"""From a wheel and from a git URL, with no extras, as root and not, `berth demo` runs the main job."""

import shutil
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from zipfile import ZipFile

import pytest

from tests.e2e.harness.installations import CHECKOUT, Release, User

NEEDS_AN_EXTRA = {
    "kubernetes": ["kubernetes", "run"],
    "mcp": ["mcp"],
    "postgres": ["server", "--port", "0", "--database", "postgresql://127.0.0.1:1/berth"],
    "s3": ["server", "--port", "0", "--snapshots", "s3://bucket/prefix"],
    "stream": ["stream", "run", CHECKOUT / "examples/error_rate.py"],
}


@pytest.fixture(scope="module")
def outside():
    with tempfile.TemporaryDirectory(prefix="berth-install-") as folder:  # pytest's own are closed to other users.
        Path(folder).chmod(0o755)
        yield Path(folder)


@pytest.fixture(scope="module")
def release(outside):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    return Release(outside)


@pytest.fixture(scope="module")
def has_the_wheel(outside, release):
    user = User(outside / "wheel", release)
    user.install(release.wheel)
    return user


def processes_in(folder):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "cwd").readlink().is_relative_to(folder):
                found.append(process.name)
    return found


def run_demo(user, *flags):
    """What the demo prints. It must leave neither a file nor a process."""
    before = set(user.temporary.iterdir())
    output = user.berth("demo", *flags)
    for claim in ("c1 is Crashed (RestoreFailed)", "Nothing is stuck", "berth up"):
        assert claim in output
    assert "demo --manifest | " in output, "the steps to go on with must not need examples/"
    assert "Traceback" not in output
    assert set(user.temporary.iterdir()) == before
    assert processes_in(user.home) == []
    return output


@pytest.mark.gvisor
@pytest.mark.slow
def test_from_the_wheel_the_demo_runs_on_gvisor(has_the_wheel):
    output = run_demo(has_the_wheel)

    assert "all 50 kept their own count" in output
    assert "on gVisor" in output
    assert "Memory saved" in output
    assert "It has seen the old connection close" in output


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "actors"), [(["--actors=10"], 10), ([], 50)])
def test_from_a_git_url_the_demo_runs_without_root_and_says_what_is_lost(outside, release, flags, actors):
    user = User(outside / f"git-{actors}", release, unprivileged=True)
    user.install(f"git+{release.repository.as_uri()}")

    output = run_demo(user, *flags)

    assert f"all {actors} kept their own count" in output
    assert "Sandboxes and containers need root" in output
    assert "What is lost" in output
    assert "To get gVisor" in output


def test_without_extras_every_command_loads_and_one_that_needs_an_extra_names_it(has_the_wheel):
    assert "completion" in has_the_wheel.berth("--help")
    for extra, command in NEEDS_AN_EXTRA.items():
        assert f"berth-orchestrator[{extra}]" in has_the_wheel.berth(*command, code=1).splitlines()[0]


def test_the_wheel_is_the_whole_package_and_the_sdist_the_whole_project(release):
    package = {name.removeprefix("src/") for name in release.files if name.startswith("src/")}
    with ZipFile(release.wheel) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == {
            name for name in package if not name.endswith("/ruff.toml")
        }

    with tarfile.open(release.sdist) as sdist:
        packed = {name.partition("/")[2] for name in sdist.getnames()}
    in_folders = {name for name in release.files if "/" in name and not name.startswith(".")}
    at_the_top = {"CHANGELOG.md", "CONTRIBUTING.md", "LICENSE", "README.md", "PKG-INFO"}
    at_the_top |= {".gitignore", "Makefile", "pyproject.toml", "requirements.lock"}
    assert packed == in_folders | at_the_top

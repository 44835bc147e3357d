"""What Berth tells Podman, for versions and hosts that the contract tests do not have."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berth.agent.host import HostError
from berth.agent.linux.cgroups import CgroupV1, CgroupV2
from berth.agent.runtimes.common import oci
from berth.agent.runtimes.podman import tool
from berth.agent.runtimes.podman.images import local_names
from berth.agent.runtimes.podman.network import PUBLISH, Flag, split_off_network
from berth.agent.runtimes.podman.options import may_relabel
from berth.agent.runtimes.podman.slirp import MAX_FORWARDS, Forward, forwards_in

V1, V2 = CgroupV1({"freezer": "/nowhere"}), CgroupV2({"freezer": "/nowhere"})
DIGEST = f"sha256:{'0' * 64}"


@pytest.mark.parametrize(
    ("says", "cgroups", "problem", "has_slirp"),
    [
        ("podman version 3.4.4", V2, "3.4 lacks", True),
        ("podman version 4.3.1", V1, None, True),
        ("podman version 5.10.0", V2, None, True),
        ("podman version 6.0.0-dev", V2, None, False),
        ("podman version 6.1.2", V1, "cgroup v1", False),
        ("no such thing", V2, "no version", True),
    ],
)
def test_a_version_is_judged_by_what_it_has(tmp_path, monkeypatch, says, cgroups, problem, has_slirp):
    (program := tmp_path / "podman").write_text(f"#!/bin/sh\necho {says}\n")
    program.chmod(0o755)
    monkeypatch.setattr(tool, "SYSTEM_PATH", str(tmp_path))
    found = tool.unsuitable(cgroups)
    assert problem in found[0] if problem else found is None
    assert tool.has_slirp() is has_slirp


@pytest.mark.parametrize(
    ("given_name", "meant"),
    [
        ("postgres:15", "docker.io/library/postgres:15"),
        ("docker:28-dind", "docker.io/library/docker:28-dind"),
        ("app.v2:1", "docker.io/library/app.v2:1"),
        (f"redis@{DIGEST}", f"docker.io/library/redis@{DIGEST}"),
        ("team/app", "docker.io/team/app"),
        *((each, each) for each in ("localhost/a", "hub:5000/a", "registry.example/a:1", "docker-archive:a.tar")),
    ],
)
def test_a_name_with_no_registry_is_docker_hubs(given_name, meant):
    assert oci.qualified(given_name) == meant
    assert local_names(given_name) == ([meant] if meant == given_name else [f"localhost/{given_name}", meant])


def test_an_id_is_looked_up_as_it_is():
    assert [local_names(each) for each in (DIGEST, "0123456789ab")] == [[DIGEST], ["0123456789ab"]]


def test_every_spelling_of_a_network_option_is_read():
    words = "-p 1:2 -p3:4 --privileged -p=5:6 --publish 7:8 -P --net host --dns=203.0.113.1 -w /a".split()  # noqa: SIM905
    flags, rest = split_off_network(words)
    published = " ".join(f"--publish={each}" for each in ("1:2", "3:4", "5:6", "7:8"))
    assert " ".join(map(str, flags)) == f"{published} --publish-all=true --network=host --dns=203.0.113.1"
    assert rest == ["--privileged", "-w", "/a"]


def test_published_ports_become_forwards():
    flags = [Flag(PUBLISH, each) for each in ("80:8080", "127.0.0.1:53-54:63-64/udp", "80:8080/tcp")]
    udp = [Forward("udp", "127.0.0.1", 53 + more, 63 + more) for more in (0, 1)]
    assert forwards_in(flags) == [Forward("tcp", "0.0.0.0", 80, 8080), *udp]


@pytest.mark.parametrize("option", ["-P", "-p80", "-p[::1]:1:2", "-p0:1", "-p1:70000", "-p1-3:1-2", "-p1-999:1-999"])
def test_a_port_that_cannot_be_forwarded_is_refused_with_the_mend(option):
    with pytest.raises(HostError, match="--network=bridge"):
        forwards_in(split_off_network([option])[0])


@settings(derandomize=True)
@given(st.lists(st.sampled_from([":", "-", "/udp", "0", "1", "80", "65535", "127.0.0.1", "٣"]), max_size=9))
def test_any_published_port_is_forwarded_or_refused(pieces):
    try:
        forwards = forwards_in([Flag(PUBLISH, "".join(pieces))])
    except HostError:
        return
    assert 0 < len(forwards) <= MAX_FORWARDS
    assert all(0 < port < 2**16 for each in forwards for port in (each.host_port, each.guest_port))


def test_only_folders_of_data_may_be_relabelled(tmp_path):
    (link := tmp_path / "link").symlink_to("/etc")
    data = ("/srv/data", "/data", "/home/me/project", "/mnt/disk", "/opt/app")
    others = ("/", "/etc/localtime", "/var/log/app", "/home/me", "/home/me/.ssh", "/srv/", "/srv/../usr", str(link))
    assert [each for each in (*data, *others) if may_relabel(each)] == list(data)

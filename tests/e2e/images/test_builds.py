"""`berth build` and `berth actor save`, with real sandboxes."""

import io
import shutil
import stat
import tarfile
from pathlib import Path

import pytest

from berth.model.errors import BerthError, Conflict, Forbidden, Invalid, NotFound, Unavailable
from tests.contract.layout import Layout
from tests.e2e.harness.waiting import eventually

pytestmark = [pytest.mark.gvisor, pytest.mark.slow]


@pytest.fixture
def context(tmp_path):
    def write(dockerfile, **files):
        (folder := tmp_path / "context").mkdir(exist_ok=True)
        for name, text in {"Dockerfile": dockerfile, **files}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return folder

    return write


def build(client, name, folder, **options):
    """Its log."""
    lines = []
    client.build(name, folder, on_line=lambda line: lines.append(line["text"]), **{"outbound": "deny"} | options)
    return lines


def manifest(kind, name, namespace="default", **spec):
    return {"apiVersion": "berth/v1", "kind": kind, "metadata": {"name": name, "namespace": namespace}, "spec": spec}


def template(name, image, namespace="default", **task):
    return manifest("ActorTemplate", name, namespace, warm=0, task={"image": image, "passive": True, **task})


def sh(actor, script):
    result = actor.exec(["sh", "-c", script])
    assert result.exit_code == 0, result
    return result.stdout.split()


def layers(machine):
    return list((machine.node_folder / "layers").glob("*"))


def leaves_nothing(cluster):
    cluster.clear()
    eventually(lambda: not any(layers(each) for each in cluster.machines if each.is_node))


ON_HOST = r"""
ARG BASE=host
FROM $BASE AS tools
RUN mkdir -p /out/bin && printf '#!/bin/sh\necho tool\n' >/out/bin/tool && chmod 4755 /out/bin/tool

FROM host
ARG WHO=nobody
ENV PATH=/opt/bin:$PATH \
    GREETING="hello $WHO"
COPY --from=tools /out/bin/ /opt/bin/
RUN rm /usr/bin/yes && rm -r /usr/share/doc && mkdir /usr/share/doc && echo mine >/usr/share/doc/only \
    && ln -s /etc/shadow /opt/link && echo one >/opt/a && ln /opt/a /opt/b && mkdir -p /gone/below /was/in \
    && echo 0000 >/opt/mapped && echo x >/was/in/file && chmod 4755 /opt/bin/tool; sleep 1000 &
RUN <<END
set -e
rm -r /gone
mv /was /is
! pgrep -x sleep
python3 -c 'import mmap; f = open("/opt/mapped", "r+b"); mmap.mmap(f.fileno(), 0)[:4] = b"1111"'
END
USER user
WORKDIR /srv/site
COPY --chown=user src *.txt ./
ADD pack.tgz unpacked/
RUN id -un >whoami
CMD ["sh", "-c", "cat whoami notes.txt; tool"]
"""


def test_a_dockerfile_on_the_host_is_built_cached_run_and_rebuilt(berth, context):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("inner/empty"))
    files = {"src/main.py": "main", "src/junk.pyc": "", "notes.txt": "first\n", ".dockerignore": "**/*.pyc"}
    folder = context(ON_HOST, **files, **{"pack.tgz": packed.getvalue()})
    said = berth.cli("build", "-t", "site", "--outbound", "deny", "--build-arg", "WHO=you", folder)
    assert "Dockerfile:25: RUN id -un >whoami" in said.stderr
    assert "Ready" in berth.cli("get", "images").stdout

    berth.apply(template("site", "built:site"), manifest("Job", "show", task={"image": "built:site"}))
    first = berth.client.actors.create("first", template="site")
    assert sh(first, "echo $GREETING; id -un; pwd; tool; cat /opt/mapped /is/in/file") == [
        *("hello", "you", "user", "/srv/site", "tool", "1111", "x")
    ]
    assert sh(first, "find . -type f | sort") == ["./main.py", "./notes.txt", "./unpacked/inner/empty", "./whoami"]
    assert sh(first, "stat -c %U . main.py unpacked; stat -c %h /opt/a") == ["user", "user", "root", "2"]
    assert sh(first, "ls /usr/share/doc; for f in /usr/bin/yes /gone /was /out; do ! test -e $f; done") == ["only"]
    berth.wait("job", "show", "Succeeded")
    assert berth.logs("job", "show").split() == ["user", "first", "tool"]
    assert Path("/usr/bin/yes").exists()
    on_node = [path.lstat() for layer in layers(berth.node) for path in layer.rglob("*")]
    assert not any(stat.S_ISREG(each.st_mode) and each.st_mode & stat.S_ISUID for each in on_node)

    version = berth.status("image", "site")["version"]
    assert build(berth.client, "site", folder, arguments={"WHO": "you"}).count("Cached.") == 8
    assert berth.status("image", "site")["version"] == version

    (folder / "notes.txt").write_text("second\n")
    assert build(berth.client, "site", folder, arguments={"WHO": "you"}).count("Cached.") == 5
    second = berth.client.actors.create("second", template="site")
    assert sh(second, "cat notes.txt /opt/mapped; ls /usr/share/doc") == ["second", "1111", "only"]
    with pytest.raises(Conflict, match='is used by ActorTemplate "site"'):
        berth.client.delete("image", "site")
    berth.delete("template", "site")
    berth.client.delete("image", "site")
    first.exec(["sh", "-c", "tail -f notes.txt /opt/bin/tool >/dev/null 2>&1 &"])
    first.suspend()
    assert sh(first, "cat notes.txt; pgrep -c tail") == ["first", "1"]
    leaves_nothing(berth)


def test_an_oci_base_keeps_its_settings_and_takes_the_power_that_it_always_did(berth, context, tmp_path):
    if not all(map(shutil.which, ("busybox", "skopeo", "umoci"))):
        pytest.skip("busybox, skopeo and umoci are needed")
    (layout := Layout(tmp_path)).build("first")
    steps = "USER 0\nRUN busybox --install -s /bin && mkdir -p /data/sub && ln -s /etc /data/out && rm /bin/wget\n"
    folder = context(f'FROM "{layout.reference}"\n{steps}')
    with pytest.raises(BerthError, match="power over the host"):
        build(berth.client_with(berth.token("editor", "default")), "box", folder)
    build(berth.client, "box", folder)
    build(berth.client, "more", context("FROM built:box\nRUN rm -r /data/sub && echo $MODE >/data/g\nUSER app"))

    berth.apply(template("more", "built:more", volumes=[{"path": "/data", "size": "16Mi"}]))
    actor = berth.client.actors.create("a", template="more")
    assert sh(actor, "ls /data; cat /data/g; pwd; id -G; ! test -e /bin/wget") == [
        "g",
        "out",
        "image",
        "/srv",
        "1235",
        "29",
    ]
    assert berth.status("image", "more")["digest"] == layout.digest
    leaves_nothing(berth)


def test_a_saved_actor_is_a_template_with_its_files_and_its_volumes_files(berth):
    files = {"/etc/kept": "given", "/etc/edited": "given"}
    berth.apply(template("box", "host", files=files, volumes=[{"path": "/root", "size": "16Mi"}]))
    actor = berth.client.actors.create("a", template="box")
    sh(actor, "echo home >/root/note; echo layer >/opt-note; echo edited >/etc/edited; rm /usr/bin/yes")
    actor.suspend()
    berth.cli("actor", "save", "a", "--template", "saved")

    copy = berth.client.actors.create("b", template="saved")
    assert sh(copy, "cat /root/note /opt-note /etc/edited /etc/kept; ! test -e /usr/bin/yes") == [
        *("home", "layer", "edited", "given")
    ]
    sh(copy, "rm /root/note; echo again >/opt-note")
    copy.save("saved")
    again = berth.client.actors.create("c", template="saved")
    assert sh(again, "cat /opt-note; python3 -c 'print(1)'; ! test -e /root/note -o -e /usr/bin/yes") == ["again", "1"]
    leaves_nothing(berth)


def test_a_build_that_fails_is_cancelled_or_runs_late_says_why_and_leaves_only_its_cache(berth, context):
    folder = context("FROM host\nRUN touch /a\nRUN echo it went wrong >&2; exit 3\n")
    failed = berth.cli("build", "-t", "bad", "--outbound", "deny", folder, code=1).stderr
    assert "Dockerfile:3: RUN echo it went wrong >&2; exit 3\n  The command exited with 3.\n  it went wrong" in failed
    assert "exited with 3" in berth.cli("why", "image", "bad").stdout
    with pytest.raises(Invalid, match="has no image built:bad"):
        berth.apply(template("bad", "built:bad"))
    with pytest.raises(BerthError, match="There is no 'absent'"):
        build(berth.client, "bad", context("FROM host\nRUN touch /a\nCOPY absent /"))
    with pytest.raises(BerthError, match="taken more than"):
        build(berth.client, "bad", context("FROM host\nRUN sleep 1000"), timeout_s=3)

    building = berth.meanwhile(build, berth.client, "bad", context("FROM host\nRUN sleep 45"))
    eventually(lambda: "RUN sleep 45" in berth.status("image", "bad")["message"])
    berth.client.delete("image", "bad")
    with pytest.raises(BerthError, match="was deleted while"):
        building.result()
    eventually(lambda: not berth.names("actor") and not berth.names("template"))
    leaves_nothing(berth)


def test_an_image_is_its_namespaces_alone_and_changes_no_task_that_has_more_power(berth, context, tmp_path):
    folder = context("FROM host\nRUN touch /a")
    build(berth.client, "mine", folder)
    version = berth.status("image", "mine")["version"]
    other = berth.client_with(berth.token("editor", "other"))
    with pytest.raises(Invalid, match="has no image"):
        other.apply([template("t", f"built:mine@{version}", "other")])
    with pytest.raises(Forbidden):
        build(other, "mine", folder)
    assert "Cached." not in build(other, "mine", folder, namespace="other")

    task = {"image": "built:mine", "command": ["sleep", "1000"], "mounts": [{"host": str(tmp_path), "path": "/m"}]}
    berth.apply(manifest("Service", "powerful", replicas=0, task=task))
    with pytest.raises(BerthError, match="a host's folder"):
        build(berth.client_with(berth.token("editor", "default")), "mine", folder)
    leaves_nothing(berth)


def test_an_image_outlasts_a_killed_server_reaches_another_node_and_comes_back_from_a_backup(
    cluster, context, tmp_path
):
    server, first = cluster.server(), cluster.agent("n1")
    build(cluster.client, "app", context("FROM host\nRUN echo built >/note"))
    building = cluster.meanwhile(build, cluster.client, "app", context("FROM host\nRUN touch /b\nRUN sleep 1000"))
    eventually(lambda: "RUN sleep" in (cluster.status("image", "app")["message"] or ""))
    server.kill()
    server.start()
    with pytest.raises((NotFound, Unavailable)):
        building.result()
    eventually(lambda: not cluster.names("actor") and not cluster.names("template"))
    assert "server stopped" in cluster.status("image", "app")["message"]
    cluster.check()

    cluster.cli("backup", file := tmp_path / "backup")
    first.terminate()
    server.terminate()
    shutil.rmtree(server.folder)
    cluster.cli("restore", file)
    server.start()
    eventually(lambda: cluster.api("POST", "/v1/restore/confirm")[0] == 200)
    cluster.client.delete("node", "n1", force=True)
    cluster.machines.remove(first)
    cluster.agent("n2")
    cluster.apply(template("app", "built:app"))
    assert sh(cluster.client.actors.create("a", template="app"), "cat /note") == ["built"]
    leaves_nothing(cluster)

"""OCI images, built here from a static busybox, from a folder and from a registry on loopback."""

import asyncio
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from berth.model.api.status import Reason
from berth.model.attempts import ActorLaunch

pytestmark = pytest.mark.gvisor

SERVER = ("httpd", "-f", "-p", "$(PORT)", "-h", "/srv")


@pytest.fixture
def registry(layout, tmp_path, monkeypatch):
    """Serves the layout as `reference`, and notes each request."""

    class Pull(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            name = self.path.rpartition("/")[2]
            blob = layout.path / "blobs" / (layout.digest if name == "v1" else name).replace(":", "/")
            body = blob.read_bytes() if blob.is_file() else b"{}"
            self.send_response(200 if blob.exists() else 404)
            self.send_header("Content-Type", "application/vnd.oci.image.manifest.v1+json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Pull) as server:
        place = f"127.0.0.1:{server.server_port}"
        server.requests, server.reference = [], f"{place}/app:v1"
        settings = tmp_path / ".config/containers/registries.conf"
        settings.parent.mkdir(parents=True)
        settings.write_text(f'[[registry]]\nlocation = "{place}"\ninsecure = true\n')
        monkeypatch.setenv("HOME", str(tmp_path))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def unpacked(node):
    return sorted(path.name.replace("-", ":") for path in (node.home.folder / "gvisor/images").iterdir())


async def test_files_follow_the_images_links_but_never_out_of_it(gvisor, layout):
    files = {"/bin/show": "#!/bin/sh\ncat /outside/note here index.html", "/outside/note": "a ", "here": "b "}
    assert (await gvisor.run("show", image=f"oci:{layout.path}", files=files))[1] == "a b first"
    assert not (layout.folder / "note").exists()
    assert (await gvisor.run("cat", "here", image=layout.reference))[0].code == 1


async def test_an_image_with_zstd_layers_runs(gvisor, layout):
    packed = f"oci:{layout.folder}/packed:v1"
    await asyncio.to_thread(
        subprocess.run, ["skopeo", "copy", "--dest-compress-format=zstd", layout.reference, packed], check=True
    )
    assert any(b"tar+zstd" in blob.read_bytes() for blob in layout.folder.glob("packed/blobs/*/*"))
    assert (await gvisor.run("cat", "index.html", image=packed))[1] == "first"


async def test_a_pinned_digest_wins_over_a_moved_tag(gvisor, layout):
    pinned = ActorLaunch(name="a", revision="r1", image=layout.digest)
    layout.build("second")
    assert (await gvisor.run("cat", "index.html", image=layout.reference, actor=pinned))[1] == "first"
    assert (await gvisor.run("cat", "index.html", image=layout.reference))[1] == "second"


async def test_a_snapshots_image_is_kept_while_wanted_and_missed_once_gone(gvisor, layout):
    def launch(restore):
        actor = ActorLaunch(name="a", revision="r1", restore=restore)
        return gvisor.launch(*SERVER, image=layout.reference, actor=actor)

    actor = await gvisor.start(launch(None))
    await gvisor.listening(actor)
    await gvisor.runtime.retain(set())
    snapshot = await gvisor.suspend(actor)
    assert unpacked(gvisor) == [snapshot.needs.image] == [layout.digest]

    shutil.rmtree(layout.path)
    await gvisor.runtime.retain({snapshot.needs.image})
    actor = await gvisor.start(launch(snapshot))
    async with gvisor.connection(actor) as (reader, writer):
        writer.write(b"GET / HTTP/1.0\r\n\r\n")
        assert (await reader.read()).endswith(b"first")

    await gvisor.runtime.destroy(actor)
    await gvisor.runtime.retain(set())
    assert unpacked(gvisor) == []
    assert (await gvisor.refusal(launch(snapshot))).reason is Reason.SNAPSHOT_UNFIT


async def test_an_image_is_pulled_from_a_registry_once(gvisor, layout, registry):
    runs = await asyncio.gather(*(gvisor.run("cat", "index.html", image=registry.reference) for _ in range(2)))
    assert [output for _, output in runs] == ["first", "first"]
    blobs = [path for path in registry.requests if "/blobs/" in path]
    assert len(blobs) == len(set(blobs)) > 0
    assert unpacked(gvisor) == [layout.digest]


async def test_an_image_that_does_not_exist_is_the_tasks_fault(gvisor, layout, registry):
    for image, sign in (
        (f"oci:{layout.path}:v2", "Its tags are: v1"),
        (f"oci:{layout.folder}", "not an OCI layout"),
        (registry.reference.replace(":v1", ":v2"), "skopeo says"),
    ):
        error = await gvisor.refusal(gvisor.launch("true", image=image))
        assert (error.reason, sign in str(error)) == (Reason.START_FAILED, True)

"""What gVisor and Podman both do with an OCI image, from a folder and from a real registry that wants a password."""

import asyncio
import base64
import json
import os
import shutil
import socket
import subprocess
from secrets import token_hex

import pytest
from msgspec.structs import replace

from berth.model.api.status import Reason
from berth.model.attempts import ActorLaunch, Secrets
from tests.contract.node import eventually, free_port


@pytest.fixture
async def registry(layout, tmp_path, monkeypatch):
    """The reference of the layout's image, the credential without which it cannot be pulled, and a way to stop it."""
    if missing := [tool for tool in ("docker-registry", "htpasswd") if not shutil.which(tool)]:
        pytest.skip(f"not installed: {', '.join(missing)}")
    port, password = free_port(), f"p: '{token_hex(8)}"
    settings = tmp_path / ".config/containers/registries.conf"
    settings.parent.mkdir(parents=True)
    settings.write_text(f'[[registry]]\nlocation = "127.0.0.1:{port}"\ninsecure = true\n')
    monkeypatch.setenv("HOME", str(tmp_path))
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(tmp_path / "registry")}},
        "http": {"addr": f"127.0.0.1:{port}"},
        "auth": {"htpasswd": {"realm": "test", "path": str(tmp_path / "htpasswd")}},
    }
    (tmp_path / "registry.yml").write_text(json.dumps(config))
    await succeed("htpasswd", "-Bbc", tmp_path / "htpasswd", "me", password)
    server = await asyncio.create_subprocess_exec(
        "docker-registry", "serve", tmp_path / "registry.yml", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )

    async def stop():
        if server.returncode is None:
            server.kill()
        await server.wait()

    try:
        await eventually(lambda: is_open(port))
        reference = f"127.0.0.1:{port}/app:v1"
        await succeed("skopeo", "copy", f"--dest-creds=me:{password}", layout.reference, f"docker://{reference}")
        yield reference, {"username": "me", "password": password}, stop
    finally:
        await stop()


async def succeed(*command):
    await asyncio.to_thread(subprocess.run, command, check=True, capture_output=True)


def is_open(port):
    with socket.socket() as caller:
        return caller.connect_ex(("127.0.0.1", port)) == 0


async def test_an_images_environment_folder_user_and_command_apply(boxed, layout):
    ending, output = await boxed.run(image=layout.reference, env={"MODE": "task"})
    assert (ending.code, output) == (0, "image task /srv 1000 2000\n")


async def test_a_command_replaces_the_entrypoint_and_sees_the_images_variables_and_its_files(boxed, layout):
    files = {"/etc/deep/$(FROM)": "no", "image": "a ", "/etc/note": "b "}
    ending, output = await boxed.run("cat", "$(FROM)", "/etc/note", "index.html", image=layout.reference, files=files)
    assert (ending.code, output) == (0, "a b first")


async def test_a_user_is_named_as_the_image_knows_it(boxed, layout):
    _, output = await boxed.run("sh", "-c", "id -u; id -G", image=layout.reference, user="app")
    assert output.split() == ["1234", "1235", "29"]


async def test_a_private_image_needs_its_credential_which_is_then_nowhere(boxed, registry, monkeypatch):
    reference, credential, _ = registry
    spawned, posix_spawn = [], os.posix_spawn
    monkeypatch.setattr(os, "posix_spawn", lambda *all_, **more: spawned.append(all_[1]) or posix_spawn(*all_, **more))
    for wrong in ({}, credential | {"password": "guess"}):
        error = await boxed.refusal(boxed.launch("true", image=reference, secrets=Secrets(registry=wrong)))
        assert (error.reason, "unauthorized" in str(error) or "authentication" in str(error)) == (
            Reason.START_FAILED,
            True,
        )
    _, output = await boxed.run("cat", "index.html", image=reference, secrets=Secrets(registry=credential))
    assert output == "first"
    encoded = base64.b64encode(f"me:{credential['password']}".encode())
    assert credential["password"][4:] not in repr(spawned)
    assert not [path for path in boxed.home.folder.rglob("*") if path.is_file() and encoded in path.read_bytes()]


async def test_a_private_image_that_a_node_has_needs_its_credential_and_not_its_registry(boxed, layout, registry):
    tag, credential, stop_registry = registry
    reference, wrong = tag.replace(":v1", f"@{layout.digest}"), credential | {"password": "guess"}

    def launch(image, login, owner="theirs", **options):
        return replace(
            boxed.launch("cat", "index.html", image=image, secrets=Secrets(registry=login), **options), owner=owner
        )

    async def runs(launch):
        await boxed.runtime.wait(await boxed.start(launch))
        return boxed.log(launch.attempt) == "first"

    assert await runs(launch(tag, credential, "mine"))
    elsewhere = reference.replace("/app@", "/other@")
    for image, login in ((tag, {}), (reference, {}), (reference, wrong), (elsewhere, {})):
        assert (await boxed.refusal(launch(image, login))).reason is Reason.START_FAILED
    if boxed.flavor == "gvisor":  # Podman knows the image by its digest alone, and so by this credential's repository.
        assert (await boxed.refusal(launch(elsewhere, credential))).reason is Reason.START_FAILED

    await stop_registry()
    await boxed.restart()
    assert await runs(launch(reference, credential, "another"))
    assert await runs(launch(reference, wrong, "mine"))  # Its Secret has been rotated.
    assert (await boxed.refusal(launch(reference, {}, "mine"))).reason is Reason.START_FAILED
    if boxed.flavor == "gvisor":  # As at a wake.
        assert await runs(launch(tag, wrong, actor=ActorLaunch(name="a", revision="r1", image=layout.digest)))

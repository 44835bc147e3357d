"""Sandboxed actors that keep only a folder, and those that are given the API."""

import os

import pytest
from msgspec.structs import replace

from berth.agent.host import HostError
from berth.model.api.status import Reason
from berth.model.attempts import ActorLaunch, RestoreNeeds, Secrets
from berth.model.runtimes import RuntimeName
from berth.model.spec.tasks import ApiAccess
from tests.contract.guest import Guest, passive, serving
from tests.contract.node import small_disk
from tests.contract.test_gvisor import full_pool

pytestmark = pytest.mark.gvisor


async def test_only_the_folder_comes_back_with_its_owners_modes_and_links(gvisor, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "private").write_text("the host's")
    golden = await gvisor.suspend((await serving(gvisor, durable="/app")).attempt)
    assert golden.needs == RestoreNeeds(runtime=RuntimeName.GVISOR)
    spares = await full_pool(gvisor)

    guest = await serving(gvisor, golden, durable="/app")
    assert any((spare / "attempt").is_symlink() for spare in spares)
    await gvisor.listening(guest.attempt)
    await gvisor.ask(guest.attempt, "memory.append(1)")
    await guest.says(
        f"echo lost >/tmp/note; mkdir d; echo kept >d/f; ln d/f hard; ln -s {outside} out; printf x >$(printf '\\377');"
        "truncate -s 1G sparse; chown 12:34 d/f; chmod 4750 d/f; chmod 500 d; chmod 751 .; echo '# edited' >>actor.py"
    )
    describe = "stat -c '%N %a %u:%g %h %F' . * d/f; cat hard; tail -1 actor.py"
    before = await guest.says(describe)
    snapshot = await gvisor.suspend(guest.attempt)
    archive = (gvisor.snapshots.folder(snapshot.id) / "durable.tar").read_bytes()
    assert (len(archive) < 1 << 20, b"the host's" in archive) == (True, False)

    guest = await serving(gvisor, snapshot, durable="/app")
    assert await guest.says(describe) == before
    assert await guest.refusal("GET", "/files", path="/tmp/note") == "NotFound"
    await gvisor.listening(guest.attempt)
    assert await gvisor.ask(guest.attempt, "memory") == []
    await gvisor.runtime.destroy(guest.attempt)
    assert [path.name for path in outside.iterdir()] == ["private"]


@pytest.mark.slow
async def test_the_folder_starts_with_the_images_files_and_outlasts_the_image(gvisor, layout):
    guest = await passive(gvisor, image=layout.reference, user="0", durable="/srv", files={"given": "file "})
    await guest.says("echo written >mine")
    snapshot = await gvisor.suspend(guest.attempt)
    guest = await passive(gvisor, snapshot, durable="/srv")
    assert await guest.says("cd /srv; cat given index.html mine; python3 -S -c 'print(1)'") == "file firstwritten\n1\n"


async def test_a_snapshot_that_fails_or_could_not_be_unpacked_is_refused_and_the_actor_runs_on(gvisor):
    guest = await passive(gvisor, durable="/app")
    await guest.call("PUT", "/files", os.urandom(2 << 20), path="big")
    with small_disk(gvisor.home.snapshots, "1m"), pytest.raises(HostError, match=r"(?i)no space left|wrote only"):
        await gvisor.runtime.checkpoint(guest.attempt, "too-big")
    await guest.says(["mkdir", "-p", "/".join(["d" * 200] * 16)])
    with pytest.raises(HostError, match="longer than"):
        await gvisor.runtime.checkpoint(guest.attempt, "too-deep")
    assert (list(gvisor.snapshots.ids()), await guest.says("echo on")) == ([], "on\n")


async def test_a_snapshot_of_the_other_sort_is_unfit(gvisor):
    for taken_with, woken_with in (("/app", None), (None, "/app")):
        snapshot = await gvisor.suspend((await passive(gvisor, durable=taken_with)).attempt)
        error = await gvisor.refusal(gvisor.actor_launch("a", snapshot, durable=woken_with))
        assert (error.reason, "durable folder" in str(error)) == (Reason.SNAPSHOT_UNFIT, True)


async def test_each_attempt_finds_its_own_token_in_a_file_and_still_gets_a_spare(gvisor):
    async def start(token, restore=None):
        actor, secrets = ActorLaunch(name="a", revision="r", restore=restore), Secrets(env={"BERTH_TOKEN": token})
        env = {"BERTH_SERVER": "https://127.0.0.1:20001"}
        launch = gvisor.launch(actor=actor, passive=True, api=ApiAccess(), secrets=secrets, env=env)
        return Guest(gvisor, await gvisor.start(replace(launch, forwarded_ports=(20001,))))

    golden = await gvisor.suspend((await start("golden-token")).attempt)
    assert not any(b"golden-token" in file.read_bytes() for file in gvisor.snapshots.folder(golden.id).iterdir())
    spares = await full_pool(gvisor)
    guest = await start("own-token", golden)
    assert any((spare / "attempt").is_symlink() for spare in spares)
    told = await guest.says("cat /run/berth/token /run/berth/server; echo $BERTH_TOKEN $BERTH_SERVER")
    assert told == "own-tokenhttps://198.19.0.1:20001\n"

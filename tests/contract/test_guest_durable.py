"""Sandboxed actors that keep only a folder, and those that are given the API."""

import pytest
from msgspec.structs import replace

from berth.agent.linux.spawn import run
from berth.model.api.status import Reason
from berth.model.attempts import ActorLaunch, Attachment, RestoreNeeds, Secrets
from berth.model.runtimes import RuntimeName
from berth.model.spec.tasks import ApiAccess
from tests.contract.guest import Guest, passive, serving
from tests.contract.test_gvisor import full_pool

pytestmark = pytest.mark.gvisor


async def test_only_the_folder_comes_back(gvisor):
    guest = await serving(gvisor, durable="/app")
    await gvisor.ask(guest.attempt, "memory.append(1), shell('echo lost >/tmp/note; echo kept >note')")
    snapshot = await gvisor.suspend(guest.attempt)
    assert (snapshot.needs, snapshot.size_bytes) == (RestoreNeeds(runtime=RuntimeName.GVISOR), 0)
    spares = await full_pool(gvisor)

    guest = await serving(gvisor, snapshot, durable="/app")
    assert any((spare / "attempt").is_symlink() for spare in spares)
    await gvisor.listening(guest.attempt)
    found = await gvisor.ask(guest.attempt, "memory, sorted(os.listdir()), os.path.exists('/tmp/note')")
    assert found == ([], ["actor.py", "note"], False)


async def test_a_folder_of_the_first_release_fills_the_new_volume_once(gvisor, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    old = (await passive(gvisor, durable="/app", disks=[Attachment(name="app", disk="old", size_bytes=None)])).attempt
    (folder := gvisor.runtime._attempts[old].folder / "durable").mkdir()
    script = f"mkdir d; echo kept >d/f; ln d/f hard; ln -s {outside} out; truncate -s 1G sparse; chown 12:34 d/f;"
    describe = "stat -c '%n %a %u:%g %h %F' . * d/f; cat hard"
    before = await run("sh", "-c", f"{script} chmod 4750 d/f; chmod 751 .; {describe}", folder=folder)
    snapshot = await gvisor.suspend(old)

    guest = await passive(gvisor, snapshot, durable="/app")
    assert await guest.says(describe) == before.output
    await guest.says("echo newer >hard")
    await gvisor.destroy(guest.attempt)

    assert await (await passive(gvisor, snapshot, durable="/app")).says("cat d/f") == "newer\n"
    assert not any(outside.iterdir())


@pytest.mark.slow
async def test_the_folder_starts_with_the_images_files_and_outlasts_the_image(gvisor, layout):
    guest = await passive(gvisor, image=layout.reference, user="0", durable="/srv", files={"given": "file "})
    await guest.says("echo written >mine")
    snapshot = await gvisor.suspend(guest.attempt)
    guest = await passive(gvisor, snapshot, durable="/srv")
    assert await guest.says("cd /srv; cat given index.html mine; python3 -S -c 'print(1)'") == "file firstwritten\n1\n"


async def test_a_snapshot_of_the_other_sort_is_unfit(gvisor):
    for taken_with, woken_with in (("/app", None), (None, "/app")):
        snapshot = await gvisor.suspend((await passive(gvisor, durable=taken_with)).attempt)
        error = await gvisor.refusal(gvisor.actor_launch("woken", snapshot, durable=woken_with))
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

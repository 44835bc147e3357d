"""A sandbox is suspended and saved although it uses files that have been deleted from a volume."""

import pytest

from berth.agent.host import HostError
from berth.agent.runtimes.gvisor.releases.runsc import find_runsc
from tests.contract.guest import passive
from tests.contract.test_saves import save
from tests.contract.test_volumes import volume

pytestmark = pytest.mark.gvisor

HOLD = """
import mmap, tempfile
os.chdir("/data")
temporary = tempfile.TemporaryFile(dir=".", buffering=0)
temporary.write(b"0123456789")
temporary.seek(4)
child = subprocess.Popen("read _; head -c 2 <&2", shell=True, stdin=-1, stdout=-1, stderr=temporary)
shared, private = (mmap.mmap(temporary.fileno(), 0, flags) for flags in (mmap.MAP_SHARED, mmap.MAP_PRIVATE))
private[0:1] = b"p"
log = open("log", "ab", buffering=0)
log.write(b"old")
Path("new").write_text("its successor")
os.rename("new", "log")
linked = open("draft", "wb", buffering=0)
os.link("draft", "final")
os.unlink("draft")
os.mkdir("gone")
folder = os.open("gone", os.O_RDONLY)
os.chdir("gone")
os.rmdir("../gone")
"""


async def test_open_and_mapped_files_keep_their_contents_their_offsets_and_what_they_share(gvisor):
    actor = await gvisor.actor(**volume(gvisor))
    await gvisor.ask(actor, f"exec({HOLD!r}, vars(__import__('__main__')))")

    for _ in range(2):
        actor = await gvisor.actor("a", await gvisor.suspend(actor), **volume(gvisor, required=True))

    assert await gvisor.ask(actor, "child.communicate(b'\\n')[0], temporary.read(2)") == (b"45", b"67")
    assert await gvisor.ask(actor, "shared.write(b's'), os.pread(temporary.fileno(), 99, 0)") == (1, b"s123456789")
    assert await gvisor.ask(actor, "private[:], log.write(b'er'), log.tell()") == (b"p123456789", 2, 5)
    assert await gvisor.ask(actor, "shell('cd /data; ls -A; cat log')") == "final\nlog\nits successor"
    if not find_runsc().is_at_least("20250331"):
        assert await gvisor.ask(actor, "linked.write(b'late'), Path('/data/final').read_text()") == (4, "late")


async def test_a_program_that_has_been_deleted_runs_on_through_a_save_and_a_suspend(gvisor):
    box = await passive(gvisor, user="nobody", **volume(gvisor))
    await box.says("cp /bin/cat /data/program")
    await box.run(["/data/program"], id="it", background=True, stdin=True)
    await box.says("rm /data/program")

    await save(gvisor, box.attempt, "saved")
    box = await passive(gvisor, await gvisor.suspend(box.attempt), user="nobody", **volume(gvisor, required=True))

    await box.feed("it", b"still here", close=True)
    ran = await box.output("it")
    assert (ran.code, ran.out) == (0, b"still here")


async def test_a_deleted_pipe_is_named_and_the_task_runs_on(gvisor):
    actor = await gvisor.actor(**volume(gvisor))
    await gvisor.ask(actor, "os.mkfifo('/data/pipe'), os.open('/data/pipe', os.O_RDWR), os.unlink('/data/pipe')")

    with pytest.raises(HostError, match=r'pipe" open.* neither a file nor a folder'):
        await gvisor.runtime.checkpoint(actor, "refused")

    assert await gvisor.ask(actor, "1 + 1") == 2

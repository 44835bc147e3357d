"""A Python that was built for an old Linux, as conda's is, has no pidfds and cannot spawn into a new session."""

import os
import signal

import pytest

from berth.agent.linux.spawn import spawn
from berth.system.pidfds import open_pidfd


@pytest.fixture(autouse=True)
def _portable_python(monkeypatch):
    def posix_spawn(*arguments, real=os.posix_spawn, **options):
        if "setsid" in options:
            raise NotImplementedError("posix_spawn: setsid unavailable on this platform")
        return real(*arguments, **options)

    monkeypatch.setattr(os, "posix_spawn", posix_spawn)
    for module, name in ((os, "pidfd_open"), (os, "P_PIDFD"), (signal, "pidfd_send_signal")):
        monkeypatch.delattr(module, name, raising=False)


async def test_a_program_leads_its_session_and_is_signalled_and_awaited():
    child = spawn(["sleep", "60"])
    assert os.getsid(child.pid) == child.pid
    child.release()
    child.signal(signal.SIGTERM)
    assert await child.wait() == 128 + signal.SIGTERM


def test_a_process_that_is_gone_raises_as_usual():
    with pytest.raises(ProcessLookupError):
        open_pidfd(2**30)

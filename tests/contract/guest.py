"""Actors with guests, for the contract tests."""

import asyncio

from berth.model.attempts import ActorLaunch
from tests.guest_calls import Calls


class Guest:
    """`Calls`, in a thread."""

    def __init__(self, node, attempt):
        loop = asyncio.get_running_loop()
        self.attempt = attempt
        self.calls = Calls(lambda: asyncio.run_coroutine_threadsafe(node.runtime.call_guest(attempt), loop).result())

    def __getattr__(self, name):
        return lambda *arguments, **options: asyncio.to_thread(getattr(self.calls, name), *arguments, **options)

    async def says(self, script, **options):
        ran = await self.run(script, **options)
        assert (ran.code, ran.err) == (0, b""), ran
        return ran.out.decode()


async def passive(node, restore=None, **task):
    actor = ActorLaunch(name="a", revision="passive", restore=restore)
    return Guest(node, await node.start(node.launch(actor=actor, passive=True, **task)))


async def serving(node, restore=None, **task):
    return Guest(node, await node.actor("a", restore, **task))

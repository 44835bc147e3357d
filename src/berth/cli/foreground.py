"""Runs a server, an agent or both in this process, until a signal ends it.

SIGTERM ends the process and leaves tasks running, to be adopted. SIGINT first has the node leave: it suspends
its actors and stops its tasks. A second SIGINT does not wait for that.
"""

import asyncio
import gc
import logging
import resource
import signal
from collections.abc import Awaitable, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any, TypeVar

import uvloop

from berth.agent.app import AgentSettings, running_agent, usual_name
from berth.agent.machine.events import LeaveAsked
from berth.agent.runner import Runner
from berth.cli.output import note
from berth.model.access import Role
from berth.model.errors import Unavailable
from berth.model.link import NodeInfo
from berth.server.app import ServerSettings, running_server
from berth.server.control import Control
from berth.server.replica import running_replica
from berth.server.tls import UserCertificate
from berth.store.database import describe

__all__ = ["AgentSettings", "ServerSettings", "UserCertificate", "run", "usual_name"]

T = TypeVar("T")

MAX_OPEN_FILES = 65_536


def run(
    server: ServerSettings | None,
    agent: AgentSettings | None,
    *,
    servers: Sequence[str] = (),
    token: str = "",
    leave_at_once: bool = False,
) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("berth").setLevel(logging.INFO)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, MAX_OPEN_FILES)), hard))
    # What the imports made lives for ever, and need not lengthen every full collection.
    gc.freeze()
    try:
        uvloop.run(_serve(server, agent, servers, token, leave_at_once))
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


async def _serve(
    server: ServerSettings | None, agent: AgentSettings | None, servers: Sequence[str], token: str, leave_at_once: bool
) -> None:
    signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    async with asyncio.TaskGroup() as tasks, AsyncExitStack() as stack:
        if server and isinstance(server.database, str):
            address = await stack.enter_async_context(running_replica(server, tasks))
            _tell(f"The API is at {address}. State is in {describe(server.database)}.")
        elif server:
            services = await stack.enter_async_context(running_server(server, tasks))
            servers, token = [services.local_address], services.tokens.lend(Role.AGENT)
            _tell(f"The API is at {services.address}. State is in {server.folder}.")
        if agent is None:
            await signals.get()
            return
        runner, node = await stack.enter_async_context(running_agent(agent, servers, token, tasks))
        stack.callback(tasks.create_task(_greet(runner, node)).cancel)
        if leave_at_once or await _unless_finished(runner, signals.get()) is signal.SIGINT:
            if server and _is_on_hold(services.control):
                _tell("The restore has not been confirmed, so tasks are left as they are.")
                return
            _tell("Suspending actors and stopping tasks.")
            if server:
                # Its own server is moments away, and should hear how each task ended.
                await _unless_finished(runner, runner.joined.wait())
            runner.tell(LeaveAsked())
            await _unless_finished(runner, signals.get())


def _is_on_hold(control: Control) -> bool:
    with suppress(Unavailable):
        return control.cluster.on_hold
    return False


async def _unless_finished(runner: Runner, work: Awaitable[T]) -> T | None:
    """The result of `work`; or None if the agent finishes first, which raises if it failed."""
    task = asyncio.ensure_future(work)
    either: list[asyncio.Future[Any]] = [task, runner.finished]
    try:
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not runner.finished.done():
            return task.result()
        runner.finished.result()
        return None
    finally:
        task.cancel()


async def _greet(runner: Runner, node: NodeInfo) -> None:
    await runner.joined.wait()
    _tell(f'Node "{node.name}" is ready, with {", ".join(sorted(node.runtimes))}. The router is at {node.router}.')
    for runtime, why in node.missing_runtimes.items():
        _tell(f"No {runtime} here: {why}")


def _tell(text: str) -> None:
    """A closed terminal or a full disk is no reason to stop."""
    with suppress(OSError):
        note(text)
